"""The reference's last tensors on the probe, with a number for each value that follows it wherever it is moved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from parity.core.tensors import Array, DeviceArray, Tensors
from parity.graph.model import Graph
from parity.graph.nodes import attributes, reads
from parity.graph.session import Session
from parity.graph.tail import MOVES, learns, part_between, tail_of

if TYPE_CHECKING:
    from parity.graph.replay import Replay

_FIRST_NUMBER = 1 << 23
"""The numbers go through the graph as the bits of floats, which from here on are normal ones."""


@dataclass
class Ending:
    outputs: list[str]
    values: Tensors
    numbers: Tensors = field(default_factory=dict)
    """Shaped as `values`. Two values have the same number if one is a copy of the other."""
    origins: dict[str, int] = field(default_factory=dict)
    """The tensors that are computed and not copied, each with its first number."""
    count: int = 0
    graph: Graph | None = None
    fixed: Tensors = field(default_factory=dict)
    """What the last nodes read that follows from shapes alone."""

    @classmethod
    def of_outputs(cls, outputs: Tensors) -> "Ending":
        """The outputs alone, for which the reference need not be exported."""
        ending = cls(list(outputs), dict(outputs))
        for name in outputs:
            ending._number(name)
        return ending

    @classmethod
    def of_graph(cls, graph: Graph, feeds: Tensors) -> "Ending":
        """Every tensor after the last learned layers."""
        tail, outputs = tail_of(graph), [spec.name for spec in graph.outputs]
        read = {name for tensor in tail for name in reads(graph.producer[tensor]) if name in graph.producer}
        shown = graph.computing([*tail, *outputs, *sorted(read - graph.activations)])
        found = Session(shown, literal=True, arena=False).run({spec.name: feeds[spec.name] for spec in shown.inputs})
        found = {name: array for name, array in found.items() if isinstance(array, np.ndarray)}
        values = {name: found[name] for name in (*tail, *outputs) if name in found}
        fixed = {name: array for name, array in found.items() if name not in values}
        ending = cls(outputs, values, graph=graph, fixed=fixed)
        copies = [name for name in values if ending._is_copy(name)]
        for name in values:
            if name not in copies:
                ending._number(name)
        if copies:
            bits = {name: (ending.numbers[name] + _FIRST_NUMBER).view(np.float32) for name in ending.origins}
            moves = part_between(graph, bits, copies, fixed)
            moved = Session(moves, literal=True, arena=False).run({spec.name: bits[spec.name] for spec in moves.inputs})
            ending.numbers |= {name: array.view(np.int32) - _FIRST_NUMBER for name, array in moved.items()}
        return ending

    def _number(self, name: str) -> None:
        array = self.values[name]
        self.origins[name], self.count = self.count, self.count + array.size
        self.numbers[name] = np.arange(self.origins[name], self.count, dtype=np.int32).reshape(array.shape)

    def _is_copy(self, name: str) -> bool:
        assert self.graph
        node = self.graph.producer.get(name)
        if node is None or node.op_type not in {*MOVES, "Identity"} or self.values[name].dtype != np.float32:
            return False
        data = len(node.input) if node.op_type == "Concat" else 1
        moved, places = node.input[:data], node.input[data:]
        return all(source in self.values for source in moved) and self.graph.activations.isdisjoint(places)

    def origin(self, numbers: Array) -> str | None:
        """The tensor that all of these values were computed in, if there is one."""
        least, most = numbers.min(), numbers.max()
        name = next(name for name, start in reversed(self.origins.items()) if start <= least)
        return name if most < self.origins[name] + self.values[name].size else None

    @cached_property
    def grids(self) -> set[int]:
        """The numbers of cells in its maps."""
        graph = self.graph
        given = (x for x in self.origins if x in self.outputs or (graph and learns(graph, graph.producer[x])))
        maps = (self.values[name].shape for name in given)
        return {shape[2] * shape[3] for shape in maps if len(shape) == 4}

    @cached_property
    def levels(self) -> dict[int, list[int]]:
        """Where the rows of several maps are joined: their number, and how many each map gives."""
        found = {}
        for name in (name for name in self.values if self.graph and self._op(name) == "Concat"):
            node = self.graph.producer[name]  # type: ignore[union-attr]
            axis = attributes(node)["axis"]
            sizes = [self.values[source].shape[axis] for source in node.input if source in self.values]
            gridded = all(any(size % cells == 0 for cells in self.grids - {1}) for size in sizes)
            if gridded and 1 < len(set(sizes)) == len(node.input):
                found[sum(sizes)] = sizes
        return found

    @cached_property
    def cells(self) -> dict[str, set[int]]:
        """For a head with levels, the numbers of cells that each tensor can be said to have, by the maps behind it."""
        behind: dict[str, set[int]] = {}
        for name, array in self.values.items() if self.levels else ():
            sources = reads(self.graph.producer[name]) if self.graph and name in self.graph.producer else ()
            own = {array.shape[2] * array.shape[3]} & self.grids if array.ndim == 4 else set()
            behind[name] = set().union(*(behind.get(source, ()) for source in sources)) or own
        joined = max((sum(grids) for grids in behind.values() if len(grids) > 1), default=0)
        anchors = {1, *(total // joined for total in self.levels if joined and total % joined == 0)}
        return {name: {sum(grids) * count for count in anchors} - {0} for name, grids in behind.items()}

    def _op(self, name: str) -> str:
        return self.graph.producer[name].op_type if self.graph and name in self.graph.producer else ""

    def cut(self, known: Array) -> list[str] | None:
        """The last tensors from which the outputs follow, if only the values marked in `known` are there."""
        found, waiting, seen = [], list(self.outputs), set()
        while waiting:
            if (name := waiting.pop(0)) in seen:
                continue
            seen.add(name)
            if name in self.numbers and known[self.numbers[name]].all():
                found.append(name)
            elif self.graph and name in self.values and name in self.graph.producer:
                waiting += [source for source in reads(self.graph.producer[name]) if source in self.graph.activations]
            else:
                return None
        return found

    def finisher(self, cut: list[str]) -> "Finisher | None":
        """`None` if the cut holds the outputs themselves."""
        if self.graph is None or not (wanted := [name for name in self.outputs if name not in cut]):
            return None
        return Finisher(part_between(self.graph, {name: self.values[name] for name in cut}, wanted, self.fixed))


class Finisher:
    """The reference's nodes that a deployment leaves to the program around it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._session = Session(graph, literal=True)
        self._replays: dict[str, Replay] = {}

    def __call__(self, given: Mapping[str, DeviceArray]) -> Mapping[str, DeviceArray]:
        feeds = {spec.name: given[spec.name] for spec in self.graph.inputs}
        if isinstance(one := next(iter(feeds.values())), np.ndarray):
            return self._session.run(feeds)
        if (device := str(one.device)) not in self._replays:
            from parity.graph.replay import Replay

            self._replays[device] = Replay(self.graph, device)
        return self._replays[device].run(feeds)
