"""All layers of YOLOv8n at 640, TensorRT against the reference: Parity's time, and Polygraphy's beside it.

    PARITY_TEST_DATA=... python benchmarks/gpu_layers.py [--polygraphy IMAGES] [--only-polygraphy] [--profile]

Each command runs in a new process with an empty cache, so its time includes imports, export and engine builds.
"""

import argparse
import cProfile
import os
import pstats
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from parity.backends.tensorrt import BACKEND, library
from parity.run.job import Job
from parity.run.layers import compare_layers
from parity.run.reference import Reference

DATA = Path(os.environ["PARITY_TEST_DATA"])
WEIGHTS, PHOTOS = DATA / "models" / "yolov8n.pt", DATA / "coco128" / "images" / "train2017"
RTX_CONFIG = """from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
load_config = CreateConfigRTX(use_gpu=True)
"""


def timed(command: list[object], **environment: str) -> tuple[float, subprocess.CompletedProcess[str]]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=os.environ | environment, capture_output=True, text=True)
    return time.perf_counter() - start, done


def whole_command(scratch: Path) -> None:
    options = ["--weights", WEIGHTS, "--images", PHOTOS, "--limit", 128, "--out", scratch / "out"]
    command = [sys.executable, "-m", "parity", "layers", "--backend", "tensorrt", "--precision", "fp32", *options]
    for state in ("cold", "warm"):
        seconds, done = timed(command, PARITY_CACHE=str(scratch / "cache"))
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        print(f"parity layers, 128 images, {state} cache: {seconds:.1f} s")


def further_images(profile: bool) -> None:
    """The difference between 128 images and 8, over 120."""
    reference = Reference(Job.of("yolov8", weights=WEIGHTS, images=PHOTOS, limit=128))
    backend, samples = BACKEND(reference.case), reference.samples
    engine = backend.engine(reference, "fp32")
    print(backend.describe())

    def seconds(count: int, isolate: bool) -> float:
        reference.samples = samples[:count]
        start = time.perf_counter()
        seconds.layers = len(compare_layers(reference, engine, isolate).layers)
        return time.perf_counter() - start

    seconds(2, True)
    for isolate, what in ((False, "accumulated error"), (True, "accumulated and isolated error")):
        each = (seconds(128, isolate) - seconds(8, isolate)) / 120
        print(f"{seconds.layers} layers, {what}: {each * 1e3:.1f} ms for each further image")
    if profile:
        with cProfile.Profile() as profiler:
            seconds(64, True)
        pstats.Stats(profiler).sort_stats("cumulative").print_stats(60)


def polygraphy(scratch: Path, count: int) -> None:
    """It is handed the ONNX file and the preprocessed inputs, and compares TensorRT with ONNX Runtime."""
    from cuda.pathfinder import load_nvidia_dynamic_lib
    from polygraphy.json import save_json

    reference = Reference(Job.of("yolov8", weights=WEIGHTS, images=PHOTOS, limit=count))
    graph = reference.graph
    tensors = [name for name in graph.producer if name in graph.activations]
    onnx.save(graph.exposing(tensors), scratch / "all.onnx")
    save_json(
        [reference.graph_feeds(reference.feeds(sample)) for sample in reference.samples], str(scratch / "in.json")
    )
    start = "import sys; from polygraphy.tools import main; sys.exit(main())"
    command = [sys.executable, "-c", start, "run", scratch / "all.onnx", "--trt", "--onnxrt"]
    command += ["--load-inputs", scratch / "in.json"]
    if library.is_rtx():  # `polygraphy run` has no option that builds for the GPU at hand.
        (scratch / "config.py").write_text(RTX_CONFIG)
        command += ["--trt-config-script", scratch / "config.py"]
    folders = f"{Path(load_nvidia_dynamic_lib('cudart').abs_path).parent}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    seconds, done = timed(command, POLYGRAPHY_USE_TENSORRT_RTX=str(int(library.is_rtx())), LD_LIBRARY_PATH=folders)
    if "Accuracy Summary" not in done.stdout + done.stderr:
        sys.exit((done.stdout + done.stderr)[-3000:])
    print(f"polygraphy run, {len(tensors)} tensors, {count} images: {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--polygraphy", type=int, default=0, metavar="IMAGES")
    parser.add_argument("--only-polygraphy", action="store_true")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.only_polygraphy:
            further_images(arguments.profile)
            whole_command(Path(folder))
        if arguments.polygraphy:
            polygraphy(Path(folder), arguments.polygraphy)


if __name__ == "__main__":
    main()
