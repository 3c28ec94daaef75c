"""What a target computes differently from the reference, between two places at which their tensors are paired."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from parity.core.words import some
from parity.graph.constants import Stored
from parity.graph.model import Graph
from parity.graph.pairing import MOVEMENT, Pair
from parity.graph.units import NOT_SET, Unit, units

_PLUMBING = MOVEMENT | {"Cast", "Expand"}
_SAME_SIZE = 1e-3


class Change(NamedTuple):
    cause: str
    layer: str
    """The target's node or, for a missing one, the reference's."""
    reference: str | None
    """A tensor of the reference that lies at the same place."""
    text: str


class Changes:
    def __init__(self, reference: Graph, target: Graph, paired: Container[str | None]) -> None:
        """`paired` holds the reference's tensors that were compared."""
        self._reference, self._target, self._paired = reference, target, paired
        self._order = units(reference)
        self._maker = {output: unit for unit in self._order for output in unit.outputs}
        self._ours = {unit.node.name: unit for unit in units(target)}

    def within(self, span: Sequence[Pair]) -> Change | None:
        """`span` is a wrong layer of the target, after the nodes before it that were not compared."""
        theirs = self._behind(span[-1].reference or "")
        ours = [self._ours[pair.node] for pair in span]
        twins = {pair.reference for pair in span}
        if span[-1].activated:
            theirs = theirs[:-1]
            twins.add(theirs[-1].outputs[0])
        lacking = [unit for unit in theirs if twins.isdisjoint(unit.outputs)]
        strangers = [self._ours[pair.node] for pair in span if pair.reference is None]
        if theirs and theirs[-1].op != ours[-1].op:  # Paired by their values or as outputs.
            lacking, strangers = [*lacking, theirs[-1]], [*strangers, ours[-1]]
        if ignored := _inputs(self._reference, theirs) - _inputs(self._target, ours) - self._read_by_target():
            return self._ignored(min(ignored), theirs)
        if change := _other_epsilon(ours, theirs):
            return change
        if change := _other_constant(strangers, lacking):
            return change
        missing, added = _without(lacking, strangers), _without(strangers, lacking)
        if missing and added:
            if all(any(x.array.squeeze().ndim > 1 for x in _floats(side)) for side in (missing, added)):
                return _other_weights(strangers, lacking)  # Learned layers that are fused, or written another way.
            text = f"it computes {_named(strangers)}, but the reference computes {_named(lacking)}"
            return Change("changed-operator", added[0].node.name, missing[0].outputs[0], text)
        if missing:
            text = f"the reference has {_named(missing)} here, before {ours[-1].node.name}, and this graph does not"
            return Change("missing-node", missing[-1].node.name, missing[-1].outputs[0], text)
        if added:
            return Change("added-node", added[0].node.name, None, f"the reference has no {_named(added)} here")
        return None

    def _behind(self, tensor: str) -> list[Unit]:
        """The reference's maker of `tensor`, after the nodes before it that were not compared."""
        inside, waiting = set(), [tensor]
        while waiting:
            if (unit := self._maker.get(waiting.pop())) and unit not in inside:
                inside.add(unit)
                waiting += [source for source in unit.sources if source not in self._paired]
        return [unit for unit in self._order if unit in inside]

    def _read_by_target(self) -> set[str]:
        """The reference's inputs that the target uses; all of them, if the two name their inputs differently."""
        theirs, ours = ({spec.name for spec in graph.inputs} for graph in (self._reference, self._target))
        return _inputs(self._target, self._ours.values()) if ours <= theirs else theirs

    def _ignored(self, name: str, theirs: list[Unit]) -> Change:
        """The place is the first node that joins this input to the network's other tensors."""
        own = {name}
        for unit in theirs:
            if own.issuperset(unit.sources):
                own.update(unit.outputs)
            elif own.intersection(unit.sources):
                break
        text = f"the reference applies its input {name} here, but this graph never uses that input"
        return Change("missing-node", unit.node.name, unit.outputs[0], text)


def _inputs(graph: Graph, some_units: Iterable[Unit]) -> set[str]:
    return {source for unit in some_units for source in unit.sources} & {spec.name for spec in graph.inputs}


def _other_epsilon(ours: list[Unit], theirs: list[Unit]) -> Change | None:
    """One side's normalisation may be a single node, or fused with others, and the other side's written out."""
    mine, exact = _epsilons(ours), _epsilons(theirs)
    for (unit, value), (twin, wanted) in zip(mine, exact, strict=True) if len(mine) == len(exact) else ():
        if not math.isclose(value, wanted, rel_tol=0.01):
            text = f"its epsilon is {value:.3g}, but the reference's is {wanted:.3g}"
            return Change("changed-attribute", unit.node.name, twin.outputs[0], text)
    return None


def _epsilons(some_units: list[Unit]) -> list[tuple[Unit, float]]:
    rooted = {source for unit in some_units if unit.op == "Sqrt" for source in unit.sources}
    found = [(unit, float(unit.shown("epsilon"))) for unit in some_units if unit.shown("epsilon") != NOT_SET]
    added = [unit for unit in some_units if unit.op == "Add" and unit.outputs[0] in rooted]
    return found + [(unit, float(x.values.item())) for unit in added for x in _floats([unit]) if x.array.size == 1]


def _floats(some_units: list[Unit]) -> list[Stored]:
    return [one for unit in some_units for one in unit.constants if isinstance(one, Stored) and one.is_float]


def _other_weights(ours: list[Unit], theirs: list[Unit]) -> Change | None:
    """However weights are turned or joined, their sum of squares stays."""
    size, wanted = (
        math.hypot(*(np.linalg.norm(x.values) for x in _floats(side) if x.array.size > 1)) for side in (ours, theirs)
    )
    if not size or not wanted or abs(size / wanted - 1) <= _SAME_SIZE + sum(unit.coarseness for unit in ours):
        return None
    unit = max(ours, key=lambda unit: sum(x.array.size for x in _floats([unit])))
    return Change(
        "weights",
        unit.node.name,
        theirs[-1].outputs[0],
        f"its weights are {size / wanted:.4g} times as large as the reference's",
    )


def _other_constant(ours: list[Unit], theirs: list[Unit]) -> Change | None:
    """Where the same operators stand on both sides, and a fault has kept their tensors from pairing."""
    if [unit.op for unit in ours] == [unit.op for unit in theirs]:
        for mine, exact in zip(ours, theirs, strict=True):
            if (difference := mine.difference(exact)) and difference.text:
                return Change(difference.cause, mine.node.name, exact.outputs[0], difference.text)
    return None


def _without(these: list[Unit], others: list[Unit]) -> list[Unit]:
    """Those that compute something, less one for each of `others` with the same operator.

    They are matched from the end, since a fault leaves the sound nodes after it unpaired, and not those before it.
    """
    left, found = Counter(unit.op for unit in others), []
    for unit in reversed(these):
        left[unit.op] -= 1
        found += [unit] if left[unit.op] < 0 and unit.op not in _PLUMBING else []
    return found[::-1]


def _named(some_units: list[Unit]) -> str:
    if any(unit.op == "Gelu" for unit in some_units):
        return f"GELU with {'Tanh' if any(unit.shown('approximate') == 'tanh' for unit in some_units) else 'Erf'}"
    ops = list(dict.fromkeys(unit.node.op_type for unit in some_units if unit.op not in _PLUMBING))
    if "Erf" in ops:
        return "GELU with Erf"
    if "FastGelu" in ops or ("Tanh" in ops and not {"Pow", "Mul"}.isdisjoint(ops)):
        return "GELU with Tanh"
    return some(ops, 5)
