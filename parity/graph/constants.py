"""A constant as a graph stores it, and whether rounding explains how it differs from another."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx import NodeProto

from parity.compare.kernel import as_float32
from parity.core.tensors import Array
from parity.graph.model import FLOAT_TYPES, QUANTISERS, Graph
from parity.graph.nodes import attributes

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
    if node is None or not changes_only_precision(node):
        return None
    inner = stored(graph, node.input[0])
    if inner is None or node.op_type != "DequantizeLinear" or graph.constant(node.input[0]) is None:
        return inner
    scale, zero = (graph.constant(name) if name else np.zeros(1) for name in (*node.input[1:], "")[:2])
    if scale is None or zero is None or scale.ndim > 1:
        return None
    shape = [1] * inner.array.ndim
    if scale.size > 1:
        shape[attributes(node).get("axis", 1)] = -1
    if scale.size > 1 and scale.size != inner.array.shape[shape.index(-1)]:
        return None
    scale, zero = (part.astype(np.float32).reshape(shape) for part in (scale, zero))
    codes = np.iinfo(inner.array.dtype) if inner.array.dtype.kind in "iu" else None
    low, high = (codes.min + (codes.min < 0), codes.max) if codes else (inner.low, inner.high)
    values = (inner.values.astype(np.float32) - zero) * scale
    # A whole step, since adaptive rounding may go either way.
    step = np.abs(scale) * (1.001 if codes else inner.absolute)
    return Stored(values, inner.relative, step, (low - zero) * scale, (high - zero) * scale)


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
