"""The quantisers of a Q/DQ graph, and the graph without them."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from parity.core.tensors import Array
from parity.graph.lower import to_qdq
from parity.graph.model import FP8_TYPES, QUANTISERS, Graph
from parity.graph.nodes import attributes, drop_unused

LIMITS: dict[int, tuple[float, float]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT16: (0, 65535),
    TensorProto.INT32: (-(2**31), 2**31 - 1),
    TensorProto.FLOAT8E4M3FN: (-448, 448),
    TensorProto.FLOAT8E5M2: (-57344, 57344),
}
"""The lowest and highest code of each type."""

_NEVER_NEGATIVE = frozenset({"Abs", "Clip", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softmax", "Sqrt"})


@dataclass(frozen=True, eq=False)
class Quantiser:
    """One tensor of codes: the node that makes it, unless it is stored, and the nodes that turn it back into floats."""

    codes: str
    quantise: NodeProto | None
    dequantise: tuple[NodeProto, ...]
    element_type: int
    scale: Array | None
    """`None` where it is computed at run time."""
    zero_point: Array | None
    axis: int | None
    """`None` for one scale over the whole tensor."""
    activation: bool
    """False for weights, biases and other constants."""

    @property
    def source(self) -> str | None:
        """The float tensor that is quantised."""
        return None if self.quantise is None else self.quantise.input[0]

    @property
    def outputs(self) -> list[str]:
        return [node.output[0] for node in self.dequantise]

    @property
    def is_float(self) -> bool:
        return self.element_type in FP8_TYPES

    @property
    def range(self) -> tuple[Array, Array] | None:
        """The lowest and highest value that it can hold, for each scale."""
        if self.scale is None or self.zero_point is None or self.element_type not in LIMITS:
            return None
        low, high = LIMITS[self.element_type]
        return (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale


def quantisers(graph: Graph) -> list[Quantiser]:
    """Every quantiser, in running order. Pass operator-form graphs through `to_qdq` first."""
    found = (quantiser_of(graph, codes) for codes in dict.fromkeys(filter(None, map(_codes, graph.nodes))))
    return [quantiser for quantiser in found if quantiser is not None]


def quantiser_behind(graph: Graph, tensor: str) -> Quantiser | None:
    """The quantiser that `tensor` comes out of."""
    node = graph.producer.get(tensor)
    return quantiser_of(graph, node.input[0]) if node is not None and node.op_type == "DequantizeLinear" else None


def quantiser_of(graph: Graph, codes: str) -> Quantiser | None:
    maker = graph.producer.get(codes)
    quantise = maker if maker is not None and _codes(maker) == codes else None
    readers = tuple(
        n for n in graph.consumers.get(codes, ()) if n.op_type == "DequantizeLinear" and n.input[0] == codes
    )
    node = quantise if quantise is not None else next(iter(readers), None)
    if node is None:
        return None
    activation = codes in graph.activations
    if node.op_type == "DynamicQuantizeLinear":
        return Quantiser(codes, quantise, readers, TensorProto.UINT8, None, None, None, activation)
    options = attributes(node)
    scale = _fixed(graph, node.input[1])
    zero = _fixed(graph, node.input[2]) if len(node.input) > 2 and node.input[2] else np.zeros(())
    element_type: int
    if zero is not None and zero.dtype != np.float64:  # float64 is the stand-in above, since no zero point has it.
        element_type = helper.np_dtype_to_tensor_dtype(zero.dtype)
    elif zero is not None and quantise is not None:
        element_type = options.get("output_dtype") or TensorProto.UINT8
    else:
        element_type = graph.element_type(codes)
    axis = options.get("axis", 1) if scale is not None and scale.size > 1 else None
    scale, zero = (None if array is None else array.astype(np.float32) for array in (scale, zero))
    return Quantiser(codes, quantise, readers, element_type, scale, zero, axis, activation)


def _codes(node: NodeProto) -> str | None:
    if node.op_type not in QUANTISERS:
        return None
    return node.input[0] if node.op_type == "DequantizeLinear" else node.output[0]


def _fixed(graph: Graph, name: str) -> Array | None:
    """A constant, also through the Cast or ConstantOfShape that PyTorch's exporter writes for zero points."""
    node = graph.producer.get(name)
    if node is None or node.op_type not in ("Cast", "ConstantOfShape"):
        return graph.constant(name)
    value, options = _fixed(graph, node.input[0]), attributes(node)
    if value is None:
        return None
    if node.op_type == "Cast":
        return value.astype(helper.tensor_dtype_to_np_dtype(options["to"]))
    return np.full(value, options.get("value", np.zeros(1, np.float32)).flat[0])


def folded_activation(graph: Graph, quantiser: Quantiser, reference: Graph | None = None) -> tuple[float, float] | None:
    """The bounds of the ReLU or ReLU6 that this quantiser stands in for.

    ONNX Runtime deletes such an activation when the range does its work, so undoing the quantiser must put it back.
    A range may also start at 0 because calibration saw nothing lower; the float `reference` tells the two apart.
    """
    maker = graph.producer.get(quantiser.source or "")
    if maker is None or maker.op_type in _NEVER_NEGATIVE or quantiser.axis is not None or quantiser.range is None:
        return None
    low, high = (bound.item() for bound in quantiser.range)
    if low != 0:
        return None
    if reference is not None:
        twin = reference.producer.get(maker.output[0])
        near = reference.nodes if twin is None else [twin, *reference.consumers.get(maker.output[0], ())]
        if not any(node.op_type in ("Relu", "Clip") for node in near):
            return None
        if twin is not None and twin.op_type == "Clip" and len(twin.input) == 3:
            top = reference.constant(twin.input[2])
            return 0.0, np.inf if top is None else top.item()
    return 0.0, 6.0 if abs(high - 6) < 1e-3 else np.inf


def without_activation_quantisers(graph: Graph, reference: Graph | None = None) -> Graph:
    """The graph with quantised weights and float activations. Each tensor not made by Q/DQ keeps its name."""
    graph = to_qdq(graph)
    pairs = [q for q in quantisers(graph) if q.activation and q.source is not None and q.dequantise]
    if not pairs:
        return graph
    model = graph.draft()
    undone = {node.name: quantiser for quantiser in pairs for node in quantiser.dequantise}
    for node in model.graph.node:
        if (quantiser := undone.get(node.name)) is None:
            continue
        op, inputs = "Identity", [quantiser.source or ""]
        if bounds := folded_activation(graph, quantiser, reference):
            op = "Relu" if np.isinf(bounds[1]) else "Clip"
            if op == "Clip":
                dtype = helper.tensor_dtype_to_np_dtype(graph.element_type(inputs[0]) or TensorProto.FLOAT)
                for side, bound in zip(("low", "high"), bounds, strict=True):
                    inputs.append(f"{node.name}/{side}")
                    model.graph.initializer.append(numpy_helper.from_array(np.array(bound, dtype), inputs[-1]))
        node.CopyFrom(helper.make_node(op, inputs, list(node.output), node.name))
    drop_unused(model.graph)
    return Graph(model, graph.weights)
