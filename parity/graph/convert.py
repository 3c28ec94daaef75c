"""Rewriting a graph in another floating-point type, and making a half-precision graph round on any runtime."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal

import ml_dtypes
import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from parity.compare.kernel import as_float32
from parity.core.errors import UnsupportedError, one_line
from parity.core.tensors import Tensors
from parity.graph.model import QUANTISERS, STANDARD_DOMAINS, Graph
from parity.graph.nodes import drop_unused, keep_only, reads, subgraphs
from parity.graph.weights import is_stub, stored_as

HALVES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}

_HALF_TYPES = frozenset(HALVES.values())
_BF16_OPSET = 22
"""The first in which Conv and the pooling operators take BF16."""
_TYPE_ATTRIBUTES = frozenset({"to", "dtype", "output_dtype"})
_EXACT = frozenset(
    {"Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Relu", "Reshape"}
    | {"Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"}
)
"""Operators whose outputs are among their inputs' values, and so need no rounding."""


def at_opset(graph: Graph, opset: int) -> Graph:
    """`graph` with no local functions, at `opset` or later; the same object if it is that already."""
    if graph.opset >= opset and not graph.outline.functions:
        return graph
    from onnx import inliner, version_converter

    model = inliner.inline_local_functions(graph.outline) if graph.outline.functions else graph.outline
    if graph.opset < opset:
        try:
            model = version_converter.convert_version(model, opset)
        except Exception as error:  # Its C++ errors share no base class.
            raise UnsupportedError(
                f"this needs ONNX opset {opset}, and the graph's opset {graph.opset} cannot be raised "
                f"({one_line(error)}); export it at {opset}"
            ) from error
        model.ir_version = max(model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return Graph(model, graph.weights)


def redirect(node: NodeProto, names: Mapping[str, str]) -> None:
    """Make a node, and any If or Loop body that it has, read other tensors."""
    node.input[:] = [names.get(name, name) for name in node.input]
    for body in subgraphs(node):
        for inner in body.node:
            redirect(inner, names)


def replace_nodes(graph: onnx.GraphProto, nodes: list[NodeProto]) -> None:
    """`nodes` may include the graph's own."""
    count = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:count]


def to_float_type(graph: Graph, precision: Literal["fp16", "bf16"], keep: Collection[str] = ()) -> Graph:
    """Typed ONNX that computes in `precision`, between float32 inputs and outputs. Names are kept.

    The nodes in `keep`, arithmetic on shapes, If and Loop, and whatever ONNX defines for float32 alone stay in float32.
    """
    graph = at_opset(widen(graph), _BF16_OPSET if precision == "bf16" else 0)
    half, model, weights = HALVES[precision], graph.draft(), dict(graph.weights)
    outputs = {spec.name for spec in graph.outputs}
    narrow: dict[str, str] = {}  # For each tensor, where its value is found in either type.
    wide: dict[str, str] = {}
    nodes: list[NodeProto] = []
    plans = [None if node.name in keep else _narrow_inputs(graph, node, half) for node in graph.nodes]
    needed_wide = outputs | {
        name
        for node, plan in zip(graph.nodes, plans, strict=True)
        for index, name in enumerate(node.input if plan is not None else reads(node))
        if plan is None or index not in plan
    }
    stored = {tensor.name: tensor for tensor in model.graph.initializer}

    def fresh(name: str) -> str:
        """A graph that was converted once before has such names already."""
        return fresh(f"{name}_") if name in graph.producer or name in stored else name

    def as_narrow(name: str) -> str:
        if name not in narrow:
            narrow[name] = fresh(f"{name}_{precision}")
            if (value := graph.constant(name)) is None:
                nodes.append(_cast(name, narrow[name], half))
                return narrow[name]
            dtype = helper.tensor_dtype_to_np_dtype(half)
            most = float(ml_dtypes.finfo(dtype).max)
            # Attention masks are filled with float32's lowest value, which must not become infinite.
            if not -1e30 <= value.min(initial=0) <= value.max(initial=0) <= 1e30:
                value = np.where(np.abs(value) > 1e30, np.clip(value, -most, most), value)
            if name in stored and name not in needed_wide:
                narrow[name] = name
            with np.errstate(over="ignore"):
                tensor = stored_as(narrow[name], value.astype(dtype), weights)
            (stored[name] if narrow[name] == name else model.graph.initializer.add()).CopyFrom(tensor)
        return narrow[name]

    for node, plan in zip(model.graph.node, plans, strict=True):
        for index in plan or ():
            node.input[index] = as_narrow(node.input[index])
        if plan is None:
            redirect(node, wide)
        else:
            node.input[:] = [name if i in plan else wide.get(name, name) for i, name in enumerate(node.input)]
        nodes.append(node)
        for index, name in enumerate(node.output if plan is not None else ()):
            if graph.element_type(name) != TensorProto.FLOAT:
                continue
            _set_type_attributes(node, {TensorProto.FLOAT}, half)
            narrow[name] = node.output[index] = fresh(f"{name}_{precision}") if name in outputs else name
            if name in needed_wide:
                wide[name] = name if name in outputs else fresh(f"{name}_fp32")
                nodes.append(_cast(narrow[name], wide[name], TensorProto.FLOAT))
    replace_nodes(model.graph, nodes)
    del model.graph.value_info[:]
    _drop_overridable(model.graph)
    model.ir_version = max(model.ir_version, 4)  # Before 4, every weight had to be an input.
    drop_unused(model.graph)
    return Graph(model, weights)


