"""Finding the fewest nodes that a runtime still gets wrong, with as few builds as can be."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from onnx import NodeProto
from torch import Tensor

from parity.backends.base import Engine
from parity.core.case import QUANTISED, Precision
from parity.core.errors import ParityError
from parity.core.progress import announce
from parity.core.tensors import DeviceArray, Tensors, to_numpy
from parity.diagnose.reduce.parts import Part, Parts
from parity.graph.convert import widen
from parity.graph.model import Graph
from parity.graph.replay import Replay
from parity.graph.replay.distance import distance
from parity.graph.replay.healthy import HealthyReplay
from parity.graph.replay.numbers import as_tensor
from parity.verdict.limits import FLOOR, MARGIN

_SUSPECTS = 3
_MOST_PRUNED = 12
"""Taking nodes out one by one costs a build each."""


@dataclass(frozen=True)
class Failure:
    part: Part
    expected: Tensors = field(repr=False)
    error: float = 0.0
    limit: float = 0.0
    refusal: str = ""
    """Why the runtime would not build or run it at all."""


class Reduction:
    def __init__(self, graph: Graph, feeds: Tensors, open_engine: Callable[[Graph, Tensors], Engine]) -> None:
        self.parts, self._open = Parts(graph, feeds), open_engine
        self.builds = 0
        self._refusals = False
        self._tried: dict[tuple[str, ...], Failure | None] = {}

    def run(self) -> Failure | None:
        """`None` if the runtime computes the whole graph as it is written."""
        nodes, suspects = self.parts.nodes, self._suspects()
        for index in suspects[:_SUSPECTS]:
            if failure := self._fails(nodes[index : index + 1]):
                return failure
        whole = Part(self.parts.graph, self.parts.feeds, tuple(node.name for node in nodes))
        try:
            self._tried[whole.nodes] = failure = _judge(whole, *self._run(whole))
        except ParityError:
            self._refusals = True
            self._tried.clear()
            failure = self._fails(nodes)
        if not failure:
            return None
        for reach in (1, 2, 4, 8) if suspects else ():  # A fault may need the layers that it is fused with.
            if self._fails(stretch := nodes[max(suspects[0] - reach, 0) : suspects[0] + reach + 1]):
                return self._shrink(stretch)
        return self._shrink(nodes)

    def _run(self, part: Part) -> tuple[Tensors, Precision]:
        self.builds += 1
        engine = self._open(part.graph, part.feeds)
        return engine.run(part.feeds), engine.loosest_precision

    def _suspects(self) -> list[int]:
        """The layer table: the nodes whose output is far from what the runtime's own inputs to them should give."""
        graph, places = self.parts.graph, {x: i for i, node in enumerate(self.parts.nodes) for x in node.output if x}
        announce("reading the layers")
        try:
            seen, precision = self._run(Part(graph.exposing(places), self.parts.feeds, ()))
        except ParityError:
            return []
        wrong: dict[int, None] = {}

        def visit(name: str, wanted: Tensor) -> Tensor | None:
            if name not in places or name not in seen or seen[name].shape != wanted.shape:
                return None
            got = as_tensor(seen[name]).to(wanted)
            if distance({name: wanted.flatten()}, {name: got.flatten()}) > MARGIN * FLOOR[precision]:
                wrong[places[name]] = None
            return got

        with suppress(ParityError), torch.no_grad():  # A wrong index can end the replay, after its node was seen.
            Replay(graph).run(self.parts.feeds, visit)
        return list(wrong)

    def _fails(self, nodes: Sequence[NodeProto]) -> Failure | None:
        if (key := tuple(node.name for node in nodes)) not in self._tried:
            announce(f"building {len(nodes)} of {len(self.parts.nodes)} nodes")
            part = self.parts.cut(nodes)
            try:
                outputs, precision = self._run(part)
            except ParityError as error:  # Another kind of failure than the one that is being reduced is none.
                self._tried[key] = Failure(part, _as_written(part), refusal=str(error)) if self._refusals else None
            else:
                self._tried[key] = None if self._refusals else _judge(part, outputs, precision)
        return self._tried[key]

    def _shrink(self, nodes: Sequence[NodeProto]) -> Failure | None:
        """Bisect for the end, then for the start, then try to do without each node that is left."""
        for forward in (True, False):
            passing, failing = 0, len(nodes)
            while failing - passing > 1:
                count = (passing + failing) // 2
                passing, failing = (passing, count) if self._fails(_end(nodes, count, forward)) else (count, failing)
            nodes = _end(nodes, failing, forward)
        for node in nodes[1:-1] if len(nodes) <= _MOST_PRUNED else ():
            if self._fails(rest := [other for other in nodes if other is not node]):
                nodes = rest
        return self._fails(nodes)


def _end(nodes: Sequence[NodeProto], count: int, first: bool) -> Sequence[NodeProto]:
    return nodes[:count] if first else nodes[-count:]


def _as_written(part: Part) -> Tensors:
    with torch.no_grad():
        return {name: to_numpy(tensor) for name, tensor in Replay(part.graph).run(part.feeds).items()}


def _judge(part: Part, outputs: Mapping[str, DeviceArray], precision: Precision) -> Failure | None:
    """Against the graph as it is written. The limit is what other rounding makes of that very graph."""
    expected, graph = _as_written(part), part.graph
    wanted, got = ({name: as_tensor(side[name]) for name in expected} for side in (expected, outputs))
    noise = 0.0
    if precision != "fp32":
        with torch.no_grad():
            typed = graph.precision in ("fp16", "bf16")
            other = (
                Replay(widen(graph))
                if typed
                else HealthyReplay(graph, "cpu", "fp16" if precision in QUANTISED else precision)
            )
            noise = distance(wanted, other.run(part.feeds))
    error, limit = distance(wanted, got), min(MARGIN * noise + FLOOR[precision], 0.9)
    return Failure(part, expected, error, limit) if error > limit else None
