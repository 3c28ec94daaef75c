"""The layers of an engine that has no ONNX graph, under the names of the reference's tensors."""

from collections.abc import Sequence

from parity.backends.base import Engine, Probe
from parity.core.tensors import Tensors, to_numpy
from parity.graph.fingerprints import distances, fingerprint, graph_fingerprints
from parity.models.adapter import Adapter
from parity.models.reference import Reference

_NEAR, _CLEAR = 0.2, 3.0
"""A tensor pairs with the nearest of its shape, if that is this near and every other is this many times further."""


class PairedByValue(Engine):
    """`engine`, as if it had been built from the reference's graph. A tensor that nothing pairs is left out."""

    def __init__(self, engine: Engine, reference: Reference, adapter: Adapter) -> None:
        self._engine, self._adapter, self.graph = engine, adapter, reference.graph
        self.inputs, self.precision, self.device = engine.inputs, engine.precision, engine.device
        self.emulated = engine.emulated
        unpaired = graph_fingerprints(reference.graph, reference.graph_feeds(reference.example))
        shown = engine.probe(engine.layer_names())(adapter.inputs([reference.example]))
        self._names: dict[str, str] = {}
        for own in (name for name in engine.layer_names() if name in shown):
            found = distances(fingerprint(to_numpy(shown[own])), unpaired)
            least = min(found.values(), default=_NEAR)
            # Tensors that hold the same values, as across an Identity, are taken in running order.
            alike = [name for name, distance in found.items() if distance == least]
            if least < _NEAR and sum(distance <= _CLEAR * least for distance in found.values()) == len(alike):
                self._names[alike[0]] = own
                del unpaired[alike[0]]

    def run(self, feeds: Tensors) -> Tensors:
        return self._engine.run(feeds)

    def probe(self, tensors: Sequence[str]) -> Probe:
        names = {name: self._names[name] for name in tensors if name in self._names}
        probe, own = self._engine.probe(list(names.values())), set(self._engine.layer_names())

        def read(feeds: Tensors) -> Tensors:
            shown = probe(feeds)
            outputs = self._adapter.outputs({name: x for name, x in shown.items() if name not in own})
            return {name: shown[theirs] for name, theirs in names.items() if theirs in shown} | outputs

        return read
