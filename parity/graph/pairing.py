"""Pairing the tensors of a deployed graph with those of the reference's float graph.

A fault spoils every value after it, and an exporter changes names and structure, so no one clue is enough. In order:

1. The same operator, written the same way, on inputs that are paired: the same function, whatever the values.
2. The same sampled values, each side the other's closest.
3. Nearly the same weights.
4. The same operator and shape on paired inputs, written differently: where a fault lies.

A tensor that none of these pairs is reported as unmatched.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from msgspec import Struct

from parity.graph.fingerprints import Fingerprint, distances
from parity.graph.model import WEIGHTED, Graph
from parity.graph.units import Difference, Unit, as_consumed, signature, units

_SAME_VALUES = 1e-3
_SIMILAR = 0.3
_CLEAR_LEAD = 2.0
_MOVEMENT = frozenset({"Split", "Slice", "Gather", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"})
"""Exporters choose freely among these."""

Fingerprints = Callable[[], tuple[dict[str, Fingerprint], dict[str, Fingerprint]]]
"""The reference's and the target's on one input, the target's with no rounding of its activations."""


class Pair(Struct):
    node: str
    op: str
    tensor: str
    """In the target, as later layers get it."""
    reference: str | None
    """`None` where it is unmatched."""
    sources: list[str]
    """The `tensor` of each pair that feeds it."""
    difference: Difference | None = None


def pair_graphs(reference: Graph, target: Graph, fingerprints: Fingerprints) -> list[Pair]:
    """One entry for each activation that an operator of `target` makes, in running order."""
    matcher = _Matcher(reference, target, fingerprints)
    matcher.extend(matcher.identical)
    matcher.extend(matcher.identical, matcher.by_values)
    matcher.extend(matcher.identical, matcher.by_weights, matcher.by_place)
    consumed = {output: as_consumed(target, output) for unit in matcher.targets for output in unit.outputs if output}
    return [
        Pair(
            unit.node.name,
            unit.node.op_type,
            consumed[output],
            matcher.twins.get(output),
            [consumed[source] for source in unit.sources if source in consumed],
            matcher.difference(unit, output),
        )
        for unit in matcher.targets
        for output in filter(None, unit.outputs)
    ]


class _Matcher:
    def __init__(self, reference: Graph, target: Graph, fingerprints: Fingerprints) -> None:
        self.targets, self.references = units(target), units(reference)
        self.twins = {ours.name: theirs.name for ours, theirs in zip(target.inputs, reference.inputs, strict=False)}
        if {spec.name for spec in target.inputs} == {spec.name for spec in reference.inputs}:
            self.twins = {name: name for name in self.twins}
        self._taken = set(self.twins.values())
        self._maker = {output: unit for unit in self.references for output in unit.outputs}
        self._placed: dict[tuple[str, ...], list[Unit]] = defaultdict(list)
        for unit in self.references:
            self._placed[signature(unit.node.op_type, unit.sources)].append(unit)
        self._fingerprints = fingerprints
        self._proven: set[str] = set()

    def extend(self, *clues: Callable[[Unit], dict[str, str]]) -> None:
        for unit in self.targets:
            for clue in clues:
                if all(output in self.twins for output in unit.outputs if output):
                    break
                found = {ours: theirs for ours, theirs in clue(unit).items() if ours and ours not in self.twins}
                self.twins |= found
                self._taken.update(found.values())

    def difference(self, unit: Unit, output: str) -> Difference | None:
        twin = self._maker.get(self.twins.get(output, ""))
        if twin is None or output in self._proven or twin.node.op_type != unit.node.op_type:
            return None
        return unit.difference(twin)

    def identical(self, unit: Unit) -> dict[str, str]:
        twin = next((other for other in self._in_place_of(unit) if unit.difference(other) is None), None)
        found = _outputs(unit, twin)
        self._proven.update(found)
        return found

    def by_values(self, unit: Unit) -> dict[str, str]:
        theirs, ours = self._values
        found = {}
        for output in (output for output in unit.outputs if output in ours):
            errors = {name: e for name, e in distances(ours[output], theirs).items() if name not in self._taken}
            ranked = sorted(errors, key=errors.__getitem__)
            if not ranked:
                continue
            best, error = ranked[0], errors[ranked[0]]
            clear = len(ranked) == 1 or errors[ranked[1]] > _CLEAR_LEAD * error
            ops = {self._maker[best].node.op_type, unit.node.op_type}
            similar = error < _SIMILAR and clear and (len(ops) == 1 or ops <= _MOVEMENT)
            if error < _SAME_VALUES or similar:
                back = distances(theirs[best], ours)
                if back[output] <= min(back.values()) + 1e-6:
                    found[output] = best
        return found

    def by_weights(self, unit: Unit) -> dict[str, str]:
        if unit.node.op_type not in WEIGHTED:
            return {}
        rivals = [other for other in self.references if other.node.op_type == unit.node.op_type]
        close = [other for other in self._free(unit, rivals) if unit.weight_distance(other) < _SIMILAR]
        return _outputs(unit, close[0] if len(close) == 1 else None)

    def by_place(self, unit: Unit) -> dict[str, str]:
        rivals = self._free(unit, self._in_place_of(unit))
        if len(rivals) > 1:  # Siblings, such as a box and a class branch: the name or the weights must tell.
            rivals = [
                other for other in rivals if other.node.name == unit.node.name or unit.weight_distance(other) < _SIMILAR
            ]
        elif rivals and not unit.sources[1:] and self._has_sibling(unit) and rivals[0].node.name != unit.node.name:
            return {}
        return _outputs(unit, rivals[0] if len(rivals) == 1 else None)

    def _has_sibling(self, unit: Unit) -> bool:
        """Whether another unpaired operator of the target has as good a claim."""
        ours = self._values[1]
        return any(
            other is not unit
            and (other.node.op_type, other.sources) == (unit.node.op_type, unit.sources)
            and other.outputs[0] not in self.twins
            and _shapes(other, ours) == _shapes(unit, ours)
            for other in self.targets
        )

    def _in_place_of(self, unit: Unit) -> list[Unit]:
        sources = tuple(self.twins.get(source, "") for source in unit.sources)
        rivals = self._placed.get(signature(unit.node.op_type, sources), [])
        return [other for other in rivals if other.outputs[0] not in self._taken]

    def _free(self, unit: Unit, rivals: list[Unit]) -> list[Unit]:
        """Those that are unpaired and make tensors of the same shapes as `unit`."""
        theirs, ours = self._values
        shapes = _shapes(unit, ours)
        return [other for other in rivals if other.outputs[0] not in self._taken and _shapes(other, theirs) == shapes]

    @cached_property
    def _values(self) -> tuple[dict[str, Fingerprint], dict[str, Fingerprint]]:
        theirs, ours = self._fingerprints()
        made = {output for unit in self.targets for output in unit.outputs}
        return {k: v for k, v in theirs.items() if k in self._maker}, {k: v for k, v in ours.items() if k in made}


def _outputs(unit: Unit, twin: Unit | None) -> dict[str, str]:
    return dict(zip(unit.outputs, twin.outputs, strict=True)) if twin and len(twin.outputs) == len(unit.outputs) else {}


def _shapes(unit: Unit, values: dict[str, Fingerprint]) -> list[tuple[int, ...] | None]:
    return [values[output].shape if output in values else None for output in unit.outputs]
