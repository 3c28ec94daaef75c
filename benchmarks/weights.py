"""A 2% change to each convolution of YOLOv8n in turn: is the file failed, and that node named first?"""

import argparse
import tempfile
from pathlib import Path

import onnx

from benchmarks.measure import data
from parity import api
from tests.edits import change_weights, convolutions, saved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("onnx", type=Path, nargs="?", help="the file to change; default: Ultralytics' own export")
    parser.add_argument("--imgsz", type=int, default=320)
    arguments = parser.parse_args()
    options = {"weights": data("models/yolov8n.pt"), "images": data("coco128/images/train2017"), "limit": 1}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = onnx.load(arguments.onnx or ultralytics_export(options["weights"], arguments.imgsz, folder))
        nodes, named = convolutions(model), 0
        for node in nodes:
            wrong = saved(change_weights(model, node, lambda weights: weights * 1.02), folder)
            results = api.run(**options, onnx=wrong, out=folder / "out")
            found = [(finding.layer, finding.cause) for finding in results.findings]
            if results.verdict == "fail" and found == [(node.name, "weights")]:
                named += 1
            else:
                print(f"{node.name}: {results.verdict}, {found}")
        print(f"{named} of {len(nodes)} failed, with that node as the only finding")


def ultralytics_export(weights: Path, imgsz: int, folder: Path) -> str:
    from ultralytics import YOLO

    (folder / weights.name).write_bytes(weights.read_bytes())
    return YOLO(folder / weights.name).export(format="onnx", imgsz=imgsz, opset=17)


if __name__ == "__main__":
    main()
