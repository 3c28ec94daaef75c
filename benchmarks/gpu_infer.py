"""Real TensorRT engine files that do not state their precision, each through a whole `parity run`.

With `--reduce`: `parity reduce` against `polygraphy debug reduce`, on YOLOv8n in FP8. That needs onnx-graphsurgeon.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

from benchmarks.infer import calibration, harmful, outcome, photos_of, reference_of
from benchmarks.measure import PARITY, data, measure
from parity import api
from parity.backends.tensorrt import build, library
from parity.diagnose.infer import explain
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from tests import engines

FILES = (
    ("yolov8", "fp16", "gains"),
    ("yolov5", "int8", "clip"),
    ("yolov8", "int8", "entropy"),
    ("yolov5", "fp16", "bias"),
    ("yolov8", "int8", "sound"),
    ("yolov5", "fp16", "resize"),
    ("yolov8", "fp16", "activation"),
    ("yolov8", "int8", "scale"),
    ("yolov5", "fp16", "dense"),
    ("yolov5", "fp16", "sound"),
)


def plan_of(graph: Graph) -> bytes:
    """As trtexec builds by default: the layers have names, and no precisions."""
    recipe = build.Recipe(build.fold_weights(graph) if library.is_rtx() else graph, graph.precision)
    verbosity = library.load().ProfilingVerbosity.LAYER_NAMES_ONLY
    configure = recipe._config()

    def plain(builder: object, network: object) -> object:
        config = configure(builder, network)
        config.profiling_verbosity = verbosity
        return config

    with mock.patch.object(build.Recipe, "_config", lambda _: plain):
        return recipe.build()


@contextmanager
def watching() -> Iterator[list]:
    """Gets what each inference told, and its time."""
    calls, inner = [], explain.explain_outputs

    def timed(*arguments: object) -> explain.Explanation:
        start = time.perf_counter()
        calls.append((told := inner(*arguments), time.perf_counter() - start))
        return told

    with mock.patch.object(explain, "explain_outputs", timed):
        yield calls


def engine_files(folder: Path, seed: int, chosen: range) -> None:
    for index in chosen:
        model, precision, kind = FILES[index]
        reference, random = reference_of(model, 320, None), np.random.default_rng(seed + index)
        samples = photos_of(reference, random)
        planted = None if kind in ("sound", "entropy") else harmful(reference, kind, random, samples)
        graph = planted.graph if planted else reference.graph
        if precision == "int8":
            method = "entropy" if kind == "entropy" else "minmax"
            graph = engines.in_int8(graph, engines.ranges_of(graph, calibration(reference), method))
        (file := folder / f"{index}.engine").write_bytes(
            plan_of(graph if precision == "int8" else to_float_type(graph, "fp16"))
        )
        (photos := folder / str(index)).mkdir()
        for path in samples.paths.values():
            (photos / path.name).write_bytes(path.read_bytes())
        with watching() as calls:
            results = api.run(
                model, weights=reference.case.weights, engine=file, images=photos, imgsz=320, out=folder / "out"
            )
        finding, (told, seconds) = next(iter(results.findings), None), calls[0] if calls else (None, 0)
        found = outcome(
            planted and planted.layer, finding if told and told.findings else None, told.suspects if told else ()
        )
        (target,), fault = results.targets, f"{model} {precision} {kind} {planted.layer if planted else ''}"
        print(f"{fault}: {results.verdict} as {target.precision}, {found}, {seconds:.1f} s")
        print(f"    {finding and (finding.layer, finding.message)} {results.reason} {target.notes}", flush=True)


def reduce(folder: Path, patience: int) -> None:
    reference = reference_of("yolov8", 320, None)
    onnx.save(onnx.shape_inference.infer_shapes(reference.converted("fp8").model), file := folder / "fp8.onnx")
    options = "--images", data("coco128/images/train2017"), "--backend", "tensorrt", "--out", folder
    ours = measure(
        *PARITY, "reduce", reference.case.weights, file, *options, expect=(1,), PARITY_CACHE=folder / "cache"
    )
    print(f"parity reduce {ours}\n{ours.output}")
    print(measure(sys.executable, folder / "reduced/reproduce.py", expect=(1,)).output[-300:], flush=True)
    tool = sys.executable, "-c", "import sys; from polygraphy.tools._main import main; sys.exit(main())"
    rtx = {"POLYGRAPHY_USE_TENSORRT_RTX": int(library.is_rtx())}
    check = *tool, "run", "polygraphy_debug.onnx", "--trt", "--onnxrt", "--strongly-typed", "--atol", "1", "--rtol", "1"
    check += ("--check-error-stat", "mean", "--graph-optimization-level", "ORT_DISABLE_ALL")
    command = "debug", "reduce", file, "-o", "reduced.onnx", "--mode", "bisect", "--show-output", "--check", *check
    theirs = measure("timeout", patience, *tool, *command, expect=(0, 1, 124), cwd=folder, **rtx)
    left = len(onnx.load(folder / "reduced.onnx").graph.node) if (folder / "reduced.onnx").exists() else None
    print(f"polygraphy debug reduce {theirs}, status {theirs.status} (124: stopped), {left} nodes left")
    if "Difference exceeds tolerance" not in theirs.output:  # It takes any error of the check for the fault.
        raise SystemExit(f"its check never compared outputs, so that time means nothing:\n{theirs.output[-2000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reduce", type=int, metavar="SECONDS", help="how long to wait for Polygraphy")
    parser.add_argument("--seed", type=int, default=200_000)
    parser.add_argument("--files", type=int, nargs=2, default=(0, len(FILES)), metavar=("FROM", "TO"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.reduce:
            reduce(Path(scratch), arguments.reduce)
        else:
            engine_files(Path(scratch), arguments.seed, range(*arguments.files))


if __name__ == "__main__":
    main()
