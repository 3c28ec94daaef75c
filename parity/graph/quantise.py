"""Q/DQ in the form that TensorRT takes: symmetric, on the inputs of weighted layers, weights by channel, float bias."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from onnx import NodeProto, helper, numpy_helper

from parity.core.case import Calibrator, Precision
from parity.core.errors import UnsupportedError
from parity.core.tensors import Array, Tensors
from parity.graph.calibrate import STEPS, calibrate
from parity.graph.convert import at_opset, replace_nodes, widen
from parity.graph.model import WEIGHTED, Graph
from parity.graph.nodes import attributes, drop_unused
from parity.graph.session import Session

_FORMATS: dict[str, tuple[type, float, int]] = {"int8": (np.int8, STEPS, 13), "fp8": (ml_dtypes.float8_e4m3fn, 448, 19)}
"""The type, its largest value, and the first opset that quantises to it by channel."""


@dataclass(frozen=True)
class WeightedLayer:
    """A node that multiplies an activation by constant weights."""

    name: str
    activation: str
    weight: str
    values: Array = field(repr=False, compare=False)
    axis: int | None
    """The weights' axis of output channels; `None` where TensorRT takes only one scale."""
    narrow: bool
    """It makes one channel from each group of inputs, as a depthwise or a DFL convolution does."""


def weighted_layers(graph: Graph) -> list[WeightedLayer]:
    """The layers of a float32 graph that can be quantised, in running order."""
    layers = []
    for node in graph.nodes:
        live = [name in graph.activations for name in node.input[:2]]
        if node.op_type not in WEIGHTED or sum(live) != 1:
            continue
        activation, weight = node.input[live.index(True)], node.input[live.index(False)]
        values = _evaluate(graph, weight)
        if values is not None and values.dtype == np.float32 and values.size:
            axis = _channel_axis(node, values) if live[0] else None
            groups = attributes(node).get("group", 1) if node.op_type == "Conv" else 1
            narrow = values.ndim == 1 or (axis is not None and values.shape[axis] == groups)
            layers.append(WeightedLayer(node.name, activation, weight, values, axis, narrow))
    return layers


def default_layers(graph: Graph) -> list[WeightedLayer]:
    """All but the narrow ones, which hold few multiply-adds, gain little from INT8 kernels and lose much."""
    layers = weighted_layers(graph)
    if not layers:
        raise UnsupportedError("the graph has no Conv, ConvTranspose, Gemm or MatMul with float weights to quantise")
    return [layer for layer in layers if not layer.narrow] or layers


def _channel_axis(node: NodeProto, values: Array) -> int | None:
    if node.op_type == "Conv":
        return 0
    if node.op_type == "ConvTranspose":
        return 1 if attributes(node).get("group", 1) == 1 else None
    return None if values.ndim != 2 else 0 if attributes(node).get("transB") else 1


def _evaluate(graph: Graph, name: str) -> Array | None:
    """A tensor's value if it follows from constants alone, as a transposed weight does."""
    if (value := graph.constant(name)) is not None:
        return value
    part = graph.computing([name])
    return None if part.inputs else Session(part, literal=True).run({})[name]


def prepare(graph: Graph, precision: Precision = "int8") -> Graph:
    """A float graph as `insert` needs it: in float32, at an opset that has the quantised type."""
    return at_opset(widen(graph), _FORMATS[precision][2])


def scale_for(limit: Array | float, precision: Precision = "int8") -> Array:
    """TensorRT rejects a scale of zero, so a tensor or channel that is all zero gets a range of 1."""
    return np.asarray(np.where(np.asarray(limit) > 1e-30, limit, 1) / _FORMATS[precision][1], np.float32)


def weight_scale(layer: WeightedLayer, precision: Precision = "int8") -> Array:
    others = tuple(axis for axis in range(layer.values.ndim) if axis != layer.axis)
    return scale_for(np.abs(layer.values).max(others), precision)


def insert(
    graph: Graph, layers: Iterable[WeightedLayer], ranges: Mapping[str, float], precision: Precision = "int8"
) -> Graph:
    """Quantise these layers of a prepared graph, given the range of each one's activation.

    Weights stay float behind their own Q/DQ pair, which every TensorRT version reads and which shows what was lost.
    """
    model = graph.draft()
    chosen = {layer.name: layer for layer in layers}
    taken = {*graph.producer, *graph.initializers, *graph.by_name}
    made: dict[tuple[str, int | None], str] = {}
    nodes: list[NodeProto] = []

    def pair(tensor: str, scale: Array, axis: int | None) -> str:
        if (tensor, axis) not in made:
            stem = tensor
            while f"{stem}_scale" in taken or f"{stem}_quantized" in taken:
                stem += "_"
            taken.add(f"{stem}_scale")
            constants = {f"{stem}_scale": scale, f"{stem}_zero_point": np.zeros(scale.shape, _FORMATS[precision][0])}
            model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
            source = tensor
            for op, result in (("QuantizeLinear", f"{stem}_quantized"), ("DequantizeLinear", f"{stem}_dequantized")):
                nodes.append(helper.make_node(op, [source, *constants], [result], f"{stem}_{op}", axis=axis))
                source = result
            made[tensor, axis] = source
        return made[tensor, axis]

    for node in model.graph.node:
        if layer := chosen.get(node.name):
            names = {
                layer.activation: pair(layer.activation, scale_for(ranges[layer.activation], precision), None),
                layer.weight: pair(layer.weight, weight_scale(layer, precision), layer.axis),
            }
            node.input[:2] = [names[name] for name in node.input[:2]]
        nodes.append(node)
    replace_nodes(model.graph, nodes)
    model.ir_version = max(model.ir_version, 7)
    drop_unused(model.graph)
    return Graph(model, graph.weights)


def quantise(
    graph: Graph, feeds: Sequence[Tensors], precision: Precision = "int8", calibrator: Calibrator = "minmax"
) -> Graph:
    """A float graph in INT8 or FP8, calibrated on `feeds`. Names are kept; If and Loop bodies stay float."""
    graph = prepare(graph, precision)
    layers = default_layers(graph)
    return insert(graph, layers, calibrate(graph, [layer.activation for layer in layers], feeds, calibrator), precision)
