"""What each layer costs to run, and in which precision a runtime runs it."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from parity.backends.base import Engine
from parity.core.progress import track
from parity.core.tensors import Tensors
from parity.graph.model import WEIGHTED, Graph
from parity.graph.nodes import attributes
from parity.graph.quantise import WeightedLayer
from parity.graph.quantisers import quantiser_behind
from parity.graph.session import Session

_RUNS = 4
_FEW_IN_FLOAT = 0.2


def multiply_adds(graph: Graph, feeds: Tensors) -> dict[str, int]:
    """For each Conv, ConvTranspose, Gemm and MatMul on activations. Shapes are read from a run, as some are dynamic."""
    nodes = [node for node in graph.nodes if node.op_type in WEIGHTED and node.output[0] in graph.activations]
    shapes = _shapes(graph, (name for node in nodes for name in (*node.input[:2], node.output[0])), feeds)
    counts = {}
    for node in nodes:
        left, right, result = (shapes[name] for name in (*node.input[:2], node.output[0]))
        if node.op_type.startswith("Conv"):
            counts[node.name] = math.prod(result if node.op_type == "Conv" else left) * math.prod(right[1:])
        else:
            counts[node.name] = math.prod(result) * left[0 if attributes(node).get("transA") else -1]
    return counts


def float_seconds(
    graph: Graph, layers: Sequence[WeightedLayer], feeds: Tensors, start: Callable[[Graph], Callable[[Tensors], object]]
) -> dict[str, float]:
    """The time of each layer by itself, on the runtime that `start` opens a graph with."""
    shapes, seconds = _shapes(graph, (layer.activation for layer in layers), feeds), {}
    for layer in track("Timing layers", layers):
        node, shape = NodeProto(), shapes[layer.activation]
        node.CopyFrom(graph.by_name[layer.name])
        del node.input[2:]
        source = helper.make_tensor_value_info(layer.activation, TensorProto.FLOAT, shape)
        result = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)
        body = helper.make_graph(
            [node], "layer", [source], [result], [numpy_helper.from_array(layer.values, layer.weight)]
        )
        run, inputs, times = start(Graph(graph.around(body))), {layer.activation: np.ones(shape, np.float32)}, []
        for _ in range(_RUNS):
            times.append(time.perf_counter())
            run(inputs)
        seconds[layer.name] = float(np.diff([*times, time.perf_counter()]).min())
    return seconds


def _shapes(graph: Graph, names: Iterable[str], feeds: Tensors) -> dict[str, list[int]]:
    model, outputs = graph.draft(), {name: f"{name}/shape" for name in names}
    for name, output in outputs.items():
        model.graph.node.append(helper.make_node("Shape", [name], [output]))
        model.graph.output.add(name=output)
    shapes = Session(Graph(model, graph.weights), literal=True).run(feeds)
    return {name: shapes[output].tolist() for name, output in outputs.items()}


def share_run_in(precision: str, engine: Engine, costs: Mapping[str, int]) -> float | None:
    """Of these multiply-adds, the part that the runtime itself says it runs in `precision`, if it says."""
    layers = engine.layer_info()
    known = {name: layers[name].precision for name in costs if name in layers}
    if not any(known.values()):
        return None
    return sum(costs[name] for name in known if known[name] == precision) / (sum(costs.values()) or 1)


def note_run_in_float(engine: Engine) -> list[str]:
    """A note if the runtime computes in float many of the layers that are written in INT8."""
    if engine.precision != "int8" or engine.emulated or (graph := engine.graph) is None:
        return []
    weighted = (node for node in graph.nodes if node.op_type in WEIGHTED)
    written = [node.name for node in weighted if all(quantiser_behind(graph, name) for name in node.input[:2])]
    layers = engine.layer_info()
    in_float = [name for name in written if name in layers and layers[name].precision not in (None, "int8")]
    if len(in_float) <= _FEW_IN_FLOAT * len(written):
        return []
    return [
        f"this runtime computes {len(in_float)} of its {len(written)} quantised layers in float, so they lose accuracy "
        "and gain no speed; `parity repair` with this --backend writes Q/DQ that it runs in integers"
    ]
