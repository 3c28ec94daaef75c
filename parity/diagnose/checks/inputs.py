"""Judging the network's input, and fitting the recipe that made it."""

from dataclasses import replace

import numpy as np

from parity.compare.mixups import find_mixup
from parity.core.errors import UnsupportedError
from parity.core.tensors import Array, Sample, Tensors, Trace, first
from parity.diagnose.causes.base import Cause, Observation, distinct, dtype_cause, stale_cause
from parity.diagnose.causes.preprocess import blind_spots, fit_recipe, rough_placement
from parity.diagnose.causes.recipe import Colour, Recipe
from parity.diagnose.checks.causes import CauseCheck
from parity.diagnose.checks.findings import unknown_cause
from parity.diagnose.checks.network import ReferenceNetwork
from parity.stages.base import Comparison
from parity.stages.geometry import Placement
from parity.stages.preprocess import Preprocess

_GIVE_UP = 3
"""Images that no recipe fits, after which the search is not worth its time."""


class InputCheck(CauseCheck):
    """Preprocess. A recipe is fitted on every wrong image, since restore has to undo the geometry that was used."""

    stage: Preprocess

    def __init__(self, network: ReferenceNetwork, decodes: bool = False) -> None:
        """`decodes`: the target read the image's file itself."""
        pipeline = network.reference.pipeline
        super().__init__(pipeline, [pipeline.before.name])
        self.network, self._decodes = network, decodes
        self.recipe: Recipe | None = None
        self.placement: Placement | None = None
        """Both are of the latest image, if it is wrong."""
        self._known: Recipe | None = None
        self._causes: list[Cause] = []
        self._unexplained: list[str] = []
        self._hidden: set[str] | None = None

    def compare(self, sample: Sample, given: Trace, expected: Tensors, actual: Tensors) -> Comparison:
        comparison, self.recipe, self.placement = self.stage.compare(expected, actual, sample, given), None, None
        if self._hidden != set():
            hidden = blind_spots(self.stage, sample)
            self._hidden = hidden if self._hidden is None else self._hidden & hidden
        if not comparison.problem:
            return comparison
        if self._last and not self.stage.compare(self._last[0], actual, sample, given).problem:
            self._causes = distinct([*self._causes, stale_cause(self.stage.name)])
            return comparison
        tensor = _unpacked(stored := first(actual))
        fittable = np.isfinite(tensor).all()  # No convention gives NaN, and a fit would pass over it.
        if fittable and len(self._unexplained) < _GIVE_UP + len(self.failed) // 4 * bool(self._known):
            self.recipe = fit_recipe(self.stage, sample, tensor, self._known, self._decodes)
        causes = self.recipe.causes() if self.recipe else []
        if self.recipe and tensor is not stored:
            causes.append(dtype_cause(self.stage.name, f"float16 saved as {stored.dtype.name}"))
        self.placement = self.recipe.placement if self.recipe else rough_placement(self.stage, sample, tensor)
        if not self.recipe and (mixup := find_mixup(first(expected), first(actual))) and mixup.kind == "dtype":
            causes = [dtype_cause(self.stage.name, mixup.description)]
        if self.recipe and self.recipe.other_decoder and not causes:
            self.notes = ["its JPEG decoder is not OpenCV's, which is no fault"]
            return replace(comparison, problem=None, summary=f"{comparison.summary}, as another JPEG decoder is")
        self._known, self._causes = self.recipe or self._known, distinct([*self._causes, *causes])
        self._unexplained += [] if causes else [sample.name]
        return comparison

    def normalised(self, actual: Tensors) -> Tensors:
        """Bytes are the input of an engine that normalises for itself, which its later dumps will bear out or not."""
        self.notes = ["its input is bytes, so its engine is taken to normalise them"]
        colour, shape = Colour.of(self.stage.settings), (3, 1, 1) if self.stage.settings.layout == "nchw" else (3,)
        gain, bias = (np.array(values, np.float32).reshape(shape) for values in (colour.gain, colour.bias))
        return {self.stage.name: first(actual) * gain + bias}

    def feeds(self, actual: Tensors) -> Tensors:
        """What the network gets."""
        return {self.stage.name: np.ascontiguousarray(_unpacked(first(actual)), np.float32)}

    def _finished(self, seen: Observation) -> Trace | None:
        feeds = self.feeds(seen.actual)
        try:
            trace = {self.stage.name: feeds, "engine": self.network(feeds)}
        except UnsupportedError:
            return None
        if self.placement is None and not self.network.is_usual(feeds):
            return None
        return self.network.pipeline(self.placement, feeds).finish(seen.sample, trace)

    def _repeats(self, before: Tensors, seen: Observation) -> bool:
        """`compare` has looked, with the stage's own tolerance."""
        return False

    def _keep(self, seen: Observation, comparison: Comparison) -> None:
        """The fit is done already."""

    def _explain(self) -> list[Cause] | None:
        # A picture with little in it may defeat the fit; a second fault would show on more of them.
        if not self._causes or len(self._unexplained) <= len(self.failed) / 3:
            return self._causes
        what = f"{self._unexplained[0]} and {len(self._unexplained) - 1} more images are wrong in another way too"
        return [*self._causes, unknown_cause(self.span, what)]

    @property
    def hidden(self) -> list[str]:
        return sorted(self._hidden or ())


def _unpacked(tensor: Array) -> Array:
    """Two-byte integers that are too large for grey levels are the bits of halves, and went in as those."""
    is_bits = tensor.dtype.kind in "iu" and tensor.itemsize == 2 and tensor.max() > 255
    return tensor.view(np.float16) if is_bits else tensor
