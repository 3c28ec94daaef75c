"""An indexed, read-only view of an ONNX model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto, helper, numpy_helper

from parity.core import cache
from parity.core.case import Precision
from parity.core.errors import InputError, one_line
from parity.core.tensors import Array, Tensors, TensorSpec
from parity.graph.nodes import attributes, drop_unused, keep_only, name_nodes, reads, sort_nodes
from parity.graph.weights import Weights, joined, read_external, taken_apart
from parity.graph.wire import read_model

FLOAT_TYPES = frozenset({TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE})
FP8_TYPES = frozenset({TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2})
FP16_MAX = 65504.0
STANDARD_DOMAINS = ("", "ai.onnx")
QUANTISERS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})
WEIGHTED = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_QUANTISED_OPERATOR = re.compile(r"Q[A-Z]|DynamicQuantize|.*(Integer|NBits|Bnb4|FpQ4|Quantized)")


def is_quantised_operator(op: str) -> bool:
    """Whether it computes with integer codes, as QLinearConv, QAttention, MatMulInteger and MatMulNBits do."""
    return op not in QUANTISERS and _QUANTISED_OPERATOR.match(op) is not None


class Graph:
    """Takes ownership of `model`, gives its nodes unique names and puts them in running order.

    A rewrite changes a `draft()`, and wraps it in a new `Graph` with the same `weights`.
    """

    def __init__(self, model: onnx.ModelProto, weights: Weights | None = None) -> None:
        name_nodes(model.graph)
        sort_nodes(model.graph)
        model, self.weights = taken_apart(model, weights or {})
        self.outline = model
        self.nodes: list[NodeProto] = list(model.graph.node)
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs = tuple(_spec(value) for value in model.graph.input if value.name not in self.initializers)
        self.outputs = tuple(_spec(value) for value in model.graph.output)
        self.by_name = {node.name: node for node in self.nodes}
        self.producer = {output: node for node in self.nodes for output in node.output if output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(reads(node)):
                self.consumers[name].append(node)

    @classmethod
    def load(cls, path: Path, with_weights: bool = True) -> "Graph":
        """Without weights it can be looked at, in milliseconds, but not run."""
        with _opened(path, with_weights) as (model, weights):
            if with_weights:
                return cls(model, read_external(model, path.absolute().parent, weights))
            for tensor in model.graph.initializer:
                tensor.ClearField("data_location")
            return cls(model)

    def named(self, feeds: Tensors) -> Tensors:
        """`feeds` under the names of the inputs: by name if all are there, otherwise by position."""
        names = [spec.name for spec in self.inputs]
        if feeds.keys() >= set(names):
            return {name: feeds[name] for name in names}
        return dict(zip(names, feeds.values(), strict=False))

    def draft(self) -> onnx.ModelProto:
        return joined(self.outline, {})

    def around(self, body: onnx.GraphProto) -> onnx.ModelProto:
        """A model of `body`, with this one's operator sets and functions."""
        version = max(self.outline.ir_version, 4)  # Before 4, every weight had to be an input.
        opsets, functions = self.outline.opset_import, self.outline.functions
        return onnx.ModelProto(ir_version=version, opset_import=opsets, functions=functions, graph=body)

    def copy_model(self) -> onnx.ModelProto:
        """With its weights inside."""
        return joined(self.outline, self.weights)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The whole model, for a runtime that takes nothing else. It holds a second copy of the weights."""
        return self.copy_model()

    def raw(self, name: str) -> bytes | memoryview:
        """An initializer's bytes, as a file has them."""
        if name in self.weights:
            return self.weights[name].reshape(-1).view(np.uint8).data
        return self.initializers[name].raw_data or self.initializers[name].SerializeToString()

    @cached_property
    def digest(self) -> str:
        """A hash of everything that decides what the graph computes."""
        graph = self.outline.graph
        parts = (*self.outline.opset_import, *self.outline.functions, *graph.input, *graph.output, *graph.node)
        weights = ((t.name, t.data_type, list(t.dims), cache.digest(self.raw(t.name))) for t in graph.initializer)
        return cache.digest(*(part.SerializeToString() for part in parts), *weights)

    @cached_property
    def opset(self) -> int:
        return next((entry.version for entry in self.outline.opset_import if entry.domain in STANDARD_DOMAINS), 0)

    @cached_property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.outline.metadata_props}

    def constant(self, name: str) -> Array | None:
        """The value of an initializer or a Constant node, looking through Identity."""
        if name in self.weights:
            return np.broadcast_to(self.weights[name], self.weights[name].shape)  # A view that cannot be written.
        if name in self.initializers:
            return numpy_helper.to_array(self.initializers[name])
        node = self.producer.get(name)
        if node is not None and node.op_type == "Identity":
            return self.constant(node.input[0])
        if node is not None and node.op_type == "Constant":
            ((kind, value),) = attributes(node).items()
            return np.asarray(value, np.float32 if kind.startswith("value_float") else None)
        return None

    @cached_property
    def activations(self) -> frozenset[str]:
        """The inputs, and every tensor that depends on their values rather than only their shapes."""
        found = {spec.name for spec in self.inputs}
        for node in self.nodes:
            if node.op_type not in ("Shape", "Size") and not found.isdisjoint(reads(node)):
                found.update(filter(None, node.output))
        return frozenset(found)

    @cached_property
    def values(self) -> dict[str, onnx.ValueInfoProto]:
        """The type and shape of each tensor, as far as inference can tell."""
        light = self.around(onnx.GraphProto())
        source, graph = self.outline.graph, light.graph
        graph.node.extend(source.node)
        for domain in {node.domain for node in source.node} - {"", *(entry.domain for entry in light.opset_import)}:
            light.opset_import.add(domain=domain, version=1)  # Graph editors add plugin nodes without one.
        graph.input.extend(value for value in source.input if value.name not in self.initializers)
        graph.output.extend(source.output)
        # Inference reads only small constants, and copying the weights would be most of its time.
        for tensor in source.initializer:
            if np.prod(tensor.dims) <= 64:
                graph.initializer.append(tensor)
            else:
                graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        small = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer]
        inferred = onnx.shape_inference.infer_shapes(light, data_prop=True).graph
        every = (*source.value_info, *small, *inferred.input, *inferred.value_info, *inferred.output)
        return {value.name: value for value in every}

    def element_type(self, name: str) -> int:
        """A `TensorProto` type; `UNDEFINED` where inference cannot tell."""
        value = self.values.get(name)
        return TensorProto.UNDEFINED if value is None else value.type.tensor_type.elem_type

    @cached_property
    def precision(self) -> Precision:
        """The narrowest precision that the graph is written in."""
        return _precision(self.outline.graph)

    def exposing(self, names: Iterable[str]) -> "Graph":
        """With these tensors as further outputs, typed where inference can tell."""
        model = self.draft()
        present = {spec.name for spec in self.outputs}
        for name in dict.fromkeys(names):
            if name not in present:
                output = model.graph.output.add(name=name)
                if element_type := self.element_type(name):
                    output.type.tensor_type.elem_type = element_type
        return Graph(model, self.weights)

    def computing(self, names: Iterable[str]) -> "Graph":
        """With only these tensors as outputs, and only the nodes and inputs that they need."""
        wanted = dict.fromkeys(names)
        model = self.exposing(wanted).outline
        keep_only(model.graph.output, wanted)
        drop_unused(model.graph)
        keep_only(model.graph.input, {*wanted, *(name for node in model.graph.node for name in reads(node))})
        return Graph(model, self.weights)


