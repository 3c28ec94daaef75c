"""Operator-form and dynamic INT8, rewritten as float operators between Q/DQ nodes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from parity.core.tensors import Array
from parity.graph.model import Graph
from parity.graph.nodes import attributes, drop_unused

_UNARY = {"QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearAveragePool", "QLinearGlobalAveragePool"}
_BINARY = {"QLinearAdd", "QLinearMul", "QLinearMatMul"}
_INTEGER = {"ConvInteger", "MatMulInteger"}
_FUSED = {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
_LOWERED = (
    _UNARY | _BINARY | _INTEGER | _FUSED | {"QLinearConv", "QLinearConcat", "QLinearWhere", "QGemm", "MatMulNBits"}
)
_MOVERS = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Split", "Slice", "Gather", "MaxPool", "Resize"}
"""Operators that run on codes directly and leave their scale as it is."""


def to_qdq(graph: Graph) -> Graph:
    """The same arithmetic with node names kept; `graph` itself if it has nothing to rewrite."""
    codes = {node.output[0] for node in graph.nodes if node.op_type == "QuantizeLinear"}
    if any(node.op_type in _LOWERED or (_moves(graph, node) and node.input[0] in codes) for node in graph.nodes):
        graph = _Lowering(graph).result()
    return _with_float_tables(graph)


def _with_float_tables(graph: Graph) -> Graph:
    """A quantised embedding looks up codes and then scales them. Scaled first, its table is a weight like any other."""
    outputs, scalers = {spec.name for spec in graph.outputs}, {}
    for node in graph.nodes:
        if node.op_type == "Gather" and node.input[0] in graph.initializers and node.output[0] not in outputs:
            users = graph.consumers.get(node.output[0], [])
            if [(user.op_type, user.input[:1]) for user in users] == [("DequantizeLinear", node.output[:])]:
                scale = graph.constant(users[0].input[1])
                if scale is not None and scale.size == 1:
                    scalers[node.name] = users[0].name
    if not scalers:
        return graph
    model = graph.draft()
    nodes = {node.name: node for node in model.graph.node}
    for lookup, scaler in ((nodes[first], nodes[second]) for first, second in scalers.items()):
        scaler.input[0], lookup.output[0] = lookup.input[0], scaler.output[0]
        scaler.output[0] = lookup.input[0] = f"{lookup.output[0]}/table"
    return Graph(model, graph.weights)


def _moves(graph: Graph, node: NodeProto) -> bool:
    if node.op_type == "Cast":  # PyTorch's exporter casts codes to the type that they have.
        kind = attributes(node)["to"]
        return kind in (TensorProto.INT8, TensorProto.UINT8) and graph.element_type(node.input[0]) == kind
    return node.op_type in _MOVERS and (node.op_type != "MaxPool" or len(node.output) == 1)


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.model = graph.draft()
        self.nodes: list[NodeProto] = []
        self.taken = {*graph.producer, *graph.initializers, *graph.by_name, *(spec.name for spec in graph.inputs)}
        self.scales: dict[str, Sequence[str]] = {}
        self.floats: dict[tuple[str, ...], str] = {}
        self.absorbed: set[str] = set()
        self.sizes: dict[str, int] = {}

    def result(self) -> Graph:
        for node in self.graph.nodes:
            if node.name not in self.absorbed and not self.lower(node):
                self.nodes.append(node)
        del self.model.graph.node[:]
        self.model.graph.node.extend(self.nodes)
        if self.graph.opset < 13:
            self.allow_axes()
        ordered = Graph(self.model, self.graph.weights)
        drop_unused(ordered.outline.graph)
        return Graph(ordered.outline, ordered.weights)

    def allow_axes(self) -> None:
        """Per-channel DequantizeLinear is standard only from opset 13; ONNX Runtime's own has had it all along."""
        for node in self.model.graph.node:
            if node.op_type == "DequantizeLinear" and node.attribute:
                node.domain = "com.microsoft"
                if all(entry.domain != node.domain for entry in self.model.opset_import):
                    self.model.opset_import.append(helper.make_opsetid(node.domain, 1))

    def lower(self, node: NodeProto) -> bool:
        op, options = node.op_type, attributes(node)
        given = [*node.input, *[""] * 9]
        if op == "QuantizeLinear" and self.is_scalar(given[1]):
            self.scales[node.output[0]] = given[1:3]
        if given[0] in self.scales and _moves(self.graph, node):
            scale = self.scales[given[0]]
            op, options = ("Identity", {}) if op == "Cast" else (op, options)
            self.emit(node, op, [self.dequantise(given[0], *scale), *node.input[1:]], options, scale)
            return True
        if op == "Add" and (found := self.added_codes(node)) and found[0] in self.scales:
            scale = self.scales[found[0]]
            self.emit(node, op, [self.dequantise(found[0], *scale), self.dequantise(found[1], scale[0], "")], {}, scale)
            return True
        if op == "MatMulNBits":
            return self.lower_blocks(node, given, options)
        if op in _INTEGER:
            return self.lower_integer(node, given)
        if op not in _LOWERED or options.pop("channels_last", 0):
            return False
        plain = op.removeprefix("QLinear")
        if op in _UNARY:
            if options.pop("opset", 13) < 13 <= self.graph.opset:
                return False
            inputs, scale = [self.dequantise(*given[:3])], given[3:5]
        elif op in _BINARY:
            inputs, scale = [self.dequantise(*given[:3]), self.dequantise(*given[3:6], axis=-1)], given[6:8]
        elif op == "QLinearConcat":
            inputs, scale = [self.dequantise(*given[i : i + 3]) for i in range(2, len(node.input), 3)], given[:2]
        elif op == "QLinearWhere":
            inputs, scale = [given[0], self.dequantise(*given[1:4]), self.dequantise(*given[4:7])], given[7:9]
        elif op in _FUSED:
            self.lower_fused(node, given)
            return True
        else:
            conv = op == "QLinearConv"
            plain, bias, scale = ("Conv", given[8], given[6:8]) if conv else ("Gemm", given[6], given[7:9])
            axis = 0 if conv or options.get("transB") else 1
            inputs = [self.dequantise(*given[:3]), self.dequantise(*given[3:6], axis=axis)]
            if bias:
                left, right = self.graph.constant(given[1]), self.graph.constant(given[4])
                if left is None or right is None:
                    return False
                product = np.squeeze(left * right * np.float32(options.get("alpha", 1)))
                inputs.append(self.dequantise(bias, self.store(f"{bias}_scale", product), "", axis=-1))
            elif conv and (add := self.only_reader(node, "Add")) and (found := self.added_codes(add)):
                # Some converters add the bias to the output's codes. That is the same sum, short of saturation.
                codes, weights = self.graph.constant(found[1]), self.graph.constant(given[3])
                if codes is not None and weights is not None and _is_per_channel(codes.shape, weights.shape):
                    inputs.append(self.dequantise(self.store(found[1], codes.ravel()), scale[0], ""))
                    self.absorbed.add(add.name)
                    node = helper.make_node(op, node.input, add.output, node.name)
        self.emit(node, plain, inputs, options, scale)
        return True

    def added_codes(self, add: NodeProto) -> tuple[str, str] | None:
        """The activation and the constant of an Add that has one of each."""
        codes, constant = sorted(add.input, key=lambda name: name not in self.graph.activations)
        return None if self.graph.constant(constant) is None else (codes, constant)

    def lower_blocks(self, node: NodeProto, given: list[str], options: dict[str, Any]) -> bool:
        """MatMulNBits. Each block of weights becomes a row with a scale of its own, which any opset can dequantise."""
        packed, scales, zeros = (self.graph.constant(name) for name in given[1:4])
        depth, width, block, bits = options["K"], options["N"], options["block_size"], options.get("bits", 4)
        if packed is None or scales is None or given[4] or 8 % bits or (zeros is not None and zeros.dtype != np.uint8):
            return False
        count, size = -(-depth // block), math.gcd(depth, block)
        zeros = np.full((width, count), 1 << bits - 1, np.uint8) if zeros is None else _unpacked(zeros, width, bits)
        owner = np.arange(0, depth, size) // block  # The last block may be short, and is then cut into equal ones.
        parts = (
            _unpacked(packed, width, bits)[:, :depth].reshape(-1, size),
            scales.reshape(width, count)[:, owner].ravel().astype(np.float32),
            zeros[:, owner].ravel(),
        )
        weights = self.dequantise(*(self.store(given[1], part) for part in parts), axis=0)
        weights = self.apply("Reshape", weights, self.store(f"{given[1]}_shape", np.array([width, depth], np.int64)))
        weights = self.apply("Transpose", weights)
        if scales.dtype != np.float32:
            weights = self.apply("Cast", weights, to=helper.np_dtype_to_tensor_dtype(scales.dtype))
        self.multiply(node, [given[0], weights], given[5])
        return True

    def apply(self, op: str, *inputs: str, **options: Any) -> str:
        output = self.fresh(f"{inputs[0]}/{op}")
        self.nodes.append(helper.make_node(op, inputs, [output], self.fresh(f"{output}_node"), **options))
        return output

    def lower_integer(self, node: NodeProto, given: list[str]) -> bool:
        """ConvInteger or MatMulInteger, then Cast, then Mul by the product of the two scales, then perhaps a bias."""
        cast = self.only_reader(node, "Cast")
        last = self.only_reader(cast, "Mul")
        if cast is None or last is None:
            return False
        product = self.graph.producer.get(_other(last, cast.output[0]))
        if product is None or product.op_type != "Mul":
            return False
        scales = sorted(product.input, key=lambda name: name not in self.graph.activations)
        if all(name in self.graph.activations for name in scales):
            scales.sort(key=lambda name: self.graph.producer.get(name) is not self.graph.producer.get(given[0]))
        conv = node.op_type == "ConvInteger"
        weight_scale = self.graph.constant(scales[1])
        if weight_scale is not None and weight_scale.ndim > 1:
            scales[1] = self.store(scales[1], weight_scale.ravel())
        inputs = [self.dequantise(given[0], scales[0], given[2])]
        inputs.append(self.dequantise(given[1], scales[1], given[3], axis=0 if conv else -1))
        self.absorbed |= {cast.name, last.name}
        if conv and (add := self.only_reader(last, "Add")) is not None:
            reshape = self.graph.producer.get(_other(add, last.output[0]))
            if reshape is not None and reshape.op_type == "Reshape":
                bias, shape = (self.graph.constant(name) for name in reshape.input)
                if bias is not None and shape is not None and bias.ndim == 1 and list(shape[:2]) == [1, -1]:
                    inputs.append(reshape.input[0])
                    self.absorbed.add(add.name)
                    last = add
        plain = node.op_type.removesuffix("Integer")
        self.nodes.append(helper.make_node(plain, inputs, last.output, node.name, **attributes(node)))
        return True

    def lower_fused(self, node: NodeProto, given: list[str]) -> None:
        if node.op_type == "DynamicQuantizeMatMul":
            left = [self.fresh(f"{given[0]}_{part}") for part in ("quantized", "scale", "zero_point")]
            self.nodes.append(helper.make_node("DynamicQuantizeLinear", given[:1], left, self.fresh(f"{node.name}_Q")))
            right, bias = given[1:4], given[4]
        else:
            left, right, bias = given[0:6:2], given[1:6:2], given[6]
        self.multiply(node, [self.dequantise(*left), self.dequantise(*right, axis=-1)], bias)

    def multiply(self, node: NodeProto, inputs: list[str], bias: str) -> None:
        output = self.fresh(f"{node.output[0]}_unbiased") if bias else node.output[0]
        self.nodes.append(helper.make_node("MatMul", inputs, [output], node.name))
        if bias:
            self.nodes.append(helper.make_node("Add", [output, bias], node.output, self.fresh(f"{node.name}_bias")))

    def emit(self, node: NodeProto, op: str, inputs: list[str], options: dict[str, Any], scale: Sequence[str]) -> None:
        """The float operator, and a quantiser for each output unless `scale` is empty."""
        # ONNX Runtime calls the codes of `x` `x_quantized`, so this gives the float graph's name back.
        outputs = [self.fresh(name.removesuffix("_quantized")) if scale[0] else name for name in node.output]
        self.nodes.append(helper.make_node(op, inputs, outputs, node.name, **options))
        for value, codes in zip(outputs, node.output, strict=True):
            if scale[0]:
                name = self.fresh(f"{value}_QuantizeLinear")
                self.nodes.append(helper.make_node("QuantizeLinear", [value, *filter(None, scale)], [codes], name))
                self.scales[codes] = scale

    def dequantise(self, *inputs: str, axis: int = 1) -> str:
        if inputs not in self.floats:
            output = self.floats[inputs] = self.fresh(f"{inputs[0]}_dequantized")
            options: dict[str, Any] = {} if self.is_scalar(inputs[1]) else {"axis": axis}
            name = self.fresh(f"{inputs[0]}_DequantizeLinear")
            self.nodes.append(
                helper.make_node("DequantizeLinear", list(filter(None, inputs)), [output], name, **options)
            )
        return self.floats[inputs]

    def is_scalar(self, name: str) -> bool:
        value = self.graph.constant(name)
        return self.sizes.get(name, 1 if value is None else value.size) == 1

    def only_reader(self, node: NodeProto | None, op: str) -> NodeProto | None:
        if node is None or any(spec.name == node.output[0] for spec in self.graph.outputs):
            return None
        readers = self.graph.consumers.get(node.output[0], [])
        return readers[0] if len(readers) == 1 and readers[0].op_type == op else None

    def store(self, name: str, value: Any) -> str:
        name = self.fresh(name)
        self.sizes[name] = np.size(value)
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def fresh(self, name: str) -> str:
        while name in self.taken:
            name += "_float"
        self.taken.add(name)
        return name


def _is_per_channel(shape: tuple[int, ...], weights: tuple[int, ...]) -> bool:
    """Whether a constant of this shape adds one value to each output channel of a convolution."""
    wanted = (weights[0], *[1] * (len(weights) - 2))
    return shape in (wanted, (1, *wanted))


def _unpacked(packed: Array, rows: int, bits: int) -> Array:
    """Codes that share bytes, the first in the lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (packed.reshape(rows, -1, 1) >> shifts & np.uint8((1 << bits) - 1)).reshape(rows, -1)


def _other(node: NodeProto, name: str) -> str:
    return node.input[1] if node.input[0] == name else node.input[0]
