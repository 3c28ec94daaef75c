"""The main job with real YOLOv8n at 640: cold, warm, each further photo, and what it writes and holds.

    python -m benchmarks.main_job            two cores' four targets; then ONNX Runtime's default INT8, to its culprit
    python -m benchmarks.main_job --gpu      every target; then `tensorrt-fp16` alone for each further photo
    python -m benchmarks.main_job --large    YOLOv8x's shape at 1280, for each further photo

A further photo's time is the difference between two runs, over the photos that the larger one adds.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gate import data_set
from benchmarks.measure import PARITY, Cost, data, measure
from parity.graph.ort_defaults import quantise_with_defaults
from parity.graph.session import Session
from parity.graph.storage import save_graph
from parity.models.job import Job
from parity.models.reference import Reference

WEIGHTS, PHOTOS = data("models/yolov8n.pt"), data("coco128/images/train2017")
FRONTS = {
    "command": (*PARITY, "run"),
    "pytest": (sys.executable, "-m", "pytest", "parity", "--model", "yolov8"),
}
API = "import sys, parity.api as a; sys.exit(a.run(weights=sys.argv[1], images=sys.argv[2], limit=8).exit_status)"


def timed(folder: Path, label: str, *command: object, expect: tuple[int, ...] = (0,)) -> Cost:
    cost = measure(*command, expect=expect, cwd=folder, PARITY_CACHE=folder / "cache")
    written = sum(file.stat().st_size for file in folder.glob("reports/**/*") if file.is_file())
    print(f"{label:44}{cost} {written / 1e6:6.1f} MB written, status {cost.status}", flush=True)
    return cost


def further(folder: Path, label: str, counts: tuple[int, int], *options: object) -> float:
    few, many = (
        timed(folder, f"{label}, {count} photos", *FRONTS["command"], *options, "--limit", count, expect=(0, 1, 2))
        for count in counts
    )
    each = (many.seconds - few.seconds) / (counts[1] - counts[0])
    print(f"{label}, each further photo: {1000 * each:.1f} ms", flush=True)
    return each


def inference(reference: Reference) -> float:
    """One run of the float graph in ONNX Runtime, on all cores."""
    session, feeds, seconds = Session(reference.graph), reference.graph_feeds(reference.example), []
    for _ in range(21):
        start = time.perf_counter()
        session.run(feeds)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--large", action="store_true")
    arguments, real = parser.parse_args(), ("--weights", WEIGHTS, "--images", PHOTOS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if arguments.large:
            from benchmarks.untuned import yolov8x

            reference = Reference(Job.of("yolov8", weights=yolov8x(), images=PHOTOS, imgsz=1280))
            save_graph(reference.graph, folder / "float.onnx")
            save_graph(reference.converted("fp16"), folder / "fp16.onnx")
            files = "float.onnx", "fp16.onnx", "--images", PHOTOS
            # With random weights it detects nothing, which gives status 2.
            timed(folder, "YOLOv8x at 1280, cold, 1 photo", *FRONTS["command"], *files, "--limit", 1, expect=(0, 1, 2))
            further(folder, "YOLOv8x at 1280", (2, 6), *files)
            return
        timed(folder, "pytest, cold", *FRONTS["pytest"], *real, "--limit", 8)
        for name, command in FRONTS.items():
            timed(folder, f"{name}, warm", *command, *real, "--limit", 8)
        timed(folder, "API, warm", sys.executable, "-c", API, WEIGHTS, PHOTOS)
        if arguments.gpu:
            many = "--weights", WEIGHTS, "--images", data_set(folder, 2560)
            target = "--backend", "tensorrt", "--precision", "fp16"
            timed(folder, "tensorrt-fp16, to compile the kernels", *FRONTS["command"], *many, *target, "--limit", 256)
            further(folder, "tensorrt-fp16", (256, 2560), *many, *target)
            return
        each = further(folder, "four targets", (8, 80), *real)
        reference = Reference(Job.of(weights=WEIGHTS, images=PHOTOS))
        print(f"that is {each / inference(reference):.1f} inferences", flush=True)
        save_graph(quantise_with_defaults(reference.graph, reference.calibration_feeds()[:8]), folder / "int8.onnx")
        broken = *FRONTS["command"], *real, "--onnx", "int8.onnx", "--limit", 8
        assert "[shared-scale]" in timed(folder, "default INT8, to its culprit", *broken, expect=(1,)).output


if __name__ == "__main__":
    main()
