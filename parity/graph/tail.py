"""The ends of a graph: what comes before its first learned layer, and after its last ones."""

from collections.abc import Collection, Iterable

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from parity.core.tensors import Tensors
from parity.graph.constants import changes_only_precision, stored
from parity.graph.model import WEIGHTED, Graph
from parity.graph.nodes import reads
from parity.graph.weights import stored_as

MOVES = frozenset({"Reshape", "Transpose", "Concat", "Split", "Slice", "Gather", "Squeeze", "Unsqueeze", "Flatten"})
"""They put values in other places, and change none."""

_INTEGER = frozenset({"QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "QGemm"})
_MOST_BINS = 64


def learns(graph: Graph, node: NodeProto) -> bool:
    """Whether it holds trained weights, and not a formula such as the mean of a box's bins or its corners."""
    constants = [name for name in node.input if name and name not in graph.activations]
    if not constants or graph.activations.isdisjoint(node.output):
        return False
    if node.op_type == "Add":  # A bias that is added apart.
        makers = (graph.producer.get(name) for name in node.input if name in graph.activations)
        return any(
            maker and maker.op_type in WEIGHTED and len(maker.input) < 3 and learns(graph, maker) for maker in makers
        )
    if node.op_type not in WEIGHTED:
        return node.op_type in _INTEGER or node.op_type.endswith("Normalization")
    weights = stored(graph, constants[0])
    if weights is None or not 1 < weights.array.size <= _MOST_BINS:
        return True
    values = weights.values.ravel()
    return not np.allclose(values, np.arange(len(values)), atol=0.3) and bool((values % 0.5).any())


def tail_of(graph: Graph) -> list[str]:
    """The activations that no learned layer depends on, in running order."""
    feeding: set[str] = set()
    for node in reversed(graph.nodes):
        if not feeding.isdisjoint(node.output) or learns(graph, node):
            feeding.update(name for name in reads(node) if name in graph.activations)
    return [name for name in graph.producer if name in graph.activations and name not in feeding]


def gives_raw_maps(graph: Graph) -> bool:
    """Whether it outputs one map for each level of a head, as its last learned layers give it."""
    shapes = [output.shape for output in graph.outputs]
    if len(shapes) < 2 or min(map(len, shapes)) < 4:
        return False
    if not any(shapes[0][axis] and len({shape[axis] for shape in shapes}) == 1 for axis in (1, -1)):
        return False
    makers = (graph.producer[name] for name in tail_of(graph))
    return all(node.op_type in MOVES or changes_only_precision(node) or learns(graph, node) for node in makers)


def front_of(graph: Graph) -> tuple[str, list[NodeProto]] | None:
    """The tensor that the first layer with weights reads, and the nodes that make it from the inputs."""
    weighted = (node for node in graph.nodes if node.op_type in WEIGHTED | _INTEGER and learns(graph, node))
    if (layer := next(weighted, None)) is None:
        return None
    name = next(name for name in layer.input if name in graph.activations)
    return name, [node for node in nodes_between(graph, (), [name]) if not graph.activations.isdisjoint(node.output)]


def nodes_between(graph: Graph, given: Collection[str], wanted: Iterable[str]) -> list[NodeProto]:
    """The nodes that make `wanted` if `given` are there already, in running order."""
    needed, kept = {name for name in wanted if name not in given}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(name for name in reads(node) if name not in given)
    return kept[::-1]


def part_between(graph: Graph, given: Tensors, wanted: Collection[str], fixed: Tensors) -> Graph:
    """The part that makes `wanted` from tensors shaped like `given`. `fixed` are stored in it as constants."""
    nodes, weights = nodes_between(graph, {*given, *fixed}, wanted), dict(graph.weights)
    read = dict.fromkeys(name for node in nodes for name in reads(node))
    made = {name for node in nodes for name in node.output}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in given.items()
        if name in read and name not in made
    ]
    constants = [graph.initializers[name] for name in read if name in graph.initializers]
    constants += [stored_as(name, fixed[name], weights) for name in read if name in fixed and name not in made]
    outputs = [ValueInfoProto(name=name) for name in wanted]
    return Graph(graph.around(helper.make_graph(nodes, "part", inputs, outputs, constants)), weights)
