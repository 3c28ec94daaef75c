"""Running each deployment of a model once: on all labelled inputs for its true drop, and on views for the trials."""

import msgspec
import numpy as np
from onnx import numpy_helper

from benchmarks.verdicts import truth
from parity.accuracy.estimate import Estimator
from parity.graph.model import Graph
from parity.graph.ort_defaults import quantise_with_defaults
from parity.graph.session import Session, threads_per_session
from parity.io.views import view

POOL, VIEWS = 32, 8
"""Trials draw from this many inputs, each in this many views."""
FLOAT = "float"


def with_weights(graph, change):
    """`change` gets the number of each learned convolution, and its weights."""
    model = graph.copy_model()
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    names = [node.input[1] for node in model.graph.node if node.op_type == "Conv" and "dfl" not in node.name]
    for number, name in enumerate(name for name in names if name in tensors):
        values = change(number, numpy_helper.to_array(tensors[name])).astype(np.float32)
        tensors[name].CopyFrom(numpy_helper.from_array(values, name))
    return Graph(model)


def rounded(graph, bits):
    def change(number, values):
        step = np.abs(values).max((1, 2, 3), keepdims=True) / (2 ** (bits - 1) - 1) + 1e-30
        return np.round(values / step) * step

    return with_weights(graph, change)


def wrong_gains(graph, spread):
    """As if the fifth convolution's batch normalisation had been folded with other statistics."""
    gains = np.exp(np.random.default_rng(0).normal(0, spread, (4096, 1, 1, 1)))
    return with_weights(graph, lambda number, values: values * gains[: len(values)] if number == 4 else values)


def networks(reference):
    from onnxruntime.quantization import QuantType

    graph, feeds = reference.graph, list(reference.calibration_feeds())
    convolutions = {"op_types_to_quantize": ["Conv"], "activation_type": QuantType.QUInt8}
    return {
        FLOAT: graph,
        "Parity's INT8": reference.converted("int8"),
        "Parity's INT8, entropy": reference.converted("int8", "entropy"),
        "ONNX Runtime's INT8": quantise_with_defaults(graph, feeds, per_channel=True, **convolutions),
        "ONNX Runtime's INT8, per tensor": quantise_with_defaults(graph, feeds, **convolutions),
        "8-bit weights": rounded(graph, 8),
        "6-bit weights": rounded(graph, 6),
        "5-bit weights": rounded(graph, 5),
        "wrong gains in a layer": wrong_gains(graph, 0.25),
    }


def harsher_networks(graph):
    """Classifiers and U-Nets lose too little from the others."""
    return {
        "4-bit weights": rounded(graph, 4),
        "3-bit weights": rounded(graph, 3),
        **{f"gains wrong by {spread:g} in a layer": wrong_gains(graph, spread) for spread in (0.45, 0.6, 0.75, 0.9)},
    }


def output_faults(scorer):
    """Faults after the network, by name: the network that each follows, and the fault."""
    if getattr(scorer, "decode", None) not in (truth.yolov8_rows, truth.yolov5_rows):
        return {}

    def edited(outputs, edit):
        first = outputs[0].copy()
        rows = first[0].T if scorer.decode is truth.yolov8_rows else first[0]
        edit(rows, slice(4, -32 if outputs[1:] else None))
        return [first, *outputs[1:]]

    def shift(pixels):
        def edit(rows, scores):
            rows[:, :2] += pixels

        return lambda outputs: edited(outputs, edit)

    def silence(rows, scores):
        rows[: len(rows) * 16 // 21, scores] = 0

    return {
        "boxes off by 0.3 px": (FLOAT, shift(0.3)),
        "boxes off by 2 px": (FLOAT, shift(2)),
        "INT8 with stride 8 dead": ("ONNX Runtime's INT8", lambda outputs: edited(outputs, silence)),
    }


def collect(model):
    """For each deployment and for `FLOAT`: its accuracy, and its `Predictions` by input and view."""
    reference, scorer = model.reference, model.scorer
    graphs = networks(reference) | ({} if isinstance(scorer, truth.Detections) else harsher_networks(reference.graph))
    with threads_per_session(1):
        sessions = {name: Session(graph) for name, graph in graphs.items()}
    faults = output_faults(scorer)

    def outputs_of(sample):
        feeds = reference.feeds(sample)
        outputs = {name: list(one.run(reference.graph_feeds(feeds)).values()) for name, one in sessions.items()}
        return feeds, outputs | {name: fault(outputs[network]) for name, (network, fault) in faults.items()}

    readings = {name: [] for name in (*sessions, *faults)}
    for sample in model.labelled:
        for name, outputs in outputs_of(sample)[1].items():
            readings[name].append(scorer.read(sample, outputs))
    accuracy = {name: scorer.score(found) for name, found in readings.items()}

    estimator = Estimator(reference)
    kept = {name: [[] for _ in range(POOL)] for name in accuracy}
    for number, sample in enumerate(model.labelled[:POOL]):
        for seen in (view(sample, index) for index in range(VIEWS)):
            feeds, by_name = outputs_of(seen)
            for name, outputs in by_name.items():
                engine = dict(zip(reference.example_outputs, outputs, strict=True))
                kept[name][number].append(estimator.keep(seen, {"preprocess": feeds, "engine": engine}))
    made_from = {
        "case": msgspec.to_builtins(reference.case),
        "outputs": reference.output_specs,
        "labelled": len(model.labelled),
    }
    return made_from | {"accuracy": accuracy, "kept": kept}
