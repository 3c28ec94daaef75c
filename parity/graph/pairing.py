"""Pairing the tensors of a deployed graph with those of the reference's float graph.

A fault spoils every value after it, and an exporter changes names and structure, so no one clue is enough. In order:

1. The same operator, written the same way, on inputs that are paired: the same function, whatever the values.
2. The same sampled values, each side the other's closest.
3. Nearly the same weights.
4. The same operator and shape on paired inputs, written differently or reordered: where a fault lies.
5. The graph's output, so that a fault among the last nodes still lies between two pairs.

A tensor that none of these pairs is reported as unmatched.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from functools import cached_property

from msgspec import Struct

from parity.graph.constants import changes_only_precision
from parity.graph.fingerprints import Fingerprint, distances
from parity.graph.model import WEIGHTED, Graph
from parity.graph.quantisers import folded_activation, quantiser_of
from parity.graph.units import Difference, Unit, as_consumed, signature, units

_SAME_VALUES = 1e-3
_SIMILAR = 0.3
_CLEAR_LEAD = 2.0
_FUSED = re.compile(r"\..*(Attention|LayerNormalization|Gelu)")
"""A transformer optimiser's operators, which stand for several of the reference's."""
_BOUNDS = ("Relu", "Clip")
MOVEMENT = frozenset({"Split", "Slice", "Gather", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"})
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
    difference: Difference | None
    made: str
    """In the target, as it is made when nothing is rounded."""
    proven: bool
    """It is the reference's operator, written the same way, on inputs that are paired."""
    coarseness: float
    activated: bool = False
    """Its quantiser does the work of the reference's next node, a ReLU or ReLU6, whose output `reference` is."""


def span_of(pairs: Mapping[str, Pair], last: Pair, compared: Container[str]) -> list[Pair]:
    """`last` and the nodes before it whose outputs were not compared, in running order."""
    inside, waiting = {last.tensor}, list(last.sources)
    while waiting:
        if (tensor := waiting.pop()) not in compared and tensor not in inside:
            inside.add(tensor)
            waiting += pairs[tensor].sources
    return [pair for tensor, pair in pairs.items() if tensor in inside]


def pair_graphs(reference: Graph, target: Graph, fingerprints: Fingerprints) -> list[Pair]:
    """One entry for each activation that an operator of `target` makes, in running order."""
    matcher = _Matcher(reference, target, fingerprints)
    matcher.extend(matcher.identical)
    matcher.extend(matcher.identical, matcher.by_values)
    matcher.extend(matcher.identical, matcher.by_weights, matcher.by_place, matcher.reordered)
    matcher.extend(matcher.as_output)
    consumed = {output: as_consumed(target, output) for unit in matcher.targets for output in unit.outputs if output}
    return [
        Pair(
            unit.node.name,
            unit.node.op_type,
            consumed[output],
            matcher.twins.get(output),
            [consumed[source] for source in unit.sources if source in consumed],
            matcher.difference(unit, output),
            consumed[output] if output in matcher.activated else output,
            output in matcher.proven,
            0.0 if output in matcher.proven else unit.coarseness,
            output in matcher.activated,
        )
        for unit in matcher.targets
        for output in filter(None, unit.outputs)
    ]


