"""Reading the same layers from a target and from the reference's float graph."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from parity.backends.base import Engine
from parity.core import cache
from parity.core.case import QUANTISED, Precision
from parity.core.progress import announce
from parity.core.stats import Meter
from parity.core.tensors import DeviceArray, Tensors, to_numpy
from parity.core.threads import ahead
from parity.graph.convert import widen
from parity.graph.fingerprints import Fingerprint, graph_fingerprints
from parity.graph.model import Graph
from parity.graph.pairing import Pair, pair_graphs
from parity.graph.quantisers import without_activation_quantisers
from parity.graph.session import Session
from parity.run.binding import bind_inputs, laid_out
from parity.run.reference.model import Reference

if TYPE_CHECKING:
    import torch

    from parity.graph.replay import Replay

_AHEAD = 2

LayerTensors = dict[str, DeviceArray]
"""Tensors of either side, under the names of the reference's graph."""


def pair_with_reference(reference: Reference, graph: Graph) -> list[Pair]:
    def fingerprints() -> tuple[dict[str, Fingerprint], dict[str, Fingerprint]]:
        announce("pairing layers")
        unrounded = widen(without_activation_quantisers(graph, reference.graph))
        theirs = graph_fingerprints(reference.graph, reference.graph_feeds(reference.example))
        return theirs, graph_fingerprints(unrounded, bind_inputs(reference, unrounded.inputs, reference.example))

    code = cache.code("parity.graph.pairing", "parity.graph.units")
    key = cache.digest(reference.graph.digest, graph.digest, code, *reference.example.values())
    return cache.value("pairs", key, list[Pair], lambda: pair_graphs(reference.graph, graph, fingerprints))


class LayerReader:
    """Holds one image's tensors at a time. On a GPU they stay there."""

    def __init__(self, reference: Reference, engine: Engine, isolating: bool = True) -> None:
        assert engine.graph is not None
        self._isolating = isolating
        self.reference, self.engine, self.graph = reference, engine, engine.graph
        self.pairs = pair_with_reference(reference, self.graph)
        self.names = {pair.tensor: pair.reference for pair in self.pairs if pair.reference}
        self._last: tuple[Tensors | None, LayerTensors] = None, {}
        self._probe = engine.probe(list(self.names))

    def meter(self) -> Meter:
        if self.engine.device == "cpu":
            from parity.compare.stats import CpuMeter

            return CpuMeter()
        from parity.backends.cuda.meter import GpuMeter

        return GpuMeter()

    def each_feeds(self) -> Iterator[Tensors]:
        """Each sample's feeds. For a GPU, which would otherwise wait, threads read and resize the next few."""
        samples, prepare = self.reference.samples, self.reference.feeds
        if self.engine.device == "cpu":
            return map(prepare, samples)
        return ahead(lambda index: prepare(samples[index]), range(len(samples)), _AHEAD, depth=_AHEAD)

    def _placed(self, feeds: Tensors) -> LayerTensors:
        """`feeds` for the reference's graph, uploaded once however many passes read them."""
        if self._last[0] is not feeds:
            named = self.reference.graph_feeds(feeds)
            on_cpu = self.engine.device == "cpu"
            self._last = feeds, named if on_cpu else {name: self._tensor(array) for name, array in named.items()}
        return self._last[1]

    def read(self, feeds: Tensors) -> tuple[LayerTensors, LayerTensors, Mapping[str, DeviceArray]]:
        """The reference's tensors, those of the target's that correspond, and the outputs of the probed target."""
        exact = self._exact(self._placed(feeds))
        probed = self._probe(bind_inputs(self.reference, self.engine.inputs, feeds))
        outputs = {spec.name: probed[spec.name] for spec in self.graph.outputs}
        return exact, self._comparable(exact, probed), outputs

    def _comparable(self, exact: LayerTensors, probed: Mapping[str, DeviceArray]) -> LayerTensors:
        seen = {}
        for tensor, name in self.names.items():
            if tensor in probed and name in exact and _is_float(exact[name]) and _is_float(probed[tensor]):
                shape, value = tuple(exact[name].shape), probed[tensor]
                if tuple(value.shape) != shape:
                    value = laid_out(value, shape) if tuple(value.shape[1:]) == shape[1:] else None
                if value is not None and 0 not in shape:
                    seen[name] = value if self.engine.device == "cpu" else self._tensor(value)
        return seen

    @cached_property
    def _exact(self) -> Callable[[Tensors], LayerTensors]:
        names = {*self.names.values(), *(spec.name for spec in self.reference.graph.outputs)}  # Paired or not.
        if self.engine.device != "cpu":
            return lambda feeds: _collect(self._replay, feeds, names)
        if self._isolating:  # PyTorch is needed anyway, and a session would keep its memory beside replay's.
            return lambda feeds: {name: to_numpy(x) for name, x in _collect(self._replay, feeds, names).items()}
        return Session(self.reference.graph.exposing(sorted(names)), literal=True).run

    @cached_property
    def _replay(self) -> "Replay":
        from parity.graph.replay import Replay

        return Replay(self.reference.graph, self.engine.device)

    def isolate(self, feeds: Tensors, seen: LayerTensors, meter: Meter) -> None:
        """Measure each tensor of `seen` against the reference's operator applied to `seen`'s own earlier tensors."""

        def visit(name: str, right: "torch.Tensor") -> "torch.Tensor | None":
            if name not in seen:
                return None
            meter.add(name, right, seen[name])
            return self._tensor(seen[name]).to(right.dtype)

        self._replay.run(self._placed(feeds), visit)

    def emulate(self, feeds: Tensors, like: LayerTensors, precision: Precision) -> LayerTensors:
        """What a faultless runtime would show for the tensors of `like`."""
        from parity.graph.replay import Replay

        if precision in QUANTISED:
            replay = Replay(self.graph, self.engine.device)
            inputs = bind_inputs(self.reference, self.graph.inputs, feeds)
            return self._comparable(like, _collect(replay, inputs, set(self.names)))
        replay = Replay(self.reference.graph, self.engine.device, precision)
        return _collect(replay, self.reference.graph_feeds(feeds), set(like))

    def unrounded(self, feeds: Tensors, like: LayerTensors) -> LayerTensors:
        """What a quantised target computes for the tensors of `like` if its activations are left in float."""
        from parity.graph.replay import Replay

        graph = widen(without_activation_quantisers(self.graph, self.reference.graph))
        names = {pair.made: pair.tensor for pair in self.pairs if pair.reference}
        found = _collect(
            Replay(graph, self.engine.device), bind_inputs(self.reference, graph.inputs, feeds), set(names)
        )
        return self._comparable(like, {names[name]: tensor for name, tensor in found.items()})

    def _tensor(self, value: DeviceArray) -> "torch.Tensor":
        if not isinstance(value, np.ndarray):  # On the engine's device already; asking torch costs more than a layer.
            return value
        import torch

        return torch.as_tensor(value, device=self.engine.device)


def _collect(replay: "Replay", feeds: Tensors, names: set[str]) -> LayerTensors:
    found: LayerTensors = {}
    outputs = replay.run(feeds, lambda name, tensor: found.__setitem__(name, tensor) if name in names else None)
    return {name: tensor for name, tensor in outputs.items() if name in names} | found


def _is_float(tensor: DeviceArray) -> bool:
    if isinstance(tensor, np.ndarray):
        return tensor.dtype.kind == "f"
    return hasattr(tensor, "is_floating_point") and tensor.is_floating_point()
