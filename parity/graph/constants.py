"""A constant as a graph stores it, and whether rounding explains how it differs from another."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import NodeProto

from parity.compare.kernel import as_float32
from parity.core.tensors import Array
from parity.graph.model import FLOAT_TYPES, QUANTISERS, Graph
from parity.graph.nodes import attributes

_FITTING_ROUNDS = 8
_FOLDING = 1e-5
"""Exporters fold BatchNorm in different orders, which moves the last few bits."""


class Stored(NamedTuple):
    """A constant, how far storing it may have moved each value, and the range that it was clipped to.

    A model's worth of these is held at once, so the wide arrays are made only when they are asked for.
    """

    array: Array
    relative: float = 0.0
    absolute: Array | float = 0.0
    low: Array | float = -np.inf
    high: Array | float = np.inf

    @property
    def is_float(self) -> bool:
        return self.array.dtype.kind not in "iubOSU"

    @property
    def values(self) -> Array:
        return as_float32(self.array) if self.is_float else self.array

    @property
    def slack(self) -> Array:
        return self._slack(self.values)

    def _slack(self, values: Array) -> Array:
        size = np.abs(values)
        return size * self.relative + (self.absolute + _FOLDING * size.max(initial=0))

    def holds(self, exact: "Stored") -> bool:
        if self.array.squeeze().shape != exact.array.squeeze().shape:
            return False
        values, wanted = self.values, exact.values.reshape(self.array.shape)
        if (same := np.array_equal(values, wanted)) or not self.is_float:
            return same
        values, wanted = (np.clip(side, self.low, self.high) for side in (values, wanted))  # Or it overflowed.
        return bool((np.abs(values - wanted) <= self._slack(values)).all())

    def distance(self, exact: "Stored") -> float:
        """Relative to `exact`."""
        a, b = self.values.ravel(), exact.values.ravel()
        return float(np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-30))

    def is_near(self, exact: "Stored") -> bool:
        """Whether it is off by less than a step on average, as after rounding that makes up for its own errors."""
        steps = (self.values - exact.values.reshape(self.array.shape)) / np.maximum(self.slack, 1e-30)
        return bool(np.square(steps).mean() < 1)

    def rescales(self, exact: "Stored", groups: int = 1) -> bool:
        """Whether it is `exact` times a positive factor for each index of its first two axes, within its rounding."""
        shape = self.array.squeeze().shape if self.array.squeeze().ndim < 2 else self.array.shape
        blocks = (groups, shape[0] // groups, shape[1], -1) if len(shape) > 1 else (1, -1, 1, 1)
        ours, wanted = self.values.reshape(blocks), exact.values.reshape(blocks)
        along, size = (ours * wanted).sum(-1, dtype=np.float64), (wanted * wanted).sum(-1, dtype=np.float64)
        rows, columns = np.ones_like(along[:, :, :1]), np.ones_like(along[:, :1])
        with np.errstate(all="ignore"):
            for _ in range(_FITTING_ROUNDS):
                rows = ((along * columns).sum(2) / ((size * columns**2).sum(2) + 1e-300))[:, :, None].clip(0)
                columns = ((along * rows).sum(1) / ((size * rows**2).sum(1) + 1e-300))[:, None].clip(0)
            left = np.linalg.norm(ours - wanted * (rows * columns)[..., None].astype(np.float32))
        # Rounding to the nearest step leaves 0.29 of a step. A dead channel's step may be far larger than its values.
        steps = np.minimum(self.slack.reshape(blocks), np.abs(ours).max((2, 3), keepdims=True))
        return bool(left <= 0.4 * np.linalg.norm(steps) + 1e-3 * np.linalg.norm(ours))


def changes_only_precision(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return attributes(node)["to"] in FLOAT_TYPES
    return node.op_type in QUANTISERS or node.op_type == "Identity"


def stored(graph: Graph, name: str) -> Stored | None:
    """A constant's value behind any casts and Q/DQ; `None` if it is computed in another way."""
    if (values := graph.constant(name)) is not None:
        if not Stored(values).is_float:
            return Stored(values)
        limits = ml_dtypes.finfo(values.dtype)
        relative = max(float(limits.eps), _FOLDING)
        return Stored(values, relative, float(limits.smallest_subnormal), float(limits.min), float(limits.max))
    node = graph.producer.get(name)
    if node is not None and node.op_type in ("Reshape", "Transpose"):
        return _rearranged(graph, node)
    if node is None or not changes_only_precision(node):
        return None
    inner = stored(graph, node.input[0])
    if inner is None or node.op_type != "DequantizeLinear" or graph.constant(node.input[0]) is None:
        return inner
    scale, zero = (graph.constant(name) if name else np.zeros(1) for name in (*node.input[1:], "")[:2])
    if scale is None or zero is None:
        return None
    scale, zero = (_spread(part.astype(np.float32), attributes(node), inner.array.shape) for part in (scale, zero))
    if scale is None or zero is None:
        return None
    codes = ml_dtypes.iinfo(inner.array.dtype) if "int" in inner.array.dtype.name else None
    low, high = (codes.min + (codes.min < 0), codes.max) if codes else (inner.low, inner.high)
    values = (inner.values.astype(np.float32) - zero) * scale
    # A whole step, since adaptive rounding may go either way.
    step = np.abs(scale) * (1.001 if codes else inner.absolute)
    return Stored(values, inner.relative, step, (low - zero) * scale, (high - zero) * scale)


