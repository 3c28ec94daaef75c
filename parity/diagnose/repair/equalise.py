"""Moving the difference between a tensor's channels into the weights that read it, so that one scale suits them all."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from parity.core.progress import track
from parity.core.tensors import Array, Tensors
from parity.graph.integers import bias_of
from parity.graph.model import Graph
from parity.graph.nodes import attributes, drop_unused
from parity.graph.quantise import WeightedLayer
from parity.graph.segments import Segments
from parity.graph.weights import stored_as

_INPUTS = 8
_MOST = 8.0
"""The largest factor. A channel that was quiet on a few inputs may not be on others."""


def equalise(graph: Graph, layers: Sequence[WeightedLayer], feeds: Sequence[Tensors]) -> tuple[Graph, int]:
    """A graph that computes the same, and how many tensors were changed. Only those that convolutions alone read are.

    The factors go into the convolution before a ReLU. After another activation function they would need a Mul of their
    own, which takes more time than it gains accuracy.
    """
    convolutions = {x.name: x for x in layers if x.axis == 0 and graph.by_name[x.name].op_type == "Conv"}
    outputs = {spec.name for spec in graph.outputs}

    def maker(tensor: str) -> WeightedLayer | None:
        node = graph.producer[tensor]
        source = graph.producer.get(node.input[0]) if node.op_type in ("Relu", "LeakyRelu") else None
        if source is None or len(graph.consumers[node.input[0]]) > 1 or node.input[0] in outputs:
            return None
        layer = convolutions.get(source.name)
        return layer if layer and bias_of(graph, layer) is not None else None

    tensors = [
        name
        for name in dict.fromkeys(layer.activation for layer in convolutions.values())
        if name in graph.producer and name not in outputs
        if all(node.name in convolutions and _plain(node, convolutions[node.name]) for node in graph.consumers[name])
        if maker(name)
    ]
    if not tensors:
        return graph, 0
    model, arrays = graph.draft(), dict(graph.weights)
    changed: dict[tuple[str, int], Array] = {}
    for name, peaks in _peaks(graph, tensors, feeds[:_INPUTS]).items():
        readers = [convolutions[node.name] for node in graph.consumers[name]]
        # Weights with a scale for each channel take any factor. Others share the difference with the activation.
        share = 1.0 if all(layer.values.shape[1] == 1 for layer in readers) else 0.5
        factors = np.minimum((peaks.max() / np.maximum(peaks, 1e-20)) ** share, _MOST).clip(1).astype(np.float32)
        for layer in readers:
            values = changed.get((layer.name, 1), layer.values)
            changed[layer.name, 1] = values / _along(factors, int(values.shape[1] > 1), values.ndim)
        source = maker(name)
        assert source
        values = changed.get((source.name, 1), source.values)
        changed[source.name, 1] = values * _along(factors, 0, values.ndim)
        changed[source.name, 2] = factors * np.asarray(bias_of(graph, source))
    for node in model.graph.node:
        for position in (at for at in (1, 2) if (node.name, at) in changed):
            name = f"{node.name}/equalised_{position}"
            model.graph.initializer.append(stored_as(name, changed[node.name, position], arrays))
            node.input[position : position + 1] = [name]
    drop_unused(model.graph)
    return Graph(model, arrays), len(tensors)


def _plain(node: NodeProto, layer: WeightedLayer) -> bool:
    """Whether it reads all of several channels, or is depthwise with one output for each."""
    groups, (outputs, inputs) = attributes(node).get("group", 1), layer.values.shape[:2]
    return inputs > 1 if groups == 1 else (outputs, inputs) == (groups, 1)


def _along(factors: Array, axis: int, axes: int) -> Array:
    return factors.reshape([-1 if one == axis else 1 for one in range(axes)])


def _peaks(graph: Graph, tensors: Sequence[str], feeds: Sequence[Tensors]) -> dict[str, Array]:
    """The largest magnitude in each channel."""
    segments, peaks = Segments(graph, tensors), dict[str, Array]()
    for part in (part for feed in track("Measuring channels", feeds) for part in segments(feed)):
        for name in part.keys() & set(tensors):
            found = np.nan_to_num(np.abs(part[name]).max((0, *range(2, part[name].ndim))), posinf=0)
            peaks[name] = np.maximum(found, peaks.get(name, 0))
    return {name: peaks[name] for name in tensors}
