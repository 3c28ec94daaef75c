"""Repair a model from coco128, without labels, and score it on coco_val158 beside other quantisers' files.

    PARITY_TEST_DATA=... python -m benchmarks.repair [--model yolov8n] [--backend onnxruntime] [--peers ...] [--out DIR]

The peers are calibrated on the same 32 photos. NNCF and ModelOpt must be installed for their rows. Latency is on one
thread, as CPU time: the lower quartile over the 158 photos, with all files taking turns. `--out` keeps the files, and
reuses those that it has.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import PARITY, data, measure
from parity import api
from parity.accuracy.estimate import Estimator
from parity.backends import BACKENDS
from parity.core.devices import cores
from parity.graph.model import Graph
from parity.graph.ort_defaults import quantise_with_defaults
from parity.graph.session import threads_per_session
from parity.graph.storage import save_graph
from parity.graph.unsigned import with_unsigned_activations
from parity.measure.dataset import DataSet
from parity.models.job import Job
from parity.models.reference import Reference
from parity.models.source import ModelSource

MODELS = {
    "yolov8n": ("models/yolov8n.pt", "instances"),
    "yolov5n": ("models/yolov5n.pt", "instances"),
    "yolov8n-seg": ("models/yolov8n-seg.pt", "instances"),
    "yolo11n-pose": ("field/yolo11n-pose.pt", "person_keypoints"),
}


def decoding(graph):
    """The nodes after the last learned convolutions, which every peer needs to be told to leave in float."""
    needed = graph.computing(
        node.output[0] for node in graph.nodes if node.op_type == "Conv" and "dfl" not in node.name
    )
    return [node.name for node in graph.nodes if node.name not in needed.by_name]


def with_onnx_runtime(reference, source, path, **options):
    from onnxruntime.quantization import QuantType

    graph = Graph.load(source)
    options |= {"per_channel": True, "activation_type": QuantType.QUInt8, "nodes_to_exclude": decoding(graph)}
    options["weight_type"] = QuantType[options["weight_type"]]
    save_graph(quantise_with_defaults(graph, reference.calibration_feeds(), **options), path)


def with_nncf(reference, source, path):
    """Its accuracy control has no labels either: it is held to 0.01 of Parity's estimate on 16 other photos."""
    import nncf
    import onnx
    import onnxruntime

    estimator, graph, samples = Estimator(reference), Graph.load(source), list(reference.samples[:16])
    traces = {sample.name: reference.trace(sample) for sample in samples}

    def validate(model, items):
        session = model if hasattr(model, "run") else onnxruntime.InferenceSession(model.SerializeToString())
        terms = []
        for sample in items:
            trace = traces[sample.name]
            outputs = dict(zip(trace["engine"], session.run(None, graph.named(trace["preprocess"])), strict=True))
            terms.append(estimator.drop_terms(sample, trace, trace | {"engine": outputs}))
        return 1 - estimator.expected_drop(np.concatenate(terms)), None

    model = nncf.quantize_with_accuracy_control(
        onnx.load(source),
        nncf.Dataset(list(reference.calibration_feeds())),
        nncf.Dataset(samples, lambda sample: graph.named(traces[sample.name]["preprocess"])),
        validate,
        max_drop=0.01,
        preset=nncf.QuantizationPreset.MIXED,
        ignored_scope=nncf.IgnoredScope(names=decoding(graph), validate=False),
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(ranking_subset_size=4),
    )
    save_graph(with_unsigned_activations(Graph(model)), path)  # OpenVINO computes signed codes wrongly after a Concat.


def with_modelopt(reference, source, path):
    """Given the list that the repair wrote for it."""
    from modelopt.onnx.quantization import quantize

    inputs = np.concatenate([next(iter(feeds.values())) for feeds in reference.calibration_feeds()])
    options = json.loads(source.with_name("keep_float.modelopt.json").read_text())
    options |= {"calibration_method": "max", "calibration_eps": ["cpu"], "high_precision_dtype": "fp32"}
    quantize(str(source), calibration_data=inputs, output_path=str(path), **options)


PEERS = {
    "ort-u8u8": lambda *given: with_onnx_runtime(*given, weight_type="QUInt8"),
    "ort-u8s8": lambda *given: with_onnx_runtime(*given, weight_type="QInt8"),
    "ort-u8s8-reduced": lambda *given: with_onnx_runtime(*given, weight_type="QInt8", reduce_range=True),
    "nncf": with_nncf,
    "modelopt": with_modelopt,
}


def compare(files, reference, backend):
    """The first file is the float model."""
    dataset, runtime = DataSet(reference), BACKENDS.load(backend)(reference.case)
    metric, pipeline = dataset.metric, reference.variant(case=dataset.metric.evaluation_case()).pipeline
    graphs = {name: Graph.load(path) for name, path in files.items()}
    kept, seconds = {name: {} for name in files}, {name: [] for name in files}
    with threads_per_session(1):
        engines = {
            name: runtime.engine(ModelSource(reference, graph), graph.precision) for name, graph in graphs.items()
        }
        for sample in dataset.samples:
            feeds = reference.feeds(sample)
            for name, engine in engines.items():
                start, outputs = time.process_time(), engine.run(graphs[name].named(feeds))
                seconds[name].append(time.process_time() - start)
                kept[name][sample.name] = metric.keep(sample, pipeline.trace(sample, feeds, outputs))
    scores = {name: metric.score(kept[name], dataset.labels).figures for name in files}
    base = next(iter(scores.values()))
    for name, path in files.items():
        figures = (
            f"{x} {one.value:.4f} ({one.value - base[x].value:+.4f})" for x, one in scores[name].items() if "95" in x
        )
        layers = engines[name].layer_info()
        whole = sum(
            x.op_type == "Conv" and x.name in layers and layers[x.name].precision == "int8" for x in graphs[name].nodes
        )
        speed = f"{1000 * np.percentile(seconds[name], 25):5.1f} ms, {path.stat().st_size / 1e6:4.1f} MB"
        print(f"{name:17} {speed}, {whole} convolutions in integers,", ", ".join(figures), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="yolov8n")
    parser.add_argument("--backend", choices=("onnxruntime", "openvino"), default="onnxruntime")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[])
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    weights, labels = MODELS[arguments.model]
    weights, photos = data(weights), data("coco128/images/train2017")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.out or Path(scratch)) / arguments.model
        out = folder / arguments.backend
        if not (out / "repaired.onnx").exists():
            command = *PARITY, "repair", weights, "--images", photos, "--backend", arguments.backend, "--out", out
            print(f"repair on {cores()} cores: {measure(*command, expect=(0, 1))}", flush=True)
        print(api.load_results(out).repair.summary, flush=True)
        files = {"float": out / "float.onnx", "Parity": out / "repaired.onnx"}
        for name in arguments.peers:
            files[name] = folder / f"{name}.onnx"
            if not files[name].exists():
                PEERS[name](Reference(Job.of(weights=weights, images=photos)), files["float"], files[name])
        val = {"images": data("coco_val158/images"), "labels": data(f"coco_val158/annotations/{labels}_val2017.json")}
        compare(files, Reference(Job.of(weights=weights, nms={"max_detections": 100}, **val)), arguments.backend)


if __name__ == "__main__":
    main()
