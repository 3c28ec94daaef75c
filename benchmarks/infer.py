"""Naming a planted layer or a recipe from an engine's outputs on 4 photos.

    python -m benchmarks.infer --models yolov8,yolov5,resnet18 --workers 2 --seconds 600

Each trial draws its fault and its photos from its seed, and ONNX Runtime stands in for the engine. A fault is harmful
if, alone and in FP32, it changes the final results by a tenth (a fifth for the classifier, whose measure is finer).
"""

import argparse
import json
import multiprocessing
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import count, product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
import torch

from benchmarks.measure import data
from benchmarks.planted import KINDS, Planted, draw
from parity.core import cache as stored
from parity.core.results import Agreement
from parity.diagnose.infer.explain import explain_outputs
from parity.diagnose.infer.precision import infer_precision
from parity.graph.convert import widen
from parity.graph.model import Graph
from parity.graph.session import threads_per_session
from parity.io.samples import Samples
from parity.models.job import Job
from parity.models.reference import Reference
from tests import engines

PLAN = ("fp16", "int8", "sound", "fp16", "int8", "entropy", "fp16", "int8", "sound", "fp16", "int8")
"""The sound runs are min-max INT8, and so the other side of the entropy trials too."""
_CALIBRATION = slice(64, 80)
"""Photos that are neither checked nor seen by Parity's own calibration."""


def resnet18(source: Path | None) -> Path:
    """timm's, as a float ONNX file. `source` is one that was exported earlier, for a host with no network."""

    def export(folder: Path) -> None:
        if source:
            return onnx.save(widen(Graph.load(source)).model, folder / "resnet18.onnx")
        import timm

        model, example = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.zeros(1, 3, 224, 224)
        return torch.onnx.export(model, (example,), folder / "resnet18.onnx", dynamo=False, opset_version=17)

    return stored.folder("benchmark", stored.digest("resnet18", source), export) / "resnet18.onnx"


@cache
def reference_of(model: str, imgsz: int, source: Path | None) -> Reference:
    photos = data("coco128/images/train2017")
    if model == "resnet18":
        return Reference(Job.of("classifier", weights=resnet18(source), images=photos))
    return Reference(Job.of(model, weights=data(f"models/{model}n.pt"), images=photos, imgsz=imgsz))


def calibration(reference: Reference, photos: slice = _CALIBRATION) -> list:
    return [reference.graph_feeds(reference.feeds(sample)) for sample in reference.samples[photos]]


@cache
def sound_ranges(reference: Reference) -> dict[str, float]:
    return engines.ranges_of(reference.graph, calibration(reference))


def harmful(reference: Reference, kind: str, random: np.random.Generator, samples: Samples) -> Planted | None:
    pipeline, right = reference.pipeline, [reference.trace(sample) for sample in samples]
    for _ in range(12):
        if planted := draw(reference.graph, kind, random, sound_ranges(reference)):
            seen = zip(right, engines.observe(reference, planted.graph, samples), strict=True)
            changes = (pipeline.agreement(t, pipeline.trace(x.sample, x.feeds, x.outputs)) for t, x in seen)
            if (loss := sum(changes, Agreement()).loss) >= (0.2 if pipeline.unit != "detections" else 0.1):
                return replace(planted, loss=loss)
    return None


def photos_of(reference: Reference, random: np.random.Generator) -> Samples:
    return reference.samples.only([reference.samples.names[i] for i in random.choice(64, 4, replace=False)])


