"""A dump that lies behind the network: is its distance from the reference noise, a convention, or neither?"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from parity.core.case import Precision
from parity.core.errors import InputError, ParityError
from parity.core.progress import announce, track
from parity.core.tensors import Array, Sample, Tensors, first
from parity.diagnose.causes import rows
from parity.diagnose.causes.base import Observation
from parity.diagnose.causes.engine import undo_mixups
from parity.diagnose.causes.pool import COARSE, slack_of
from parity.diagnose.causes.recipe import Recipe
from parity.diagnose.causes.unseen import Guess, RecipeSearch
from parity.diagnose.checks.causes import loss_of
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.checks.outputs import error_of
from parity.measure.evidence.pictures import Worst
from parity.stages.detection import has_rows
from parity.stages.preprocess import Preprocess
from parity.verdict import limits

_IMAGES = 3
_EXACT = 1e-4
"""A distance that another order of summation explains."""
_HALVES = 1.5e-3
"""About what FP16 adds to any of the distances."""
_FAR = 1.5
_STEP, _LARGEST_SIDE = 32, 2048
_OF_VALUES = {"double-sigmoid", "decode-formula", "output-layout", "anchors", "box-format", "buffer-dtype"}
"""Causes that explain a distance by themselves."""


class Distances:
    """For a span that holds the network and ends in a dump, which is anything but the network's input."""

    def __init__(self, network: ReferenceNetwork, span: Sequence[str], precision: Precision | None) -> None:
        self.network, self.span = network, tuple(span)
        self.slack = slack_of(precision)
        self.precision: Precision = precision if precision and self.slack is COARSE else "fp32"
        self.stage = network.reference.pipeline.stages.get(span[-1])
        self._all: list[float] = []
        self._worst = Worst[Observation](_IMAGES)

    def of(self, seen: Observation) -> float:
        if self.stage is None:
            return error_of(seen.pipeline, seen.given["engine"], seen.actual)
        return rows.distance(seen, self.span, self.slack) if has_rows(self.stage) else loss_of(seen)

    def watch(self, seen: Observation) -> None:
        count = len(first(seen.actual)) if has_rows(self.stage) else 1
        self._all += [distance := self.of(seen)] * min(count, 10)
        # One image with many rows says more than one with a single row that happens to be far off.
        self._worst.offer(distance * min(count, 5), lambda: seen)

    @property
    def typical(self) -> float:
        return float(np.median(self._all)) if self._all else 0.0

    @cached_property
    def noise(self) -> float:
        """The most that correct code gives on the worst images."""
        found = []
        for seen in self._worst.items:
            name = seen.pipeline.before.name
            precision = self.precision if self.network.is_usual(seen.given[name]) else "fp32"
            trace = {name: seen.given[name], "engine": self.network.healthy(seen.given[name], precision, True)}
            found.append(self.of(replace(seen, actual=seen.pipeline.finish(seen.sample, trace)[self.span[-1]])))
        floor = _HALVES if self.precision == "fp32" else 10 * _HALVES
        return limits.MARGIN * max(float(np.mean(found)), floor) / (1 if self.precision == "fp32" else 2)

    def too_far(self) -> str | None:
        if self.typical <= _FAR * limits.MARGIN * _HALVES or self.typical <= _FAR * self.noise:
            return None
        times = self.typical / self.noise * limits.MARGIN
        return f"its results are {times:.0f} times as far from the reference's as noise would put them"

    def _speaks_for_itself(self) -> bool:
        worst = self._worst.items
        if self.stage is None:
            outputs = undo_mixups("engine", worst[0].given["engine"], worst[0].actual)
            return any(self.of(replace(worst[0], actual=mended)) <= _HALVES for mended, _ in outputs)
        causes = rows.explain_rows(worst, self.span, self.slack) if has_rows(self.stage) else None
        return any(cause.name in _OF_VALUES for cause in causes or ())

    def search(self, stage: Preprocess) -> Guess | None:
        worst = [seen for seen in self._worst.items if first(seen.actual).size]
        if not worst or self.of(worst[0]) <= _EXACT or self._speaks_for_itself():
            return None
        announce("trying conventions of preprocess")

        def distance(index: int, recipe: Recipe, tensor: Array) -> float:
            feeds = {stage.name: tensor}
            given = {stage.name: feeds, "engine": self.network(feeds, store=False)}
            return self.of(replace(worst[index], pipeline=self.network.pipeline(recipe.placement, feeds), given=given))

        results = sum(len(first(seen.actual)) for seen in worst) if has_rows(self.stage) else np.inf
        with np.errstate(all="ignore"):
            return RecipeSearch(stage, [seen.sample for seen in worst], distance).best(_EXACT, self.noise, results)


def guess_input(
    distances: Distances, samples: Sequence[Sample], read: Callable[[Sample, Tensors], Tensors]
) -> Guess | None:
    """The conventions of a preprocess that was not dumped. `read` takes a sample and the span's right output."""
    network, last = distances.network, distances.span[-1]
    reference, stage = network.reference, network.reference.input_stage
    if not isinstance(stage, Preprocess):
        return None
    for sample in track("dumps against the reference", samples):
        feeds = reference.feeds(sample)
        right = reference.pipeline.trace(sample, feeds, network(feeds))
        try:
            distances.watch(Observation(sample, reference.pipeline, right, read(sample, right[last])))
        except InputError as error:
            for guess, outputs in _other_shapes(network, stage, sample, right["engine"]) if last == "engine" else ():
                with contextlib.suppress(ParityError):
                    read(sample, outputs)
                    return guess
            raise error from None
    return distances.search(stage)


def _other_shapes(
    network: ReferenceNetwork, stage: Preprocess, sample: Sample, right: Tensors
) -> Iterator[tuple[Guess, Tensors]]:
    """Inputs of other sizes, each with outputs of the shapes that it leads to. One run shows how each axis grows."""
    height, width = stage.size
    with contextlib.suppress(ParityError):
        if stage.settings.fit == "letterbox":
            yield (guess := Guess(rectangle=True)), network({stage.name: guess.tensor(stage, sample)})
        wider = network({stage.name: Guess(size=(height + _STEP, width + _STEP)).tensor(stage, sample)})
        growth = np.array([1, 1 + _STEP / height, 1 + _STEP / width, (1 + _STEP / height) * (1 + _STEP / width)])
        kinds = {
            name: np.abs(np.divide(wider[name].shape, array.shape)[:, None] - growth).argmin(1)
            for name, array in right.items()
        }
        for side in range(_STEP, _LARGEST_SIDE + 1, _STEP):
            scale = np.array([1, side / height, side / width, side * side / (height * width)])
            shapes = {name: np.rint(array.shape * scale[kinds[name]]).astype(int) for name, array in right.items()}
            yield Guess(size=(side, side)), {name: np.broadcast_to(np.float32(0), shapes[name]) for name in right}
