"""Dumps of a network that takes or gives its tensors in another way than the reference."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from parity.core.errors import InputError
from parity.core.tensors import Sample, Tensors, as_floats, first, specs_of
from parity.execute.user_tensors import expected_specs, shaped
from parity.io.dumps import DumpFolder
from parity.models.adapter import Adapter, adapter_by_shape
from parity.models.adapter.reading import EXACT, Probe
from parity.models.adapter.search import OutputReader
from parity.models.reference import Reference
from parity.stages.preprocess import Preprocess


class DumpLayout:
    """What one image's dumps show of the user's network. Its `adapter` is plain if they show nothing."""

    def __init__(self, reference: Reference, folder: DumpFolder) -> None:
        self._reference, self._folder = reference, folder
        self.adapter = self._fed(adapter_by_shape(reference, specs_of(reference.example)))
        self._shapes: list[tuple[int, ...]] = []
        if names := [name for name in reference.samples.names if "engine" in folder.stages(name)]:
            with suppress(InputError), np.errstate(all="ignore"):  # Reading each dump as it is names the cause.
                self.adapter = self._read(reference.variant(reference.samples.only(names)))

    def _fed(self, plain: Adapter) -> Adapter:
        """Only the model's graph can show that it does some of the preprocessing, and that the program need not."""
        reference, artifact = self._reference, self._reference.job.artifact
        if not artifact or not artifact.graph or not isinstance(reference.pipeline.before, Preprocess):
            return plain
        feeding, *others = replace(plain.feeding, specs=artifact.graph.inputs).rivals(artifact.graph, reference.example)
        return plain if others else replace(plain, feeding=feeding)

    def _read(self, dumped: Reference) -> Adapter:
        probe = Probe.of(dumped)
        outputs = self._outputs(probe.sample)
        if (
            len(outputs) == len(probe.outputs)
            and any(x.dtype.kind != "f" for x in outputs.values())
            and ([x.shape for x in outputs.values()] == [x.shape for x in probe.outputs.values()])
        ):
            return self.adapter  # Such as the bits of halves, which is a fault to be named.
        later = {*self._folder.stages(probe.sample.name)} - {*dumped.pipeline.earlier("engine"), "engine"}
        reader_of = partial(OutputReader, dumped, what="the engine's dump", decoded=bool(later))
        reader = reader_of(probe)
        reading = reader.read(outputs, by_value=False)
        if reading.error > EXACT and (own := self._on_dumped_input(probe)):
            other = reader_of(own).read(outputs, by_value=False)
            reading = min(reading, other, key=lambda one: one.error)
        if reading.stage != "engine" and not len(reading(outputs, 0)[reading.stage]):
            reader = reader_of(probe := Probe.surest(dumped))
            reading = reader.read(self._outputs(probe.sample), by_value=False)
        self._shapes = [array.shape for array in outputs.values()]
        return self.adapter if reading.plain else reader.adapter(self.adapter, reading, self._outputs)

    def _on_dumped_input(self, probe: Probe) -> Probe | None:
        """A fault in preprocess makes the outputs unlike the reference's."""
        reference, sample, before = self._reference, probe.sample, self._reference.pipeline.before
        if before.name not in self._folder.stages(sample.name):
            return None
        tensors = self._folder.read(sample.name, before.name, expected_specs(before, probe.feeds))
        feeds = self.inputs(shaped(before, probe.feeds, tensors, sample.name))
        if first(feeds).dtype.kind != "f" or specs_of(feeds := as_floats(feeds)) != specs_of(probe.feeds):
            return None
        return Probe(sample, reference.pipeline.trace(sample, feeds, reference.outputs(feeds)))

    def _outputs(self, sample: Sample) -> Tensors:
        wanted = self._reference.example_outputs
        tensors = self._folder.read(sample.name, "engine", expected_specs(None, wanted))
        with suppress(InputError):
            return shaped(None, wanted, tensors, sample.name)
        return tensors

    def inputs(self, dumped: Tensors) -> Tensors:
        """A preprocess dump, with the rest of the preprocessing done as the model does it."""
        feeding = self.adapter.feeding
        return {name: feeding.processed(array) for name, array in dumped.items()} if feeding.words else dumped

    def outputs(self, sample: Sample) -> Tensors | None:
        """The engine's dump, for `adapter` to read. `None` if it is to be taken as it is."""
        if self.adapter.reading.plain or "engine" not in self._folder.stages(sample.name):
            return None
        outputs = self._outputs(sample)
        same = self.adapter.stage != "engine" or [array.shape for array in outputs.values()] == self._shapes
        return outputs if same else None
