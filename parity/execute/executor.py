"""Taking many inputs along their routes: side by side on the CPU, and in batches where an engine wants them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias, TypeVar

from parity.core.devices import cores, gpu_missing
from parity.core.errors import InputError
from parity.core.tensors import Sample, Tensors, Trace, all_finite
from parity.core.threads import MOST_LANES, ahead, side_by_side
from parity.execute.chain import Chain, Route
from parity.execute.network import EngineStage
from parity.io.views import view
from parity.models.reference import Reference

T = TypeVar("T")
Reduce: TypeAlias = Callable[[Sample, list[Trace]], T]
"""What is kept of one input's traces, which come in the order of its routes. It may run on any thread."""

CACHED_INPUTS = 32
"""With more inputs than this, the reference's outputs would only fill the cache."""
_LARGE_INPUT = 2_000_000
"""From this many values on, one input keeps the cores busy, and each further one would take gigabytes."""


class Work(NamedTuple):
    name: str
    routes: Sequence[Route]
    view: int = 0


def lanes_for(reference: Reference) -> int:
    """How many inputs run at once on the CPU."""
    large = sum(array.size for array in reference.example.values()) > _LARGE_INPUT
    return 1 if large else min(cores(), len(reference.samples), MOST_LANES)


class Executor:
    def __init__(self, reference: Reference, cached: bool = True) -> None:
        """With `cached`, the reference's outputs are kept for later steps and runs."""
        self.reference, self._lanes = reference, lanes_for(reference)
        self._forward = reference.outputs if cached else reference.forward
        # TF32 is a setting of the whole process, so only one thread may use PyTorch on a GPU.
        self._serial = reference.weights.graph is None and not gpu_missing()

    def chain(self, name: str, index: int = 0) -> Chain:
        sample = view(self.reference.samples.named(name), index)

        def network(feeds: Tensors) -> Tensors:
            if not all_finite(outputs := self._forward(feeds)) and all_finite(feeds):
                raise InputError(f"the reference's own output is NaN or infinite on {sample.path}")
            return outputs

        return Chain(sample, network)

    def run(self, work: Iterable[Work], routes: Sequence[Route], reduce: Reduce[T]) -> Iterator[T]:
        """In the order of `work`, with only a few inputs in memory. `routes` are all that the work takes."""
        engines = {route.engine for route in routes if route.engine}
        apart = {engine for engine in engines if engine.batch > 1 or not engine.concurrent}
        size = max((engine.batch for engine in apart), default=1)

        def start(one: Work) -> tuple[Chain, Sequence[Route]]:
            chain = self.chain(one.name, one.view)
            for route in one.routes:
                if route.pipeline.before.name not in route.own:
                    chain.feeds(route)
            return chain, one.routes

        def finish(started: tuple[Chain, Sequence[Route]]) -> T:
            chain, its_routes = started
            return reduce(chain.sample, [chain.trace(route) for route in its_routes])

        concurrent = all(route.concurrent for route in routes)
        if concurrent and not apart and not self._serial:
            return self._in_lanes(lambda one: finish(start(one)), work)
        started = self._run_networks(ahead(start, work, self._lanes), apart, size)
        return self._in_lanes(finish, started) if concurrent else map(finish, started)

    def _in_lanes(self, function: Callable[..., T], items: Iterable[object]) -> Iterator[T]:
        return side_by_side(function, items, self._lanes) if self._lanes > 1 else map(function, items)

    def _run_networks(
        self, started: Iterator[tuple[Chain, Sequence[Route]]], engines: set[EngineStage], size: int
    ) -> Iterator[tuple[Chain, Sequence[Route]]]:
        """The networks that need this thread, or several inputs at once. The other stages stay with the lanes."""
        while batch := list(islice(started, size)):
            for engine in engines:
                wanted = [(chain, chain.feeds(r)) for chain, routes in batch for r in routes if r.engine is engine]
                slots = list({id(feeds): (chain, feeds) for chain, feeds in wanted}.values())
                for first in range(0, len(slots), engine.batch):
                    some = slots[first : first + engine.batch]
                    for (chain, feeds), outputs in zip(some, engine.run([feeds for _, feeds in some]), strict=True):
                        chain.supply(engine, feeds, outputs)
            for chain, routes in batch if self._serial else ():
                for route in routes:
                    if "engine" not in route.own:
                        chain.trace(route, "engine")
            yield from batch
