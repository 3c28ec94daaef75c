"""What an ONNX graph tells of the inputs that it takes."""

from collections.abc import Iterator

from onnx import NodeProto

from parity.graph.model import QUANTISERS, Graph
from parity.graph.nodes import attributes
from parity.io.signature import ModelInput, Signature

_SAME_VALUES = QUANTISERS | {"Cast", "Identity"}
_MOVERS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Slice"})
_TABLES = {"Gather": {1: 0}, "EmbedLayerNormalization": {0: 2, 1: 4}, "QEmbedLayerNormalization": {0: 2, 1: 4}}
"""For each input of an operator that holds indices, the input that holds their table."""


def graph_signature(graph: Graph) -> Signature:
    """It needs no weights. Half-precision inputs count as float32, in which the reference runs."""
    found = []
    for spec in graph.inputs:
        shape = list(spec.shape)
        for node, place in _readers(graph, spec.name, _SAME_VALUES):
            weights = _dimensions(graph, node.input[1]) if node.op_type == "Conv" and place == 0 else None
            if weights and len(weights) == len(shape):
                shape[1] = shape[1] or weights[1] * attributes(node).get("group", 1)
        tables = [
            rows[0]
            for node, place in _readers(graph, spec.name, _SAME_VALUES | _MOVERS)
            if place in _TABLES.get(node.op_type, ()) and not attributes(node).get("axis")
            if (rows := _dimensions(graph, node.input[_TABLES[node.op_type][place]]))
        ]
        dtype = "float32" if spec.dtype.endswith("float16") else spec.dtype
        used = any(node.op_type != "Shape" for node in graph.consumers.get(spec.name, ()))
        found.append(ModelInput(spec.name, dtype, tuple(shape), min(tables, default=None), used))
    return tuple(found)


def _readers(graph: Graph, tensor: str, through: frozenset[str]) -> Iterator[tuple[NodeProto, int]]:
    for node in graph.consumers.get(tensor, ()):
        if node.op_type in through and node.input[0] == tensor:
            yield from _readers(graph, node.output[0], through)
        elif tensor in node.input:
            yield node, list(node.input).index(tensor)


def _dimensions(graph: Graph, name: str) -> list[int] | None:
    while name in graph.producer and graph.producer[name].op_type in _SAME_VALUES:
        name = graph.producer[name].input[0]
    if name in graph.initializers:
        return list(graph.initializers[name].dims)
    return None if (value := graph.constant(name)) is None else list(value.shape)
