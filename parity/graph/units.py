"""A graph's operators with their precision taken away, so that two graphs' operators can be compared."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import NodeProto, defs, helper

from parity.core.tensors import Array
from parity.graph.model import FLOAT_TYPES, QUANTISERS, STANDARD_DOMAINS, WEIGHTED, Graph, attributes, reads

_RESIZE_MODES = ("mode", "coordinate_transformation_mode", "nearest_mode")
_COMMUTATIVE = ("Add", "Mul")
_NEUTRAL = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}


class Stored(NamedTuple):
    """A constant, how far storing it may have moved each value, and the range that it was clipped to."""

    values: Array
    slack: Array | float
    low: Array | float = -np.inf
    high: Array | float = np.inf

    def holds(self, exact: "Stored") -> bool:
        if self.values.size != exact.values.size or self.values.squeeze().shape != exact.values.squeeze().shape:
            return False
        wanted = np.clip(exact.values.reshape(self.values.shape), self.low, self.high)
        return np.array_equal(self.values, wanted) or bool((np.abs(self.values - wanted) <= self.slack).all())


class Difference(NamedTuple):
    cause: str
    text: str
    shift: tuple[float, ...] = ()
    """What it adds to each output channel, where a layer differs in its bias alone."""


def changes_only_precision(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return attributes(node)["to"] in FLOAT_TYPES
    return node.op_type in QUANTISERS or node.op_type == "Identity"


@dataclass(eq=False)
class Unit:
    """One operator. A convolution and the BatchNormalization after it count as one."""

    graph: Graph
    node: NodeProto
    norm: NodeProto | None
    sources: tuple[str, ...]
    """Its activations, each traced back through changes of precision."""

    @property
    def op(self) -> str:
        """With its domain: ONNX Runtime's own `Conv` takes and gives another layout."""
        domain = self.node.domain
        return self.node.op_type if domain in STANDARD_DOMAINS else f"{domain}.{self.node.op_type}"

    @property
    def outputs(self) -> list[str]:
        return self.norm.output[:1] if self.norm else list(self.node.output)

    @cached_property
    def constants(self) -> list[Stored | str]:
        """A constant that is computed, not stored, stands as its name."""
        names = [name for name in self.node.input if name and name not in self.graph.activations]
        found = [stored(self.graph, name) or name for name in names]
        found = [entry for entry in found if isinstance(entry, str) or entry.values.size]
        return _folded(self.graph, found, self.norm) if self.norm else found

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its attributes, less those that only repeat a default."""
        given = attributes(self.node)
        if self.node.op_type in WEIGHTED:
            given.pop("kernel_shape", None)
        if defs.has(self.node.op_type, self.node.domain):
            for name, schema in defs.get_schema(
                self.node.op_type, self.graph.opset, self.node.domain
            ).attributes.items():
                default = helper.get_attribute_value(schema.default_value) if schema.default_value.type else None
                if str(given.get(name)) == str(default.decode() if isinstance(default, bytes) else default):
                    given.pop(name, None)
        return {
            name: str(value) for name, value in given.items() if name not in _NEUTRAL or set(value) != {_NEUTRAL[name]}
        }

    def difference(self, reference: "Unit") -> Difference | None:
        """How this operator is written differently from `reference`, which is of the same type."""
        if any(attributes(node).get("training_mode") for node in (self.norm, self.node) if node):
            return Difference("train-mode", "it normalises with the batch's statistics, as in training")
        if self.settings != reference.settings:
            names = sorted({name for name, _ in self.settings.items() ^ reference.settings.items()})
            ours, theirs = (
                ", ".join(f"{name} {unit.settings.get(name, 'at its default')}" for name in names)
                for unit in (self, reference)
            )
            cause = "resize-mode" if self.node.op_type == "Resize" and set(names) & set(_RESIZE_MODES) else "unknown"
            return Difference(cause, f"it has {ours}, where the reference has {theirs}")
        if len(self.constants) != len(reference.constants):
            return Difference("unknown", "it takes other constant inputs than the reference")
        for mine, exact in zip(self.constants, reference.constants, strict=True):
            if isinstance(mine, str) or isinstance(exact, str):
                if not (isinstance(mine, str) and isinstance(exact, str) and mine == exact):
                    return Difference("unknown", "")
            elif not mine.holds(exact):
                if mine.values.dtype.kind != "f" or mine.values.size != exact.values.size:
                    return Difference("unknown", "its shape or index constants differ from the reference's")
                if self.op in WEIGHTED and mine is not self.constants[0] and mine.values.squeeze().ndim <= 1:
                    shift = tuple((mine.values.ravel() - exact.values.ravel()).tolist())
                    text = f"its bias differs from the reference's by up to {np.abs(shift).max():.3g}"
                    return Difference("weights", text, shift)
                return Difference(
                    "weights", f"its constants differ from the reference's by {_distance(mine, exact):.2%}"
                )
        return None

    @property
    def coarseness(self) -> float:
        """The step in which its constants are stored, relative to their size."""
        floats = [one for one in self.constants if isinstance(one, Stored) and one.values.dtype.kind == "f"]
        sizes = [(np.sqrt(np.mean(np.square(one.slack))), np.sqrt(np.mean(np.square(one.values)))) for one in floats]
        return float(sum(step / size for step, size in sizes if 0 < size < np.inf))

    def weight_distance(self, reference: "Unit") -> float:
        """Between the two operators' first constants, relative to the reference's."""
        mine, exact = (unit.constants[0] if unit.constants else "" for unit in (self, reference))
        if isinstance(mine, str) or isinstance(exact, str) or mine.values.shape != exact.values.shape:
            return np.inf
        return _distance(mine, exact)


def _distance(mine: Stored, exact: Stored) -> float:
    a, b = mine.values.ravel(), exact.values.ravel()
    return float(np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-30))


def units(graph: Graph) -> list[Unit]:
    """The operators that compute activations, in running order."""
    origin: dict[str, str] = {}
    found, absorbed = [], set()
    for node in graph.nodes:
        if graph.activations.isdisjoint(node.output) or node.name in absorbed:
            continue
        if changes_only_precision(node):
            origin[node.output[0]] = origin.get(node.input[0], node.input[0])
            continue
        users = graph.consumers[node.output[0]]
        folds = node.op_type == "Conv" and [user.op_type for user in users] == ["BatchNormalization"]
        if folds:
            absorbed.add(users[0].name)
        sources = tuple(origin.get(name, name) for name in reads(node) if name in graph.activations)
        found.append(Unit(graph, node, users[0] if folds else None, sources))
    return found


def signature(op: str, sources: tuple[str, ...]) -> tuple[str, ...]:
    return (op, *(sorted(sources) if op in _COMMUTATIVE else sources))


def as_consumed(graph: Graph, tensor: str) -> str:
    """The form of `tensor` that later layers get: after its Q/DQ pair, if none reads it before that."""
    seen = tensor
    outputs = {spec.name for spec in graph.outputs}
    while tensor not in outputs:
        users = [user for user in graph.consumers[tensor] if user.op_type != "Shape"]
        if not users or not all(user.op_type in QUANTISERS and user.input[0] == tensor for user in users):
            break
        tensor = users[0].output[0]
        if users[0].op_type == "DequantizeLinear":
            seen = tensor
    return seen


def stored(graph: Graph, name: str) -> Stored | None:
    """A constant's value behind any casts and Q/DQ; `None` if it is computed in another way."""
    if (values := graph.constant(name)) is not None:
        if values.dtype.kind in "iubOSU":
            return Stored(values, 0.0)
        limits = ml_dtypes.finfo(values.dtype)
        wide = values.astype(np.float32, copy=False)
        # Exporters fold BatchNorm in different orders, which moves the last few bits.
        slack = np.abs(wide)
        least = 1e-5 * slack.max(initial=0) + float(limits.smallest_subnormal)
        slack *= max(float(limits.eps), 1e-5)
        slack += least
        return Stored(wide, slack, float(limits.min), float(limits.max))
    node = graph.producer.get(name)
    if node is None or not changes_only_precision(node):
        return None
    inner = stored(graph, node.input[0])
    if inner is None or node.op_type != "DequantizeLinear" or graph.constant(node.input[0]) is None:
        return inner
    scale, zero = (graph.constant(name) if name else np.zeros(1) for name in (*node.input[1:], "")[:2])
    if scale is None or zero is None or scale.ndim > 1:
        return None
    shape = [1] * inner.values.ndim
    if scale.size > 1:
        shape[attributes(node).get("axis", 1)] = -1
    if scale.size > 1 and scale.size != inner.values.shape[shape.index(-1)]:
        return None
    scale, zero = (part.astype(np.float32).reshape(shape) for part in (scale, zero))
    codes = np.iinfo(inner.values.dtype) if inner.values.dtype.kind in "iu" else None
    low, high = (codes.min + (codes.min < 0), codes.max) if codes else (inner.low, inner.high)
    values = (inner.values.astype(np.float32) - zero) * scale
    # A whole step, since adaptive rounding may go either way.
    slack = np.abs(scale) * (1.001 if codes else inner.slack) + 1e-5 * np.abs(values).max(initial=0)
    return Stored(values, slack, (low - zero) * scale, (high - zero) * scale)


def _folded(graph: Graph, constants: list[Stored | str], norm: NodeProto) -> list[Stored | str]:
    parts = [*constants, *(stored(graph, name) or name for name in norm.input[1:])]
    known = [part for part in parts if isinstance(part, Stored)]
    if len(known) != len(parts) or not constants:
        return parts
    weight, *bias, gain, shift, mean, variance = known
    factor = gain.values / np.sqrt(variance.values + attributes(norm).get("epsilon", 1e-5))
    offset = shift.values + ((bias[0].values if bias else 0) - mean.values) * factor
    factor = factor.reshape(-1, *[1] * (weight.values.ndim - 1))
    folded = weight.values * factor
    return [
        Stored(folded, weight.slack * np.abs(factor) + 2e-3 * np.abs(folded)),
        Stored(offset, 2e-3 * float(np.abs(offset).max())),
    ]