def trial(reference: Reference, case: str, seed: int) -> dict[str, Any] | None:
    random = np.random.default_rng(seed)
    samples, graph, planted = photos_of(reference, random), reference.graph, None
    if case in ("fp16", "int8"):
        if not (planted := harmful(reference, KINDS[random.integers(len(KINDS))], random, samples)):
            return None
        graph = planted.graph
    if case == "fp16":
        engine = engines.in_half(graph)
    else:
        start = 64 + int(random.integers(16))
        feeds = calibration(reference, slice(start, start + 16))
        engine = engines.in_int8(graph, engines.ranges_of(graph, feeds, "entropy" if case == "entropy" else "minmax"))
    seen, start_time = engines.observe(reference, engine, samples), time.perf_counter()
    told = explain_outputs(reference, seen, "engine", None if case == "fp16" else "int8")
    seconds, finding = time.perf_counter() - start_time, next(iter(told.findings), None)
    inferred = infer_precision(reference, seen) if case in ("fp16", "sound") else None
    return {
        "case": case,
        "seed": seed,
        "kind": planted and planted.kind,
        "planted": planted and planted.layer,
        "loss": planted and round(planted.loss, 3),
        "outcome": outcome(planted and planted.layer, finding, told.suspects),
        "first": bool(planted and (best := [s for s in told.suspects if s.layers]) and planted.layer in best[0].layers),
        "precision": inferred and inferred.precision,
        "seconds": round(seconds, 1),
        "suspects": [
            (s.layers[:3], s.kind, *np.round([s.explained, s.reach, s.extent, s.noise], 3)) for s in told.suspects
        ],
    }


def outcome(planted: str | None, finding: Any, suspects: Iterable[Any]) -> str:
    """A finding in a layer's activation, or in the range of its input, counts as naming that layer."""
    if finding is None or finding.layer is None:
        return finding.evidence.get("recipe", "other") if finding else "nothing"
    own = next((s.layers for s in suspects if s.layers[:1] == (finding.layer,) and s.cause == finding.cause), ())
    return "named" if planted in own else "in span" if planted in finding.evidence["span"] else "wrong"


def work(arguments: argparse.Namespace, index: int) -> list[dict[str, Any]]:
    torch.set_num_threads(arguments.threads)
    end, rows = time.monotonic() + arguments.seconds, []
    with threads_per_session(arguments.threads):
        for number, (case, model) in schedule(arguments.cases.split(","), arguments.models.split(",")):
            if time.monotonic() > end:
                break
            reference = reference_of(model, arguments.imgsz, arguments.resnet18)
            if number % arguments.workers == index and (row := trial(reference, case, arguments.seed + number)):
                rows.append(row := {"model": model} | row)
                if arguments.log:
                    with arguments.log.open("a") as log:
                        log.write(json.dumps(row) + "\n")
    return rows


def schedule(cases: list[str], models: list[str]) -> Iterator[tuple[int, tuple[str, str]]]:
    return enumerate(pair for _ in count() for pair in product(cases, models))


def summarise(rows: list[dict[str, Any]]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row["case"], row["model"]].append(row)
    for (case, model), group in sorted(groups.items()):
        outcomes, precisions = (dict(Counter(row[key] for row in group)) for key in ("outcome", "precision"))
        first = f" first {sum(row['first'] for row in group)};" * (case in ("fp16", "int8"))
        inferred = f" precision {precisions};" * (case in ("fp16", "sound"))
        seconds = [row["seconds"] for row in group]
        took = f"{median(seconds):.1f} s, at most {max(seconds)}"
        print(f"{case:8}{model:9}{len(group):4} trials:{first} {outcomes};{inferred} {took}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", default="yolov8,yolov5,resnet18")
    parser.add_argument("--cases", default=",".join(PLAN))
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--seed", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=300, help="no trial starts after this time")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2, help="of each worker")
    parser.add_argument("--resnet18", type=Path, help="an ONNX file; default: export timm's")
    parser.add_argument("--log", type=Path, help="gets a line of JSON for each trial")
    arguments = parser.parse_args()
    for model in arguments.models.split(","):  # Exported once, into the cache that the workers share.
        reference = reference_of(model, arguments.imgsz, arguments.resnet18)
        assert reference.graph and reference.module_pairs is not None
    with multiprocessing.get_context("spawn").Pool(arguments.workers) as pool:
        parts = pool.starmap(work, [(arguments, index) for index in range(arguments.workers)])
    summarise([row for part in parts for row in part])


if __name__ == "__main__":
    main()
