"""Blame's speed and its hit rate on YOLOv8n: `python -m benchmarks.blame speed|planted`, with PARITY_TEST_DATA set.

speed    Blame on ONNX Runtime's default INT8, and the ranking against a sweep that replays the whole graph once for
         each site. The sweep is timed on a random sample of the sites unless --whole-sweep is given.
planted  One scale of a healthy INT8 model, picked at random among those of activations and weights, is made 16 times
         too small or too large. It does harm if, in ONNX Runtime on 24 images, the loss rises by 0.05 or more; blame
         has no part in that. Each harmful model then gets a run's verdict and blame, without the layer table.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from benchmarks.measure import data
from parity.commands.target import check_graph
from parity.core.results import Agreement, Finding
from parity.diagnose.blame import Ablation, blame, survey
from parity.execute.plan import TargetPlan
from parity.graph.model import Graph
from parity.graph.ort_defaults import quantise_with_defaults
from parity.graph.quantisers import quantisers
from parity.graph.session import Session
from parity.io.out import OutFolder
from parity.models.job import Job
from parity.models.reference import Reference
from parity.verdict.policy import Policy

HARM, HARM_IMAGES = 0.05, 24


def speed(reference: Reference, arguments: argparse.Namespace) -> None:
    target = quantise_with_defaults(reference.graph, reference.calibration_feeds())
    cases = [(sample, reference.trace(sample)) for sample in reference.samples[: arguments.images]]
    for label in ("first call", "second call")[: 1 if arguments.device == "cpu" else 2]:
        start = time.perf_counter()
        first = blame(reference.graph, target, reference.pipeline, cases, arguments.device).findings[0]
        print(f"blame, {label}: {time.perf_counter() - start:.1f} s; first {first.layer} ({first.cause})")

    ablation = Ablation(reference.graph, target, reference.pipeline, cases, arguments.device)
    start = time.perf_counter()
    readings = survey(ablation)
    ranking = time.perf_counter() - start
    sites = ablation.sites if arguments.whole_sweep else random.Random(0).sample(ablation.sites, 16)
    start = time.perf_counter()
    measured = [ablation.evaluate([{site: "both"}])[0].distortion for site in sites]
    sweep = (time.perf_counter() - start) * len(ablation.sites) / len(sites)
    ranks = np.argsort(np.argsort([measured, [readings[site].impact for site in sites]]))
    print(f"ranking {len(ablation.sites)} sites: {ranking:.1f} s; sweep (from {len(sites)} sites): {sweep:.0f} s")
    print(f"{sweep / ranking:.0f}x faster; rank correlation {np.corrcoef(ranks)[0, 1]:.2f}")


def plant(graph: Graph, scale: str, factor: float) -> Graph:
    model = graph.copy_model()
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == scale)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor) * np.float32(factor)), scale))
    return Graph(model)


def places(graph: Graph) -> dict[str, set[str]]:
    """For each scale but the biases', the operators that make or read a tensor that it quantises."""
    found: dict[str, set[str]] = {}
    for quantiser in quantisers(graph):
        if quantiser.element_type != onnx.TensorProto.INT32:
            nodes = [node for output in quantiser.outputs for node in graph.consumers[output]]
            nodes += [graph.producer[quantiser.source]] if quantiser.source in graph.producer else []
            found.setdefault(quantiser.dequantise[0].input[1], set()).update(node.name for node in nodes)
    return found


def verdict(reference: Reference, graph: Graph) -> list[Finding]:
    plan = TargetPlan("int8", "onnxruntime", "int8", ("engine",))
    with tempfile.TemporaryDirectory() as folder:
        return check_graph(reference, plan, graph, OutFolder(Path(folder)), Policy()).findings


def planted(reference: Reference, arguments: argparse.Namespace) -> None:
    healthy = reference.converted("int8")
    if arguments.healthy == "onnxruntime":
        healthy = quantise_with_defaults(
            reference.graph, reference.calibration_feeds(), op_types_to_quantize=["Conv"], per_channel=True
        )
    pipeline = reference.pipeline
    cases = [(sample, reference.trace(sample)) for sample in reference.samples[:HARM_IMAGES]]
    reference = reference.variant(reference.samples[: arguments.images])

    def loss(graph: Graph) -> float:
        session, total = Session(graph), Agreement()
        for sample, trace in cases:
            outputs = session.run(reference.graph_feeds(trace["preprocess"]))
            finished = pipeline.finish(sample, {"preprocess": trace["preprocess"], "engine": outputs})
            total += pipeline.agreement(trace, finished)
        return total.loss

    sound, where, counts = loss(healthy), places(healthy), Counter[str]()
    faults = [(scale, factor) for scale in where for factor in (16, 1 / 16)]
    random.Random(arguments.seed).shuffle(faults)
    for scale, factor in faults:
        broken = plant(healthy, scale, factor)
        if (real := loss(broken)) < sound + HARM:
            counts["harmless"] += 1
            continue
        findings = verdict(reference, broken)
        counts["caught by the verdict"] += bool(findings)
        first = (
            findings or blame(reference.graph, broken, pipeline, cases[: arguments.images], arguments.device).findings
        )
        hit = bool(first) and first[0].layer in where[scale]
        counts.update({"harmful": 1, "first": hit})
        named = f"{first[0].layer} ({first[0].cause})" if first else "nothing"
        print(
            f"{scale} x{factor:g}: loss {real:.2f}, {'fail' if findings else 'PASS'}, {named}{'' if hit else ' MISS'}"
        )
        if counts["harmful"] == arguments.trials:
            break
    print(f"healthy loss {sound:.2f};", ", ".join(f"{name} {count}" for name, count in counts.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "planted"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--whole-sweep", action="store_true")
    parser.add_argument("--healthy", choices=["parity", "onnxruntime"], default="parity", help="whose quantiser")
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    images, weights = data("coco128/images/train2017"), data("models/yolov8n.pt")
    reference = Reference(Job.of("yolov8", weights=weights, images=images, imgsz=arguments.imgsz))
    print(f"{arguments.images} images at {arguments.imgsz}, {arguments.device}, {torch.get_num_threads()} threads")
    {"speed": speed, "planted": planted}[arguments.what](reference, arguments)


if __name__ == "__main__":
    main()
