"""Writing an ONNX graph node by node, and keeping where the runtime shows each tensor."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import NodeProto, TensorProto, helper

from parity.core.errors import UnsupportedError
from parity.core.tensors import Array, TensorSpec
from parity.graph.model import Graph
from parity.graph.nodes import drop_unused
from parity.graph.weights import stored_as

_OPSET, _IR_VERSION = 21, 10
"""The first that quantises to 16 bits."""

Shape: TypeAlias = Sequence[int]


class Shown(NamedTuple):
    """Where the runtime shows a tensor of the graph."""

    key: Hashable
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None
    """The transposition that takes the runtime's tensor to the graph's."""


@dataclass(frozen=True)
class Translation:
    graph: Graph
    shown: dict[str, Shown]
    integer: frozenset[str]
    """The nodes that the file gives integer kernels."""


class Constant(NamedTuple):
    """Values as a file stores them. Integer codes have a `scale` and a `zero` that broadcast to them."""

    values: Array
    scale: Array | None = None
    zero: Array | float = 0.0

    @property
    def real(self) -> Array:
        if self.scale is not None:
            return np.asarray((self.values.astype(np.float32) - self.zero) * self.scale, np.float32)
        return self.values.astype(np.float32) if self.values.dtype == np.float16 else self.values

    def moved(self, move: Callable[[Array], Array]) -> "Constant":
        """Reshaped or transposed, each code with its scale."""
        if self.scale is None:
            return Constant(move(self.values))
        scale, zero = (move(np.broadcast_to(part, self.values.shape)) for part in (self.scale, self.zero))
        return Constant(move(self.values), scale, zero)

    def reshape(self, *shape: int) -> "Constant":
        return self.moved(lambda array: array.reshape(shape))

    def transpose(self, *order: int) -> "Constant":
        return self.moved(lambda array: array.transpose(order))


Operand: TypeAlias = str | Constant | Array | None


def integers(values: Any) -> Array:
    return np.asarray(values, np.int64)


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"Parity cannot describe {what}")


class Builder:
    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> None:
        self._inputs = inputs
        self._taken = {*(spec.name for spec in inputs), *outputs}
        self._names: set[str] = set()
        self._nodes: list[NodeProto] = []
        self._initializers: list[TensorProto] = []
        self._weights: dict[str, Array] = {}
        self._inside: dict[tuple[str, float | None], str] = {}
        self._integer: set[str] = set()
        self.shown: dict[str, Shown] = {}
        self.in_integers = False
        """The nodes that are added now have integer kernels."""

    def add(self, op: str, inputs: Sequence[Operand], name: str, **attributes: Any) -> str:
        return self.add_many(op, inputs, name, 1, **attributes)[0]

    def add_many(self, op: str, inputs: Sequence[Operand], name: str, count: int, **attributes: Any) -> list[str]:
        name = _fresh(name, self._names)
        read = [self.operand(value, f"{name}/input_{place}") for place, value in enumerate(inputs)]
        while read and not read[-1]:
            read.pop()
        outputs = [_fresh(f"{name}_output_{place}", self._taken) for place in range(count)]
        self._nodes.append(helper.make_node(op, read, outputs, name, **attributes))
        if self.in_integers:
            self._integer.add(name)
        return outputs

    def operand(self, value: Operand, name: str) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if not isinstance(value, Constant):
            name = _fresh(name, self._taken)
            self._initializers.append(stored_as(name, np.asarray(value), self._weights))
            return name
        if value.scale is not None:
            scale, zero, axis = _along_one_axis(value.values.ndim, value.scale, value.zero)
            stored = [value.values, scale, zero.astype(value.values.dtype)]
            return self.add("DequantizeLinear", stored, f"{name}/DequantizeLinear", **axis)
        if value.values.dtype == np.float16:
            return self.add("Cast", [value.values], f"{name}/Cast", to=TensorProto.FLOAT)
        return self.operand(value.values, name)

    def quantised(self, x: str, name: str, codes: Constant, rank: int = 0, back: Constant | None = None) -> str:
        """`x` rounded to the type, scale and zero point of `codes`, and dequantised with those of `back`."""
        for op, grid in (("QuantizeLinear", codes), ("DequantizeLinear", back or codes)):
            assert grid.scale is not None
            scale, zero, axis = _along_one_axis(rank, grid.scale, grid.zero)
            x = self.add(op, [x, scale, zero.astype(codes.values.dtype)], f"{name}/{op}", **axis)
        return x

    def quantised_inside(self, x: str, name: str, scale: float | None) -> str:
        """For a layer that takes floats, and rounds them to INT8 itself: on `scale`, or on one that it measures."""
        if (x, scale) not in self._inside:
            # The Identity keeps `x` the tensor that later layers get. The runtime never shows the rounded one.
            kept = self.add("Identity", [x], f"{name}/Identity")
            if scale is None:
                parts = self.add_many("DynamicQuantizeLinear", [kept], f"{name}/DynamicQuantizeLinear", 3)
                self._inside[x, scale] = self.add("DequantizeLinear", parts, f"{name}/DequantizeLinear")
            else:
                self._inside[x, scale] = self.quantised(kept, name, Constant(np.zeros((), np.int8), np.array(scale)))
        return self._inside[x, scale]

    def clip(self, x: Operand, name: str, low: float, high: float) -> str:
        limits = np.finfo(np.float32)
        return self.add("Clip", [x, *np.clip([low, high], limits.min, limits.max).astype(np.float32)], name)

    def silu(self, x: Operand, name: str) -> str:
        return self.add("Mul", [x, self.add("Sigmoid", [x], f"{name}/Sigmoid")], name)

    def reshape(self, x: Operand, name: str, shape: Shape) -> str:
        return self.add("Reshape", [x, integers(shape)], name)

    def slice(self, x: Operand, name: str, before: Shape, slices: Sequence[slice]) -> str:
        ranges = [range(*one.indices(size)) for one, size in zip(slices, before, strict=True)]
        axes = [axis for axis, size in enumerate(before) if ranges[axis] != range(size)] or [0]
        # A range that runs back to the start stops at -1, which ONNX would read as the last index.
        bounds = [(r.start, r.stop if r.stop >= 0 else -before[a] - 1, a, r.step) for a in axes for r in [ranges[a]]]
        return self.add("Slice", [x, *integers(bounds).T.copy()], name)

    def resize(self, x: Operand, name: str, before: Shape, after: Shape, **attributes: Any) -> str:
        if all(new % old == 0 for old, new in zip(before, after, strict=True)):
            return self.add("Resize", [x, None, np.divide(after, before).astype(np.float32)], name, **attributes)
        return self.add("Resize", [x, None, None, integers(after)], name, **attributes)

    def dense(self, x: Operand, name: str, rank: int, weights: Constant, bias: Constant | None) -> str:
        """`weights` has a row for each output."""
        if rank == 2:
            return self.add("Gemm", [x, weights, bias], name, transB=1)
        y = self.add("MatMul", [x, weights.transpose(1, 0)], name)
        return y if bias is None else self.add("Add", [y, bias], f"{name}/Add")

    def finish(self, outputs: Mapping[str, tuple[str, Shape]]) -> Translation:
        """`outputs` gives each output's tensor and shape."""
        ends = [helper.make_node("Identity", [x], [name], f"{name}/Identity") for name, (x, _) in outputs.items()]
        inputs = [
            helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape)
            for x in self._inputs
        ]
        untyped = [helper.make_empty_tensor_value_info(name) for name in outputs]
        body = helper.make_graph([*self._nodes, *ends], "translated", inputs, untyped, self._initializers)
        drop_unused(body)
        model = helper.make_model(body, ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", _OPSET)])
        untyped_graph = Graph(model, self._weights)
        model = untyped_graph.draft()
        for value, (x, shape) in zip(model.graph.output, outputs.values(), strict=True):
            value.CopyFrom(helper.make_tensor_value_info(value.name, untyped_graph.element_type(x), list(shape)))
        shown = {name: one for name, one in self.shown.items() if name in untyped_graph.producer}
        # A setting that was misread mostly shows in a shape, and a wrong graph would give wrong blame.
        for x, shape in (*((name, one.shape) for name, one in shown.items()), *outputs.values()):
            known = untyped_graph.values.get(x)
            inferred = known and [dim.dim_value for dim in known.type.tensor_type.shape.dim]
            require(inferred == list(shape), f"how {x} gets the shape {list(shape)}")
        return Translation(Graph(model, self._weights), shown, frozenset(self._integer))


def same_padding(before: Shape, kernel: Shape, strides: Shape, dilations: Shape, upper: bool = True) -> list[int]:
    """The `pads` that keep one output for each stride. An odd one goes at the end if `upper`."""
    axes = zip(before, kernel, strides, dilations, strict=True)
    totals = [max((-(-size // step) - 1) * step + (width - 1) * gap + 1 - size, 0) for size, width, step, gap in axes]
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return small + large if upper else large + small


def _along_one_axis(rank: int, scale: Array, zero: Array | float) -> tuple[Array, Array, dict[str, int]]:
    """A scale and zero point that broadcast to a tensor of this rank, as Q/DQ takes them."""
    both = np.stack(np.broadcast_arrays(scale, zero)).astype(np.float32)
    both = both.reshape(2, *[1] * (rank + 1 - both.ndim), *both.shape[1:])
    axes = [axis for axis in range(1, both.ndim) if (both != both.take([0], axis)).any()]
    require(len(axes) <= 1, "scales that are set by block")
    line = both[tuple(slice(None) if axis in (0, *axes) else 0 for axis in range(both.ndim))]
    return np.asarray(line[0]), np.asarray(line[1]), {"axis": axes[0] - 1} if axes else {}


def _fresh(name: str, taken: set[str]) -> str:
    found, count = name, 0
    while found in taken:
        count += 1
        found = f"{name}#{count}"
    taken.add(found)
    return found
