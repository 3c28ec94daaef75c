"""Time `parity gate` against Ultralytics' `val` on a checkpoint and on its export, each as a whole process.

    python -m benchmarks.gate              the CPU: coco128 and the ONNX export, cold and with the reference cached
    python -m benchmarks.gate --gpu        5,000 images with caching off; the export is the checkpoint in FP16,
                                           or a TensorRT engine that Ultralytics exported (--engine FILE)
    python -m benchmarks.gate --memory     peak memory for 128 images and for ten times as many

Needs PARITY_TEST_DATA and the `yolo` extra.
"""

import argparse
import itertools
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Cost, data, measure

DATA = data()

VAL = """
import sys
from ultralytics import YOLO
model, yaml, imgsz, device, precision = sys.argv[1:]
options = {"half": True} if precision == "fp16" else {}
found = YOLO(model, task="detect").val(data=yaml, imgsz=int(imgsz), device=device, plots=False, **options)
print(f"mAP50-95 {found.box.map:.4f}")
"""
EXPORT = "import sys; from ultralytics import YOLO; YOLO(sys.argv[1]).export(format='onnx', imgsz=int(sys.argv[2]))"


def python(folder: Path, *arguments: object) -> Cost:
    """Run Python in `folder`, with a cache of its own."""
    return measure(sys.executable, *arguments, cwd=folder, PARITY_CACHE=folder / "cache")


def data_set(folder: Path, count: int) -> Path:
    """coco128, repeated to `count` images."""
    root = folder / f"set{count}"
    for part in ("images", "labels"):
        (root / part).mkdir(parents=True)
    photos = sorted((DATA / "coco128/images/train2017").glob("*.jpg"))
    for number, photo in zip(range(count), itertools.cycle(photos)):
        shutil.copyfile(photo, root / "images" / f"{number:06d}.jpg")
        if (label := DATA / "coco128/labels/train2017" / f"{photo.stem}.txt").exists():
            shutil.copyfile(label, root / "labels" / f"{number:06d}.txt")
    (root / "data.yaml").write_text(f"path: {root}\ntrain: images\nval: images\nnc: 80\n")
    return root / "data.yaml"


def show(name: str, cost: Cost, result: str) -> Cost:
    print(f"{name:34}{cost}   {result}", flush=True)
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--engine", type=Path)
    parser.add_argument("--images", type=int)
    parser.add_argument("--imgsz", type=int, default=640)
    options = parser.parse_args()
    count = options.images or (5000 if options.gpu else 128)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        weights = shutil.copyfile(DATA / "models/yolov8n.pt", folder / "yolov8n.pt")
        if options.engine:
            export, target = options.engine.resolve(), ["--engine", options.engine.resolve()]
        elif options.gpu:
            export, target = weights, ["--backend", "torch", "--precision", "fp16", "--engine-only"]
        else:
            python(folder, "-c", EXPORT, weights, options.imgsz)
            export, target = folder / "yolov8n.onnx", ["--onnx", folder / "yolov8n.onnx"]

        def gate(name: str, yaml: Path, *more: object) -> Cost:
            common = "--weights", weights, "--images", yaml, "--imgsz", options.imgsz, "--out", "out"
            cost = python(folder, "-m", "parity", "gate", *common, *target, *more)
            found = json.loads((folder / "out/results.json").read_text())["targets"][0]["accuracy"]
            return show(name, cost, f"mAP50-95 {found['reference_map']:.4f} and {found['map']:.4f}")

        def val(name: str, yaml: Path, model: Path, precision: str = "fp32") -> Cost:
            cost = python(folder, "-c", VAL, model, yaml, options.imgsz, 0 if options.gpu else "cpu", precision)
            return show(name, cost, cost.output.strip().splitlines()[-1])

        yaml = data_set(folder, count)
        if options.memory:
            few = gate(f"parity gate, {count} images", yaml, "--no-cache")
            many = gate(f"parity gate, {10 * count} images", data_set(folder, 10 * count), "--no-cache")
            print(f"{(many.gigabytes - few.gigabytes) * 1e6 / (9 * count):.0f} KB more for each further image")
            return
        if options.gpu:
            # Kernels and the export are built once for a machine, as the export that `val` is given was.
            gate("parity gate, first use, 32 images", yaml, "--no-cache", "--limit", 32, "--max-drop", 0.5)
            ours = {"caching off": gate("parity gate, caching off", yaml, "--no-cache")}
        else:
            ours = {name: gate(f"parity gate, {name}", yaml) for name in ("cold", "reference cached")}
        precision = "fp16" if export == weights else "fp32"
        theirs = val("val, checkpoint", yaml, weights), val("val, export", yaml, export, precision)
        both = sum(cost.seconds for cost in theirs)
        for name, cost in ours.items():
            print(f"{name}: {both / cost.seconds:.2f}x as fast as both runs of val")


if __name__ == "__main__":
    main()
