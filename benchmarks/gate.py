"""Time `parity gate` against Ultralytics' `val` on a checkpoint and on its export, each as a whole process.

    python benchmarks/gate.py              the CPU: coco128 and the ONNX export, cold and with the reference cached
    python benchmarks/gate.py --gpu        5,000 images with caching off; the export is the checkpoint in FP16,
                                           or a TensorRT engine that Ultralytics exported (--engine FILE)
    python benchmarks/gate.py --memory     peak memory for 128 images and for ten times as many

Needs PARITY_TEST_DATA and the `yolo` extra.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

DATA = Path(os.environ["PARITY_TEST_DATA"]).resolve()

VAL = """
import sys
from ultralytics import YOLO
model, data, imgsz, device, precision = sys.argv[1:]
options = {"half": True} if precision == "fp16" else {}
found = YOLO(model, task="detect").val(data=data, imgsz=int(imgsz), device=device, plots=False, verbose=False, **options)
print(f"mAP50-95 {found.box.map:.4f}")
"""
EXPORT = "import sys; from ultralytics import YOLO; YOLO(sys.argv[1]).export(format='onnx', imgsz=int(sys.argv[2]))"


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float
    output: str


def measure(folder: Path, *arguments: object) -> Cost:
    """Run Python in `folder`, with its own caches."""
    environment = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "PARITY_CACHE": str(folder / "cache")}
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[-8:]} failed:\n{output[-3000:]}")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output)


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
    print(f"{name:34}{cost.wall:7.1f} s{cost.cpu:7.1f} CPU s{cost.megabytes:7.0f} MB   {result}", flush=True)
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
            measure(folder, "-c", EXPORT, weights, options.imgsz)
            export, target = folder / "yolov8n.onnx", ["--onnx", folder / "yolov8n.onnx"]

        def gate(name: str, data: Path, *more: object) -> Cost:
            common = "--weights", weights, "--images", data, "--imgsz", options.imgsz, "--out", "out"
            cost = measure(folder, "-m", "parity", "gate", *common, *target, *more)
            found = json.loads((folder / "out/results.json").read_text())["targets"][0]["accuracy"]
            return show(name, cost, f"mAP50-95 {found['reference_map']:.4f} and {found['map']:.4f}")

        def val(name: str, data: Path, model: Path, precision: str = "fp32") -> Cost:
            cost = measure(folder, "-c", VAL, model, data, options.imgsz, 0 if options.gpu else "cpu", precision)
            return show(name, cost, cost.output.splitlines()[-1])

        data = data_set(folder, count)
        if options.memory:
            few = gate(f"parity gate, {count} images", data)
            many = gate(f"parity gate, {10 * count} images", data_set(folder, 10 * count))
            print(f"{(many.megabytes - few.megabytes) * 1024 / (9 * count):.0f} KB more for each further image")
            return
        if options.gpu:
            # Kernels and the export are built once for a machine, as the export that `val` is given was.
            gate("parity gate, first use, 32 images", data, "--no-cache", "--limit", 32, "--max-drop", 1)
            ours = {"caching off": gate("parity gate, caching off", data, "--no-cache")}
        else:
            ours = {name: gate(f"parity gate, {name}", data) for name in ("cold", "reference cached")}
        precision = "fp16" if export == weights else "fp32"
        theirs = val("val, checkpoint", data, weights), val("val, export", data, export, precision)
        wall, cpu = sum(cost.wall for cost in theirs), sum(cost.cpu for cost in theirs)
        for name, cost in ours.items():
            print(f"{name}: {wall / cost.wall:.2f}x as fast as both runs of val ({cpu / cost.cpu:.2f}x by CPU time)")


if __name__ == "__main__":
    main()