class _Matcher:
    def __init__(self, reference: Graph, target: Graph, fingerprints: Fingerprints) -> None:
        self.targets, self.references = units(target), units(reference)
        self.twins = {ours.name: theirs.name for ours, theirs in zip(target.inputs, reference.inputs, strict=False)}
        names = [{spec.name for spec in graph.inputs} for graph in (target, reference)]
        if names[0] <= names[1] or names[1] <= names[0]:
            self.twins = {name: name for name in names[0] & names[1]}
        self._taken = set(self.twins.values())
        self._maker = {output: unit for unit in self.references for output in unit.outputs}
        self._placed: dict[tuple[str, ...], list[Unit]] = defaultdict(list)
        for unit in self.references:
            self._placed[signature(unit.op, unit.sources)].append(unit)
        self._fingerprints = fingerprints
        self.proven: set[str] = set()
        self.activated: dict[str, str] = {}
        """For an output whose quantiser stands in for an activation, the reference's tensor before that."""
        self._reference = reference
        self._ends = _ends(target), _ends(reference)

    def extend(self, *clues: Callable[[Unit], dict[str, str]]) -> None:
        for unit in self.targets:
            for clue in clues:
                if all(output in self.twins for output in unit.outputs if output):
                    break
                found = {ours: theirs for ours, theirs in clue(unit).items() if ours and ours not in self.twins}
                self.twins |= found
                self._taken.update(found.values())
                for ours, theirs in found.items():
                    if after := self._folded_activation(unit.graph, ours, theirs):
                        self.twins[ours], self.activated[ours] = after, theirs
                        self._taken.add(after)

    def _folded_activation(self, target: Graph, ours: str, theirs: str) -> str | None:
        """ONNX Runtime's quantiser deletes a ReLU whose work the range of the Q node does."""
        after, users = self._reference.consumers.get(theirs, []), target.consumers.get(ours, [])
        if len(after) != 1 or after[0].op_type not in _BOUNDS or [user.op_type for user in users] != ["QuantizeLinear"]:
            return None
        quantiser = quantiser_of(target, users[0].output[0])
        if quantiser is None or not folded_activation(target, quantiser, self._reference):
            return None
        kept = any(node.op_type in _BOUNDS for name in quantiser.outputs for node in target.consumers.get(name, ()))
        return None if kept else after[0].output[0]

    def difference(self, unit: Unit, output: str) -> Difference | None:
        twin = self._maker.get(self.activated.get(output) or self.twins.get(output, ""))
        if twin is None or output in self.proven or twin.op != unit.op:
            return None
        return unit.difference(twin) or self._miswired(unit, twin)

    def _miswired(self, unit: Unit, twin: Unit) -> Difference | None:
        """Where both sides' inputs are all paired, but not with each other."""
        read = tuple(self.twins.get(source, "") for source in unit.sources)
        if not self._taken.issuperset((*read, *twin.sources)):
            return None
        if sorted(read) != sorted(twin.sources):
            return Difference(
                "changed-input", f"it reads {', '.join(read)}, but the reference reads {', '.join(twin.sources)}"
            )
        same = signature(unit.op, read) == signature(twin.op, twin.sources)
        return None if same else Difference("changed-input", "it takes its inputs in another order than the reference")

    def identical(self, unit: Unit) -> dict[str, str]:
        twin = next((other for other in self._in_place_of(unit) if unit.difference(other) is None), None)
        found = _outputs(unit, twin)
        if twin and list(found.values()) == twin.outputs:
            self.proven.update(found)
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
            ops = {self._maker[best].op, unit.op}
            rescaled = _rescales(unit) and _rescales(self._maker[best])
            kindred = len(ops) == 1 or ops <= MOVEMENT or rescaled or _FUSED.search(unit.op)
            similar = error < _SIMILAR and clear and kindred
            if error < _SAME_VALUES or similar:
                back = distances(theirs[best], ours)
                if back[output] <= min(back.values()) + 1e-6:
                    found[output] = best
        return found

    def by_weights(self, unit: Unit) -> dict[str, str]:
        if unit.op not in WEIGHTED:
            return {}
        rivals = [other for other in self.references if other.op == unit.op]
        close = [other for other in self._free(unit, rivals) if unit.weight_distance(other) < _SIMILAR]
        return _outputs(unit, close[0] if len(close) == 1 else None)

    def by_place(self, unit: Unit) -> dict[str, str]:
        readers = [other for other in self.targets if unit.outputs[0] in other.sources] if _rescales(unit) else []
        if readers and all(_rescales(other) and other.outputs[0] in self.twins for other in readers):
            return {}  # The values are right again one step on: a converter has multiplied the constants out.
        rivals = self._free(unit, self._in_place_of(unit))
        if len(rivals) > 1:  # Siblings, such as a box and a class branch: the name or the weights must tell.
            rivals = [
                other for other in rivals if other.node.name == unit.node.name or unit.weight_distance(other) < _SIMILAR
            ]
        elif rivals and not unit.sources[1:] and self._has_sibling(unit) and rivals[0].node.name != unit.node.name:
            return {}
        return _outputs(unit, rivals[0] if len(rivals) == 1 else None)

    def reordered(self, unit: Unit) -> dict[str, str]:
        read = sorted(self.twins.get(source, "") for source in unit.sources)
        if len(read) < 2:
            return {}
        rivals = [other for other in self.references if (other.op, sorted(other.sources)) == (unit.op, read)]
        rivals = self._free(unit, rivals) if rivals else []
        return _outputs(unit, rivals[0] if len(rivals) == 1 else None)

    def as_output(self, unit: Unit) -> dict[str, str]:
        found = {}
        for output in (output for output in unit.outputs if output in self._ends[0] and output not in self.twins):
            theirs, ours = self._values
            free = [name for name in self._ends[1] if name in theirs and name not in self._taken]
            alike = [name for name in free if output in ours and theirs[name].shape == ours[output].shape]
            rivals = [name for name in self._ends[0] if name not in self.twins]
            if len(alike) == 1 and len(rivals) == len(free):
                found[output] = alike[0]
        return found

    def _has_sibling(self, unit: Unit) -> bool:
        """Whether another unpaired operator of the target has as good a claim."""
        ours = self._values[1]
        return any(
            other is not unit
            and (other.op, other.sources) == (unit.op, unit.sources)
            and other.outputs[0] not in self.twins
            and _shapes(other, ours) == _shapes(unit, ours)
            for other in self.targets
        )

    def _in_place_of(self, unit: Unit) -> list[Unit]:
        sources = tuple(self.twins.get(source, "") for source in unit.sources)
        rivals = self._placed.get(signature(unit.op, sources), [])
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


def _rescales(unit: Unit) -> bool:
    """Whether it is arithmetic between one activation and a constant."""
    return unit.op in ("Add", "Sub", "Mul", "Div") and len(unit.sources) == 1


def _outputs(unit: Unit, twin: Unit | None) -> dict[str, str]:
    if twin is None or len(twin.outputs) != len(unit.outputs):
        return {}
    # The same names in another order are this node's fault, and not its readers'.
    return dict(
        zip(unit.outputs, unit.outputs if set(unit.outputs) == set(twin.outputs) else twin.outputs, strict=True)
    )


def _ends(graph: Graph) -> set[str]:
    """The graph's outputs, before any last change of precision."""
    found = set()
    for spec in graph.outputs:
        name = spec.name
        while name in graph.producer and changes_only_precision(graph.producer[name]):
            name = graph.producer[name].input[0]
        found.add(name)
    return found


def _shapes(unit: Unit, values: dict[str, Fingerprint]) -> list[tuple[int, ...] | None]:
    return [values[output].shape if output in values else None for output in unit.outputs]
