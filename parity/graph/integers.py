"""Writing a float graph in INT8, in one runtime's form and with its weights stored as integers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, helper

from parity.core.tensors import Array
from parity.graph.convert import replace_nodes
from parity.graph.model import Graph
from parity.graph.nodes import attributes, drop_unused
from parity.graph.placement import Form, place
from parity.graph.quantise import WeightedLayer
from parity.graph.weights import stored_as

Ranges = Mapping[str, tuple[float, float]]
"""The lowest and the highest value to hold, by tensor."""

_LARGEST_BIAS = 2**30


@dataclass(frozen=True)
class Grid:
    """The values that a quantised activation can take."""

    scale: Array
    zero_point: Array

    @classmethod
    def over(cls, low: float, high: float, symmetric: bool) -> "Grid":
        low, high = min(low, 0.0), max(high, 0.0)
        if high - low < 1e-30:  # Runtimes reject a scale of zero.
            high = 1.0
        if symmetric:
            return cls(np.array(max(-low, high) / 127, np.float32), np.array(0, np.int8))
        # Zero must be a code. Rounding its place to the nearest could cut off all of SiLU's shallow negative side.
        zero = min(max(round(255 * -low / (high - low)), int(low < -(high - low) / 1020)), 255 - (high > 0))
        return cls(np.array(high / (255 - zero) if high > -low else -low / zero, np.float32), np.array(zero, np.uint8))

    def rounded(self, values: Array) -> Array:
        ends, zero = np.iinfo(self.zero_point.dtype), int(self.zero_point)
        return np.clip(np.rint(values / self.scale), ends.min - zero, ends.max - zero) * self.scale


@dataclass(frozen=True)
class IntegerWeights:
    codes: Array
    """int8, in the shape of the layer's weights."""
    scale: Array
    """For each output channel, or one for all."""
    correction: Array | float = 0.0
    """To add to the bias."""


def grids(graph: Graph, layers: Sequence[WeightedLayer], ranges: Ranges, form: Form) -> dict[str, Grid]:
    """For each tensor that is quantised when these layers are."""
    found: dict[str, Grid] = {}
    for group in place(graph, layers, form).groups:
        lows, highs = zip(*(ranges[name] for name in group), strict=True)
        found |= dict.fromkeys(group, Grid.over(min(lows), max(highs), form.symmetric))
    return found


def bias_of(graph: Graph, layer: WeightedLayer) -> Array | None:
    """The layer's bias for each output channel, or zeros; `None` if it cannot be given another."""
    node = graph.by_name[layer.name]
    settings = attributes(node)
    if layer.axis is None or node.op_type == "MatMul" or (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1):
        return None
    channels = layer.values.shape[layer.axis]
    bias = graph.constant(node.input[2]) if len(node.input) > 2 and node.input[2] else np.zeros(channels, np.float32)
    return bias if bias is not None and bias.shape == (channels,) else None


def to_integers(
    graph: Graph, layers: Sequence[WeightedLayer], ranges: Ranges, weights: Mapping[str, IntegerWeights], form: Form
) -> Graph:
    """Quantise these layers of a prepared graph. Nodes keep their names."""
    placement, steps = place(graph, layers, form), grids(graph, layers, ranges, form)
    writer, chosen = _Writer(graph), {layer.name: layer for layer in layers}
    outputs, held = {spec.name for spec in graph.outputs}, dict[str, str]()
    for spec in graph.inputs:
        if spec.name in steps:
            held[spec.name] = writer.pair(spec.name, steps[spec.name])
    for node in writer.model.graph.node:
        for position, name in enumerate(node.input):
            if name in held and (node.name in placement.nodes or name in placement.inside):
                node.input[position] = held[name]
        if layer := chosen.get(node.name):
            input_scale = steps[layer.activation].scale if form.whole_convolutions else None
            writer.store_weights(node, layer, weights[layer.name], input_scale)
        writer.nodes.append(node)
        for position, name in enumerate(node.output):
            if name in placement.implied:
                continue
            if name in outputs and name in placement.inside:  # The model's output keeps its name.
                node.output[position] = writer.fresh(f"{name}_float")
                held[name] = writer.pair(node.output[position], steps[name], name)
            elif name in steps:
                held[name] = writer.pair(name, steps[name])
    return writer.finish()


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.model, self.nodes = graph, graph.draft(), list[NodeProto]()
        self._arrays = dict(graph.weights)
        self._taken = {*graph.producer, *graph.initializers, *graph.by_name, *(spec.name for spec in graph.inputs)}

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _constant(self, name: str, value: Array) -> str:
        self.model.graph.initializer.append(stored_as(name := self.fresh(name), value, self._arrays))
        return name

    def _node(self, op: str, stem: str, inputs: list[str], output: str = "", axis: int | None = None) -> str:
        output = output or self.fresh(f"{stem}_{'quantized' if op == 'QuantizeLinear' else 'dequantized'}")
        self.nodes.append(helper.make_node(op, inputs, [output], self.fresh(f"{stem}_{op}"), axis=axis))
        return output

    def pair(self, tensor: str, grid: Grid, output: str = "") -> str:
        constants = (
            self._constant(f"{tensor}_scale", grid.scale),
            self._constant(f"{tensor}_zero_point", grid.zero_point),
        )
        codes = self._node("QuantizeLinear", tensor, [tensor, *constants])
        return self._node("DequantizeLinear", tensor, [codes, *constants], output)

    def _stored(self, stem: str, codes: Array, scale: Array, axis: int | None) -> str:
        parts = {"quantized": codes, "scale": scale, "zero_point": np.zeros(scale.shape, codes.dtype)}
        return self._node("DequantizeLinear", stem, [self._constant(f"{stem}_{x}", parts[x]) for x in parts], axis=axis)

    def store_weights(
        self, node: NodeProto, layer: WeightedLayer, weights: IntegerWeights, input_scale: Array | None
    ) -> None:
        """With `input_scale`, the bias is stored in integers too."""
        codes, scale, bias = weights.codes, weights.scale, bias_of(self.graph, layer)
        if bias is not None:
            stem, bias = (
                node.input[2] if node.input[2:] and node.input[2] else f"{node.name}_bias",
                bias + weights.correction,
            )
            if input_scale is None:
                name = self._constant(f"{stem}_corrected", bias.astype(np.float32))
            else:
                # A channel whose weights are all but zero would need a bias beyond int32.
                wider = np.maximum(scale, np.abs(bias) / input_scale / _LARGEST_BIAS).astype(np.float32)
                shrink = (scale / wider).reshape([-1 if axis == layer.axis else 1 for axis in range(codes.ndim)])
                codes, scale = np.rint(codes * shrink).astype(np.int8), wider
                name = self._stored(
                    stem, np.rint(bias / (scale * input_scale)).astype(np.int32), scale * input_scale, 0
                )
            node.input[2:] = [name]
        node.input[list(node.input).index(layer.weight)] = self._stored(layer.weight, codes, scale, layer.axis)

    def finish(self) -> Graph:
        replace_nodes(self.model.graph, self.nodes)
        self.model.ir_version = max(self.model.ir_version, 7)
        drop_unused(self.model.graph)
        del self.model.graph.value_info[:]
        return Graph(self.model, self._arrays)