@contextmanager
def _opened(path: Path, with_weights: bool) -> Iterator[tuple[onnx.ModelProto, Weights]]:
    """The file without its external data."""
    if not path.exists():
        raise InputError(f"{path}: no such file")
    try:
        model, weights = read_model(path, with_weights)
        if not model.graph.node or not model.graph.output:
            raise ValueError("it holds no graph")
        if any(isinstance(node.op_type, bytes) for node in model.graph.node):
            raise ValueError("an operator's name is not text")
        yield model, weights
    except (OSError, DecodeError, ValueError, LookupError, TypeError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path}: not a readable ONNX model ({one_line(error)})") from error


def file_precision(path: Path) -> Precision:
    """`Graph.load(path).precision`, in a fraction of the time."""
    with _opened(path, False) as (model, _):
        return _precision(model.graph)


def _precision(graph: onnx.GraphProto) -> Precision:
    wanted = {("Cast", "to"), ("Constant", "value"), ("QuantizeLinear", "output_dtype")}
    typing = (a for node in graph.node for a in node.attribute if (node.op_type, a.name) in wanted)
    stored = {tensor.data_type for tensor in graph.initializer}
    stored |= {a.t.data_type if a.name == "value" else a.i for a in typing}
    stored |= {value.type.tensor_type.elem_type for value in graph.input}
    if stored & FP8_TYPES:
        return "fp8"
    operators = {node.op_type for node in graph.node}
    if any(op in QUANTISERS or is_quantised_operator(op) for op in operators):
        return "int8"
    return "bf16" if TensorProto.BFLOAT16 in stored else "fp16" if TensorProto.FLOAT16 in stored else "fp32"


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else "float32"
    return TensorSpec(value.name, dtype, tuple(d.dim_value if d.dim_value > 0 else None for d in tensor.shape.dim))
