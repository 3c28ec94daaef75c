"""All layers of YOLOv8n at 640, TensorRT against the reference: Parity's time, and Polygraphy's beside it.

    PARITY_TEST_DATA=... python -m benchmarks.gpu_layers [--polygraphy IMAGES] [--only-polygraphy] [--profile]

Each command runs in a new process. With a cold cache its time includes the export and the engine builds.
"""

import argparse
import cProfile
import os
import pstats
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import PARITY, data, measure
from parity.backends.tensorrt import BACKEND, library
from parity.diagnose.layers.table import compare_layers
from parity.graph.storage import save_graph
from parity.models.job import Job
from parity.models.reference import Reference
from parity.models.source import ModelSource

WEIGHTS, PHOTOS = data("models", "yolov8n.pt"), data("coco128", "images", "train2017")
RTX_CONFIG = """from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
load_config = CreateConfigRTX(use_gpu=True)
"""


def whole_command(scratch: Path) -> None:
    options = ["--weights", WEIGHTS, "--images", PHOTOS, "--limit", 128, "--out", scratch / "out"]
    command = [*PARITY, "layers", "--backend", "tensorrt", "--precision", "fp32", *options]
    for state in ("cold", "warm"):
        print(f"parity layers, 128 images, {state} cache: {measure(*command, PARITY_CACHE=scratch / 'cache')}")


def further_images(profile: bool) -> None:
    """The difference between 128 images and 8, over 120."""
    reference = Reference(Job.of("yolov8", weights=WEIGHTS, images=PHOTOS, limit=128))
    backend, samples = BACKEND(reference.case), reference.samples
    engine = backend.engine(ModelSource(reference), "fp32")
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
    save_graph(graph.exposing(tensors), scratch / "all.onnx")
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
    rtx = int(library.is_rtx())
    cost = measure(*command, expect=(0, 1), POLYGRAPHY_USE_TENSORRT_RTX=rtx, LD_LIBRARY_PATH=folders)
    if "Accuracy Summary" not in cost.output:  # Status 1 is also a failed comparison, which is expected.
        sys.exit(cost.output[-3000:])
    print(f"polygraphy run, {len(tensors)} tensors, {count} images: {cost}")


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
