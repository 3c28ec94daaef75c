"""Reading the same layers from a target and from the reference's float graph."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from parity.backends.base import Engine, Stream
from parity.core import cache
from parity.core.case import QUANTISED, Precision
from parity.core.devices import cores
from parity.core.progress import announce
from parity.core.stats import Meter, Stats
from parity.core.tensors import DeviceArray, Tensors
from parity.core.threads import MOST_LANES, ahead, side_by_side
from parity.graph.convert import widen
from parity.graph.fingerprints import Fingerprint, first_slot, graph_fingerprints
from parity.graph.model import Graph
from parity.graph.pairing import Pair, pair_graphs
from parity.graph.quantisers import without_activation_quantisers
from parity.graph.segments import Segments
from parity.graph.session import threads_per_session
from parity.graph.tail import learns, tail_of
from parity.models.adapter import Adapter, adapter_by_shape, laid_out
from parity.models.reference import Reference

if TYPE_CHECKING:
    import torch

    from parity.graph.replay import Replay

T = TypeVar("T")

_AHEAD = 2
_LARGE_INPUT = 2_000_000
"""From this many values on, one image keeps the cores busy, and each further one would take gigabytes."""

LayerTensors = dict[str, DeviceArray]
"""Tensors of either side, under the names of the reference's graph."""

See = Callable[[str, DeviceArray, DeviceArray], None]
"""Gets a name in the reference's graph, the reference's tensor and the target's."""


def pair_with_reference(reference: Reference, graph: Graph, adapter: Adapter | None = None) -> list[Pair]:
    """Without an `adapter`, the graph is fed as its inputs' shapes and types declare."""
    feeder = adapter or adapter_by_shape(reference, graph.inputs)
    slots = feeder.batch or 1

    def fingerprints() -> tuple[dict[str, Fingerprint], dict[str, Fingerprint]]:
        announce("pairing layers")
        unrounded = widen(without_activation_quantisers(graph, reference.graph))
        theirs = graph_fingerprints(reference.graph, reference.graph_feeds(reference.example))
        return theirs, graph_fingerprints(unrounded, feeder.inputs([reference.example], unrounded.inputs), slots)

    key = cache.digest(reference.graph.digest, graph.digest, feeder.feeding.words, *reference.example.values())
    pairs = cache.value("pairs", key, list[Pair], lambda: pair_graphs(reference.graph, graph, fingerprints))
    if feeder.reading.converts:
        _unpair_conversions(reference.graph, pairs)
    for pair in pairs:
        holds_batch = slots > 1 and pair.op in ("Reshape", "Expand")
        if holds_batch or (feeder.feeding.top and not pair.sources):  # The first layer may hold the pixels' scale.
            pair.difference = None
    return pairs


def _unpair_conversions(reference: Graph, pairs: list[Pair]) -> None:
    """Where the last nodes write a convention, their tensors stand in the place of the reference's, but are others."""
    last = {name for name in tail_of(reference) if not learns(reference, reference.producer[name])}
    outputs, converted = {spec.name for spec in reference.outputs}, set[str]()
    for pair in (pair for pair in pairs if pair.reference in last):
        written_otherwise = (
            not pair.proven and pair.op not in ("Reshape", "Conv") and (pair.difference or pair.reference in outputs)
        )
        if written_otherwise or not converted.isdisjoint(pair.sources):
            converted.add(pair.tensor)
            pair.reference = pair.difference = None


class Pulled:
    """The tensors of a run of `graph` that goes only as far as it must. Each can be taken once, and is then let go."""

    def __init__(self, run: Iterator[Mapping[str, DeviceArray]], graph: Graph) -> None:
        self._run, self._outputs = run, [spec.name for spec in graph.outputs]
        self._held: dict[str, DeviceArray] = {}

    def take(self, name: str) -> DeviceArray | None:
        while name not in self._held:
            if (some := next(self._run, None)) is None:
                return None
            self._held.update(some)
        return self._held[name] if name in self._outputs else self._held.pop(name)

    def outputs(self) -> dict[str, DeviceArray]:
        return {name: self.take(name) for name in self._outputs}


