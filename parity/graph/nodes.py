"""What an ONNX node reads and is set to, and a graph's nodes named, ordered and pruned in place."""

from collections.abc import Container, MutableSequence
from typing import Any

import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from parity.core.errors import InputError


def attributes(node: NodeProto) -> dict[str, Any]:
    """A node's attributes as Python values, with strings decoded and tensors as arrays."""
    found = {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            value = numpy_helper.to_array(value)
        found[attribute.name] = value.decode() if isinstance(value, bytes) else value
    return found


def subgraphs(node: NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def reads(node: NodeProto) -> list[str]:
    """The tensors that a node needs, those that an If or Loop body takes from outside included."""
    names = [name for name in node.input if name]
    for body in subgraphs(node):
        own = {value.name for value in (*body.input, *body.initializer)}
        own.update(output for inner in body.node for output in inner.output)
        names += [name for inner in body.node for name in reads(inner) if name not in own]
        names += [value.name for value in body.output if value.name not in own]
    return names


def drop_unused(graph: onnx.GraphProto) -> None:
    """Remove the nodes and initializers that no output depends on. The nodes must be in running order."""
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(reads(graph.node[index]))
    fed = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    keep_only(graph.initializer, needed)
    keep_only(graph.input, needed | fed)


def keep_only(entries: MutableSequence[Any], names: Container[str]) -> None:
    for index in reversed(range(len(entries))):
        if entries[index].name not in names:
            del entries[index]


def name_nodes(graph: onnx.GraphProto) -> None:
    seen: set[str] = set()
    for index, node in enumerate(graph.node):
        if not node.name or node.name in seen:
            node.name = f"{node.name or node.op_type}#{index}"
        seen.add(node.name)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Quantisers and precision converters often leave nodes out of order, which ONNX Runtime tolerates."""
    nodes = list(graph.node)
    made_by = {output: index for index, node in enumerate(nodes) for output in node.output if output}
    needs = [[made_by[name] for name in reads(node) if name in made_by] for node in nodes]
    order: dict[int, None] = {}
    entered: set[int] = set()
    stack = list(reversed(range(len(nodes))))
    while stack:
        index = stack[-1]
        waiting = [other for other in needs[index] if other not in order]
        if not waiting:
            order[stack.pop()] = None
        elif index in entered:
            raise InputError(f"the ONNX graph has a cycle at node {nodes[index].name}")
        else:
            entered.add(index)
            stack += reversed(waiting)
    if list(order) != list(range(len(nodes))):
        del graph.node[:]
        graph.node.extend(nodes[index] for index in order)
