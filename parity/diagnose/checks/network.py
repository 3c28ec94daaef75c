"""The reference network on a target's own inputs, each of which it runs once."""

from collections.abc import Callable
from functools import cache as remember

import numpy as np
from msgspec.structs import replace

from parity.compare.stats import CpuMeter
from parity.core import cache
from parity.core.case import QUANTISED, Precision
from parity.core.devices import best_device
from parity.core.errors import ParityError, UnsupportedError, one_line
from parity.core.recent import Recent
from parity.core.stats import Stats
from parity.core.tensors import Tensors, first, specs_of
from parity.diagnose.causes.base import placed
from parity.diagnose.causes.recipe import Colour
from parity.measure.emulation import emulation
from parity.models.reference import Reference
from parity.stages.base import Pipeline
from parity.stages.geometry import Placement
from parity.stages.preprocess import Preprocess


class ReferenceNetwork:
    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._unstored = Recent(1 << 29)
        self._emulation: Callable[[Precision], Callable[[Tensors], Tensors]] = remember(
            lambda precision: emulation(reference, precision)
        )

    def __call__(self, feeds: Tensors, store: bool = True) -> Tensors:
        """With `store`, later runs find the outputs cached. Raises `UnsupportedError` at a shape it cannot take."""
        try:
            if store:
                return self.reference.outputs(feeds)
            return self._unstored.get(cache.digest(*feeds.values()), lambda: self.reference.forward(feeds))
        except Exception as error:  # Each runtime refuses a shape in its own way.
            if self.is_usual(feeds):
                raise
            shape = list(first(feeds).shape)
            raise UnsupportedError(f"the reference cannot run on {shape}: {one_line(error)[:120]}") from error

    def is_usual(self, feeds: Tensors) -> bool:
        return not isinstance(self.reference.input_stage, Preprocess) or (
            first(feeds).shape == first(self.reference.example).shape
        )

    def healthy(self, feeds: Tensors, precision: Precision, jitter: bool) -> Tensors:
        """What a sound engine of this precision might give; with `jitter`, after a sound preprocess of its own."""
        if jitter and isinstance(stage := self.reference.input_stage, Preprocess):
            tensor, half = first(feeds), min(Colour.of(stage.settings).gain) / 2
            noise = np.random.default_rng(0).uniform(-half, half, tensor.shape).astype(np.float32)
            # Resizers agree on flat areas, padding above all, where a network is most sensitive to noise.
            feeds = {stage.name: tensor + noise * (tensor != np.roll(tensor, 1, 2))}
        if precision == "fp32":
            return self(feeds)
        return self._emulation(precision)(self.reference.graph_feeds(feeds))

    def sound_error(self, feeds: Tensors, precision: Precision, jitter: bool = False) -> dict[str, Stats]:
        """What `healthy` is off by, in each part of the outputs."""
        reference = self.reference

        def measure() -> dict[str, Stats]:
            # Against the float graph, not the module: a faulty export must not widen its own limits.
            exact = self(feeds) if precision == "fp32" else reference.float_session.run(reference.graph_feeds(feeds))
            reference.pipeline.measure(meter := CpuMeter(), exact, self.healthy(feeds, precision, jitter), "")
            return meter.totals()

        if precision == "fp32":
            return measure()
        made = reference.converted(precision, "minmax").digest if precision in QUANTISED else best_device()
        key = precision, jitter, made, reference.pipeline.stages, cache.code(type(reference.pipeline).__module__)
        return reference.remember("sound-error", dict[str, Stats], measure, *key, *feeds, *feeds.values())

    def pipeline(self, placement: Placement | None, feeds: Tensors) -> Pipeline:
        """The reference's later stages for an input that was made with `placement`, which may have another size."""
        reference, pipeline = self.reference, self.reference.pipeline
        if placement is None:
            return pipeline
        if not self.is_usual(feeds):
            try:
                specs = specs_of(self(feeds))
                pipeline = reference.family.pipeline(replace(reference.case, imgsz=placement.canvas), specs)
                pipeline.before = reference.pipeline.before
            except ParityError:  # The stages that do not read the network's outputs can still be judged.
                pass
        return placed(pipeline, placement)