class LayerReader:
    """Runs both sides in step, so that only a few tensors are held at a time. On a GPU they stay there."""

    def __init__(
        self, reference: Reference, engine: Engine, isolating: bool = True, adapter: Adapter | None = None
    ) -> None:
        assert engine.graph is not None
        self.reference, self.engine, self.graph = reference, engine, engine.graph
        self.adapter = adapter or adapter_by_shape(reference, engine.inputs)
        self.pairs = pair_with_reference(reference, self.graph, self.adapter)
        self.names = {pair.tensor: pair.reference for pair in self.pairs if pair.reference}
        self._tensors = {name: tensor for tensor, name in self.names.items()}
        self._last: tuple[Tensors | None, LayerTensors] = None, {}
        self._probe = engine.stream(list(self.names))
        names = {*self._tensors, *(spec.name for spec in reference.graph.outputs)}  # Paired or not.
        in_torch = isolating or engine.device != "cpu"
        self._exact: Stream = (
            partial(self._replay.stream, names=names) if in_torch else Segments(reference.graph, names)
        )

    def meter(self) -> Meter:
        if self.engine.device == "cpu":
            from parity.compare.stats import CpuMeter

            return CpuMeter()
        from parity.backends.cuda.meter import GpuMeter

        return GpuMeter()

    def each(self, work: Callable[[Tensors], T]) -> Iterator[T]:
        """`work` on each sample's feeds, in order. On the CPU, it may be at several samples at once."""
        samples, prepare = self.reference.samples, self.reference.feeds
        places = range(len(samples))
        if self.engine.device != "cpu":  # It would wait while the next images are read and resized.
            return map(work, ahead(lambda index: prepare(samples[index]), places, _AHEAD, depth=_AHEAD))
        large = sum(array.size for array in self.reference.example.values()) > _LARGE_INPUT
        if large or not self.engine.concurrent or (lanes := min(cores(), len(samples), MOST_LANES)) == 1:
            return map(work, map(prepare, samples))

        def lane(index: int) -> T:
            with threads_per_session(cores() - lanes + 1):  # The lanes share a session's pool, and each works too.
                return work(prepare(samples[index]))

        return side_by_side(lane, places, lanes)

    def _placed(self, feeds: Tensors) -> LayerTensors:
        """`feeds` for the reference's graph, uploaded once however many passes read them."""
        if self.engine.device == "cpu":
            return self.reference.graph_feeds(feeds)
        if self._last[0] is not feeds:
            self._last = feeds, {name: self._tensor(x) for name, x in self.reference.graph_feeds(feeds).items()}
        return self._last[1]

    def read(self, feeds: Tensors, see: See, isolated: Meter | None = None) -> tuple[LayerTensors, LayerTensors]:
        """Call `see` on each pair of tensors. Returns the reference's outputs, and those of the probed target.

        `isolated` gets each of the target's tensors, against the reference's operator on the target's earlier ones.
        """
        exact, probed = self._sides(feeds)
        waiting = {name: None for name in self.reference.graph.producer if name in self._tensors}

        def take(name: str) -> DeviceArray | None:
            if name not in waiting:
                return None
            del waiting[name]
            right = exact.take(name)
            if (value := self._like(right, probed.take(self._tensors[name]))) is not None:
                see(name, right, value)
            return value

        if isolated is not None:
            self._isolate(feeds, take, isolated)
        for name in list(waiting):
            take(name)
        return exact.outputs(), probed.outputs()

    def pick(self, feeds: Tensors, names: Collection[str]) -> Iterator[tuple[str, DeviceArray, DeviceArray]]:
        """Both sides of these tensors. The networks run only as far as the last."""
        (exact, probed), waiting = self._sides(feeds), set(names)
        for name in self.reference.graph.producer:
            if waiting and name in self._tensors:
                right, value = exact.take(name), probed.take(self._tensors[name])
                if name in waiting and (value := self._like(right, value)) is not None:
                    yield name, right, value
                waiting.discard(name)

    def _sides(self, feeds: Tensors) -> tuple[Pulled, Pulled]:
        probed = self._probe(self.adapter.inputs([feeds]))
        return Pulled(self._exact(self._placed(feeds)), self.reference.graph), Pulled(probed, self.graph)

    def _like(self, right: DeviceArray | None, value: DeviceArray | None) -> DeviceArray | None:
        """`value` laid out as `right` is, if they can be compared."""
        if right is None or value is None or not _is_float(right) or not _is_float(value):
            return None
        if tuple(value.shape) != (shape := tuple(right.shape)):
            value = first_slot(value, self.adapter.batch or 1)
            value = laid_out(value, shape) if tuple(value.shape[1:]) == shape[1:] else None
        if value is None or 0 in shape:
            return None
        return value if self.engine.device == "cpu" else self._tensor(value)

    @cached_property
    def _replay(self) -> "Replay":
        from parity.graph.replay import Replay

        return Replay(self.reference.graph, self.engine.device)

    def _isolate(self, feeds: Tensors, take: Callable[[str], DeviceArray | None], meter: Meter) -> None:
        def visit(name: str, right: "torch.Tensor") -> "torch.Tensor | None":
            if (value := self._like(right, take(name))) is None:
                return None
            meter.add(name, right, value)
            value = self._tensor(value)
            return value if value.dtype == right.dtype else value.to(right.dtype)

        self._replay.run(self._placed(feeds), visit)

    def emulated(self, feeds: Tensors, names: Collection[str], precision: Precision) -> dict[str, Stats]:
        """The isolated error that a faultless runtime would show, if it showed these tensors."""
        rounding: Precision = "fp32" if precision in QUANTISED else precision
        graph = self.graph if precision in QUANTISED else self.reference.graph
        own = {name: self._tensors[name] if precision in QUANTISED else name for name in names}
        measure = partial(self._isolated_in, graph, rounding, feeds, own)
        parts = graph.digest, rounding, own, self.engine.device, cache.version("torch"), self.reference.input_stage
        return self.reference.remember("emulated", dict[str, Stats], measure, *parts, *feeds, *feeds.values())

    def unrounded(self, feeds: Tensors, names: Collection[str]) -> dict[str, Stats]:
        """The isolated error of a quantised target, if its activations are left in float."""
        graph = widen(without_activation_quantisers(self.graph, self.reference.graph))
        made = {pair.reference: pair.made for pair in self.pairs}
        return self._isolated_in(graph, "fp32", feeds, {name: made[name] for name in names})

    def _isolated_in(self, graph: Graph, rounding: Precision, feeds: Tensors, own: dict[str, str]) -> dict[str, Stats]:
        """`own` gives `graph`'s name for each of the reference's tensors that it is to show."""
        from parity.graph.replay import Replay

        same = graph is self.reference.graph
        inputs = self._placed(feeds) if same else self.adapter.inputs([feeds], graph.inputs)
        shown = Pulled(Replay(graph, self.engine.device, rounding).stream(inputs, set(own.values())), graph)
        self._isolate(feeds, lambda name: shown.take(own[name]) if name in own else None, meter := self.meter())
        return meter.totals()

    def _tensor(self, value: DeviceArray) -> "torch.Tensor":
        if not isinstance(value, np.ndarray):  # On the engine's device already; asking torch costs more than a layer.
            return value
        import torch

        return (
            torch.from_numpy(value) if self.engine.device == "cpu" else torch.tensor(value, device=self.engine.device)
        )


def _is_float(tensor: DeviceArray) -> bool:
    if isinstance(tensor, np.ndarray):
        return tensor.dtype.kind == "f"
    return hasattr(tensor, "is_floating_point") and tensor.dtype.is_floating_point