def _spread(values: Array, options: dict[str, Any], shape: tuple[int, ...]) -> Array | None:
    """Scales or zero points, made to broadcast against codes of this shape."""
    if values.size == 1:
        return values.reshape([1] * len(shape))
    axis = options.get("axis", 1) % max(len(shape), 1)
    if block := options.get("block_size"):
        return values.take(np.arange(shape[axis]) // block, axis)
    fits = values.shape == shape[axis : axis + 1]
    return values.reshape(-1, *[1] * (len(shape) - 1 - axis)) if fits else None


def _rearranged(graph: Graph, node: NodeProto) -> Stored | None:
    inner, shape = stored(graph, node.input[0]), graph.constant(node.input[-1])
    if inner is None or (node.op_type == "Reshape" and (shape is None or 0 in shape)):
        return None

    def move(part: Any) -> Any:
        if np.size(part) == 1 and part is not inner.array:
            return np.ravel(part)[0]
        whole = np.broadcast_to(part, inner.array.shape)
        return whole.transpose(attributes(node).get("perm")) if node.op_type == "Transpose" else whole.reshape(shape)

    # Bounds for each block would cost two more copies of the weights, and a block's own range clips nothing.
    low, high = (move(inner.low), move(inner.high)) if np.size(inner.low) == 1 else (-np.inf, np.inf)
    return Stored(move(inner.array), inner.relative, move(inner.absolute), low, high)


def folded(graph: Graph, constants: list[Stored | str], norm: NodeProto) -> list[Stored | str]:
    """A convolution's constants with the BatchNormalization after it taken into them."""
    parts = [*constants, *(stored(graph, name) or name for name in norm.input[1:])]
    known = [part for part in parts if isinstance(part, Stored)]
    if len(known) != len(parts) or not constants:
        return parts
    weight, *bias, gain, shift, mean, variance = known
    factor = gain.values / np.sqrt(variance.values + attributes(norm).get("epsilon", 1e-5))
    offset = shift.values + ((bias[0].values if bias else 0) - mean.values) * factor
    factor = factor.reshape(-1, *[1] * (weight.array.ndim - 1))
    return [
        Stored(weight.values * factor, weight.relative + 2e-3, weight.absolute * np.abs(factor)),
        Stored(offset, 0.0, 2e-3 * float(np.abs(offset).max())),
    ]
