"""A graph's operators with their precision taken away, so that two graphs' operators can be compared."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, defs, helper

from parity.graph.constants import Stored, changes_only_precision, folded, stored
from parity.graph.model import QUANTISERS, STANDARD_DOMAINS, WEIGHTED, Graph
from parity.graph.nodes import attributes, reads

_RESIZE_MODES = ("mode", "coordinate_transformation_mode", "nearest_mode")
_COMMUTATIVE = ("Add", "Mul")
_SHOWN_VALUES = 8
NOT_SET = "not set"
_NEUTRAL = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}


class Difference(NamedTuple):
    cause: str
    text: str
    shift: tuple[float, ...] = ()
    """What it adds to each output channel, where a layer differs in its bias alone."""
    distance: float = 0.0
    """How far its weights are from the reference's, relative to those."""
    rescaled: bool = False
    """Its weights are the reference's times a positive factor for each input and each output channel."""
    near: bool = False
    """The weights are off by less than a quantisation step on average."""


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
        found = [entry for entry in found if isinstance(entry, str) or entry.array.size]
        return folded(self.graph, found, self.norm) if self.norm else found

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its attributes, less those that only repeat a default."""
        given = attributes(self.node)
        if self.node.op_type in WEIGHTED:
            given.pop("kernel_shape", None)
        changed = {name: value for name, value in given.items() if str(value) != str(self._defaults.get(name))}
        return {name: str(v) for name, v in changed.items() if name not in _NEUTRAL or set(v) != {_NEUTRAL[name]}}

    @property
    def _defaults(self) -> dict[str, Any]:
        return _defaults(self.node.op_type, self.graph.opset, self.node.domain)

    def difference(self, reference: "Unit") -> Difference | None:
        """How this operator is written differently from `reference`, which is of the same type."""
        if any(attributes(node).get("training_mode") for node in (self.norm, self.node) if node):
            return Difference("train-mode", "it normalises with the batch's statistics, as in training")
        if self.settings != reference.settings:
            names = sorted({name for name, _ in self.settings.items() ^ reference.settings.items()})
            text = "; ".join(
                f"its attribute {name} is {self.shown(name)}, but the reference's is {reference.shown(name)}"
                for name in names
            )
            resize = self.node.op_type == "Resize" and set(names) & set(_RESIZE_MODES)
            return Difference("resize-mode" if resize else "changed-attribute", text)
        ours, theirs = self._with_bias(reference), reference._with_bias(self)
        if len(ours) != len(theirs):
            return Difference(
                "changed-constant", f"it takes {len(ours)} constants, but the reference takes {len(theirs)}"
            )
        for mine, exact in zip(ours, theirs, strict=True):
            if isinstance(mine, str) or isinstance(exact, str):
                if not (isinstance(mine, str) and isinstance(exact, str) and mine == exact):
                    return Difference("unknown", "")
            elif not mine.holds(exact):
                return self._other_constant(mine, exact, mine is ours[0])
        return None

    def _other_constant(self, mine: Stored, exact: Stored, first: bool) -> Difference:
        weighted = self.op in WEIGHTED
        if max(mine.array.size, exact.array.size) <= (1 if mine.is_float else _SHOWN_VALUES) and not weighted:
            ours, theirs = (_shown(side.values.squeeze().tolist()) for side in (mine, exact))
            return Difference("changed-constant", f"its constant is {ours}, but the reference's is {theirs}")
        if not mine.is_float or mine.array.size != exact.array.size:
            return Difference("changed-constant", "its shape or index constants differ from the reference's")
        if weighted and not first and mine.array.squeeze().ndim <= 1:
            shift = tuple((mine.values.ravel() - exact.values.ravel()).tolist())
            return Difference(
                "weights", f"its bias differs from the reference's by up to {np.abs(shift).max():.3g}", shift
            )
        distance = mine.distance(exact)
        text = f"its weights differ from the reference's by {distance:.2%}"
        rescaled = mine.rescales(exact, int(self.settings.get("group", 1)))
        return Difference("weights", text, (), distance, rescaled, mine.is_near(exact))

    def _with_bias(self, other: "Unit") -> list[Stored | str]:
        """Its constants, with zeros for a bias that only `other` has."""
        if self.op in WEIGHTED and (len(self.constants), len(other.constants)) == (1, 2):
            bias = other.constants[1]
            return [*self.constants, bias if isinstance(bias, str) else Stored(np.zeros_like(bias.values))]
        return self.constants

    def shown(self, name: str) -> str:
        """An attribute's value, as a message gives it."""
        return _shown((self._defaults | attributes(self.node)).get(name, _NEUTRAL.get(name, NOT_SET)))

    @property
    def coarseness(self) -> float:
        """The step in which its constants are stored, relative to their size."""
        sources = (self._table_behind(one) if isinstance(one, str) else one for one in self.constants)
        floats = [one for one in sources if one is not None and one.is_float]
        with np.errstate(over="ignore"):  # A mask's fill value.
            sizes = [
                (np.sqrt(np.mean(np.square(one.slack))), np.sqrt(np.mean(np.square(one.values)))) for one in floats
            ]
        return float(sum(step / size for step, size in sizes if 0 < size < np.inf))

    def _table_behind(self, name: str) -> Stored | None:
        """What a computed constant is picked from, as position embeddings are from their table."""
        while (found := stored(self.graph, name)) is None and (node := self.graph.producer.get(name)) and node.input:
            name = node.input[0]
        return found

    def weight_distance(self, reference: "Unit") -> float:
        """Between the two operators' first constants, relative to the reference's."""
        mine, exact = (unit.constants[0] if unit.constants else "" for unit in (self, reference))
        if isinstance(mine, str) or isinstance(exact, str) or mine.array.shape != exact.array.shape:
            return np.inf
        return mine.distance(exact)


@cache
def _defaults(op: str, opset: int, domain: str) -> dict[str, Any]:
    schemas = defs.get_schema(op, opset, domain).attributes if defs.has(op, opset, domain) else {}
    found = {name: helper.get_attribute_value(s.default_value) for name, s in schemas.items() if s.default_value.type}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in found.items()}


def _shown(value: Any) -> str:
    """Attributes are stored as float32, whose last digits nobody wrote."""
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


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