def _narrow_inputs(graph: Graph, node: NodeProto, half: int) -> list[int] | None:
    """The inputs that a node takes in the half type, or `None` if the whole node has to stay as it is."""
    tensors = [name for name in (*node.input, *node.output) if name]
    if graph.activations.isdisjoint(tensors) or subgraphs(node) or node.op_type in QUANTISERS:
        return None
    if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type):
        return None
    if not all(graph.element_type(name) for name in tensors):
        return None
    schema = onnx.defs.get_schema(node.op_type, graph.opset)
    wanted = f"tensor({TensorProto.DataType.Name(half).lower()})"

    def allowed(names: list[str], formals: Sequence[onnx.defs.OpSchema.FormalParameter]) -> dict[int, bool]:
        floats = [i for i, name in enumerate(names) if graph.element_type(name) == TensorProto.FLOAT]
        return {i: wanted in formals[min(i, len(formals) - 1)].types for i in floats}

    inputs, outputs = allowed(list(node.input), schema.inputs), allowed(list(node.output), schema.outputs)
    if not all(outputs.values()) or not inputs.get(0, True):
        return None
    # Resize's region of interest is a coordinate, and TensorRT wants it in float32.
    return [i for i, fits in inputs.items() if fits and not (node.op_type == "Resize" and i)]


def widen(graph: Graph) -> Graph:
    """A graph with FP16 or BF16 tensors as plain float32; the same object if it has none."""
    if not _has_halves(graph.outline.graph):
        return graph
    model = at_opset(graph, 0).draft()
    _widen(model.graph)
    return Graph(model, _wide_weights(graph))


def emulate_rounding(graph: Graph) -> Graph:
    """A float32 graph that rounds and overflows wherever `graph` has an FP16 or BF16 tensor.

    ONNX Runtime's CPU provider computes half types in float32 and drops the casts between nodes, but it keeps a
    cast to half and back in a float32 graph. Each tensor name holds the rounded value; inputs and outputs are float32.
    """
    if not _has_halves(graph.outline.graph):
        return graph
    model = onnx.shape_inference.infer_shapes(at_opset(graph, 0).outline)
    rounded = [(body, _half_tensors(body)) for body in _bodies(model.graph)]
    _widen(model.graph)
    # Innermost first, since replacing a graph's nodes copies their bodies.
    for body, halves in reversed(rounded):
        nodes: list[NodeProto] = []
        fed = {spec.name: f"{spec.name}_rounded" for spec in graph.inputs if spec.name in halves}
        for name, new in fed.items():
            nodes += _round(name, new, halves[name])
        for node in body.node:
            redirect(node, fed)
            nodes.append(node)
            for index, name in enumerate(node.output):
                if name in halves and node.op_type not in _EXACT:
                    node.output[index] = f"{name}_unrounded"
                    nodes += _round(node.output[index], name, halves[name])
        replace_nodes(body, nodes)
    return Graph(model, _wide_weights(graph))


def _round(source: str, result: str, half: int) -> list[NodeProto]:
    return [_cast(source, f"{result}_half", half), _cast(f"{result}_half", result, TensorProto.FLOAT)]


def _cast(source: str, result: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [source], [result], name=f"{result}/Cast", to=to)


def _bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for body in subgraphs(node):
            yield from _bodies(body)


def _half_tensors(body: onnx.GraphProto) -> dict[str, int]:
    """By declared type. Where inference stopped, as after a custom operator, a node's outputs follow its input."""
    types = {tensor.name: tensor.data_type for tensor in body.initializer}
    types |= {value.name: value.type.tensor_type.elem_type for value in (*body.input, *body.value_info, *body.output)}
    for node in body.node:
        for name in node.output:
            if not types.get(name) and node.input:
                types[name] = types.get(node.input[0], 0)
    return {name: kind for name, kind in types.items() if name and kind in _HALF_TYPES}


def _stored_tensors(body: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from body.initializer
    yield from (a.t for node in body.node for a in node.attribute if a.type == onnx.AttributeProto.TENSOR)


def _has_halves(graph: onnx.GraphProto) -> bool:
    return any(
        any(tensor.data_type in _HALF_TYPES for tensor in _stored_tensors(body))
        or any(value.type.tensor_type.elem_type in _HALF_TYPES for value in body.input)
        or any(a.name in _TYPE_ATTRIBUTES and a.i in _HALF_TYPES for node in body.node for a in node.attribute)
        for body in _bodies(graph)
    )


def _wide_weights(graph: Graph) -> Tensors:
    halves = {name for name in graph.weights if graph.initializers[name].data_type in _HALF_TYPES}
    return graph.weights | {name: as_float32(graph.weights[name]) for name in halves}


def _widen(graph: onnx.GraphProto) -> None:
    for body in _bodies(graph):
        for tensor in _stored_tensors(body):
            if tensor.data_type in _HALF_TYPES and is_stub(tensor):
                tensor.data_type = TensorProto.FLOAT
            elif tensor.data_type in _HALF_TYPES:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
        for value in (*body.input, *body.value_info, *body.output):
            if value.type.tensor_type.elem_type in _HALF_TYPES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for node in body.node:
            _set_type_attributes(node, _HALF_TYPES, TensorProto.FLOAT)


def _set_type_attributes(node: NodeProto, old: set[int] | frozenset[int], new: int) -> None:
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in old:
            attribute.i = new


def _drop_overridable(graph: onnx.GraphProto) -> None:
    """Old exporters list weights among the inputs too, where they would keep their former type."""
    keep_only(graph.input, {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer})
