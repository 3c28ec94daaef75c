"""What a target computes differently from the reference, between two places at which their tensors are paired."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from parity.core.words import some
from parity.graph.model import Graph
from parity.graph.pairing import MOVEMENT, Pair
from parity.graph.units import Unit, units

_PLUMBING = MOVEMENT | {"Cast", "Expand"}
_SHARED_SETTINGS = ("epsilon", "alpha", "beta")
"""Attributes to compare where nodes are unpaired. An epsilon means the same in a fused operator too."""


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
            return self._ignored(min(ignored), theirs, ours)
        if change := _other_setting(ours, theirs):
            return change
        if change := _other_constant(strangers, lacking):
            return change
        missing, added = _without(lacking, strangers), _without(strangers, lacking)
        if missing and added:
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

    def _ignored(self, name: str, theirs: list[Unit], ours: list[Unit]) -> Change:
        """The place is the first node that joins this input to the network's other tensors."""
        own = {name}
        for unit in theirs:
            if own.issuperset(unit.sources):
                own.update(unit.outputs)
            elif own.intersection(unit.sources):
                break
        text = f"the reference applies its input {name} here, before {ours[-1].node.name}, but this graph never uses it"
        return Change("missing-node", unit.node.name, unit.outputs[0], text)


def _inputs(graph: Graph, some_units: Iterable[Unit]) -> set[str]:
    return {source for unit in some_units for source in unit.sources} & {spec.name for spec in graph.inputs}


def _other_setting(ours: list[Unit], theirs: list[Unit]) -> Change | None:
    for name in _SHARED_SETTINGS:
        mine, exact = ([unit for unit in side if unit.shown(name) != "not set"] for side in (ours, theirs))
        comparable = len(mine) == len(exact) == 1 and (name == "epsilon" or mine[0].op == exact[0].op)
        if comparable and mine[0].shown(name) != exact[0].shown(name):
            text = f"its {name} is {mine[0].shown(name)}, but the reference's is {exact[0].shown(name)}"
            return Change("changed-attribute", mine[0].node.name, exact[0].outputs[0], text)
    return None


def _other_constant(ours: list[Unit], theirs: list[Unit]) -> Change | None:
    """Where the same operators stand on both sides, and a fault has kept their tensors from pairing."""
    if [unit.op for unit in ours] == [unit.op for unit in theirs]:
        for mine, exact in zip(ours, theirs, strict=True):
            if (difference := mine.difference(exact)) and difference.text:
                return Change(difference.cause, mine.node.name, exact.outputs[0], difference.text)
    return None


def _without(these: list[Unit], others: list[Unit]) -> list[Unit]:
    """Those that compute something, less one for each of `others` with the same operator."""
    left, found = Counter(unit.op for unit in others), []
    for unit in these:
        left[unit.op] -= 1
        found += [unit] if left[unit.op] < 0 and unit.op not in _PLUMBING else []
    return found


def _named(some_units: list[Unit]) -> str:
    ops = list(dict.fromkeys(unit.node.op_type for unit in some_units if unit.op not in _PLUMBING))
    if "Erf" in ops:
        return "GELU with Erf"
    if "Tanh" in ops and not {"Pow", "Mul"}.isdisjoint(ops):
        return "GELU with Tanh"
    return some(ops, 5)
