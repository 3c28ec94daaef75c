"""The pipeline of a network that gives each pixel a class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from parity.core.case import Case
from parity.core.results import Agreement
from parity.core.tensors import Array, DeviceArray, Sample, Tensors, Trace, first
from parity.stages.base import Comparison, Execute, Pipeline, Program, ProgramInput, Stage
from parity.stages.boxes import HALF_STEP
from parity.stages.distributions import distribution, moved_probability
from parity.stages.preprocess import Preprocess

if TYPE_CHECKING:
    from torch import Tensor

_FADE = 3.0
"""A pixel that changes class costs this many times the lead that its class had, up to 1: a tie costs nothing."""


@dataclass(frozen=True)
class PixelClasses(Stage):
    """`[H,W]` int32 at the size of the network's output: each pixel's best class. With one channel, 1 or 0."""

    name = "decode"
    reads = ("engine",)
    output = "pixel classes"
    shape: tuple[int, ...]
    """Of the network's output."""
    axis: int
    """Where its classes lie: 1 or 3."""
    probabilities: bool = False

    @property
    def classes(self) -> int:
        return max(self.shape[self.axis], 2)

    @property
    def threshold(self) -> float | None:
        """What a lone channel must exceed."""
        return None if self.shape[self.axis] > 1 else 0.5 if self.probabilities else 0.0

    def scores(self, trace: Trace) -> Array:
        """The network's output as `[H,W,C]`."""
        return np.moveaxis(first(trace["engine"])[0], self.axis - 1, -1)

    def reference(self, sample: Sample, trace: Trace) -> Tensors:
        scores = self.scores(trace)
        best = scores.argmax(-1) if self.threshold is None else scores[..., 0] > self.threshold
        return {self.name: best.astype(np.int32)}

    def program(self) -> Program:
        from parity.stages.dense_programs import BestClass

        scores = ProgramInput.fixed("scores", "float32", *self.shape)
        return Program(BestClass(self.axis, self.threshold), (scores,), (self.name,))

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        (best,) = execute(np.ascontiguousarray(first(trace["engine"]), np.float32))
        return {self.name: best.astype(np.int32)}

    def compare(self, expected: Tensors, actual: Tensors, sample: Sample, trace: Trace) -> Comparison:
        wanted, got = first(expected), first(actual)
        if np.squeeze(got).shape != np.squeeze(wanted).shape:
            return Comparison.misshapen(got, list(wanted.shape))
        got = got.reshape(wanted.shape)
        changed = wanted != got
        scores = self.scores(trace)[changed].astype(np.float32)
        if self.threshold is not None:
            scores = np.column_stack([np.full(len(scores), self.threshold), scores])
        best = scores.max(1, initial=-np.inf)
        tied = best - _pick(scores, got[changed], -np.inf) <= 2 * HALF_STEP * np.abs(best)
        wrong = int(np.count_nonzero(~tied))
        summary = f"{wrong:,} of {wanted.size:,} pixels have another class"
        pairs = {"classes": (wanted.astype(np.float32), got.astype(np.float32))}
        return Comparison(summary if wrong else None, summary, wrong, pairs)


def _pick(table: Array, classes: Array, otherwise: float) -> Array:
    """Each row's entry for its class, or `otherwise` where that is no class."""
    valid = np.isin(classes, np.arange(table.shape[1]))
    return np.where(valid, table[np.arange(len(table)), np.where(valid, classes, 0).astype(np.intp)], otherwise)


class PixelPipeline(Pipeline):
    unit = "foreground pixels"
    before: Preprocess

    def __init__(self, case: Case, size: tuple[int, int], shape: tuple[int, ...], axis: int) -> None:
        self.before = Preprocess(case.preprocess, size)
        self.decode = PixelClasses(shape, axis, case.decode.probabilities)
        self.after = (self.decode,)

    def parts(self, outputs: dict[str, DeviceArray]) -> dict[str, DeviceArray]:
        return {"scores": first(outputs)}

    def source_classes(self, sample: Sample, trace: Trace) -> Array:
        """The class of each pixel of the source image, by its nearest neighbour; -1 where it was cropped away."""
        placement, classes = self.before.placement(sample.size), first(trace["decode"])
        canvas = cv2.resize(classes.astype(np.int32), placement.canvas[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        rows, columns = (
            ((np.arange(side) + 0.5) * gain).astype(int) + offset
            for side, gain, offset in zip(placement.source, placement.gain, placement.offset, strict=True)
        )
        framed = np.pad(canvas, 1, constant_values=-1)
        return framed.take(rows + 1, 0, mode="clip").take(columns + 1, 1, mode="clip")

    def agreement(self, reference: Trace, target: Trace) -> Agreement:
        """Changed pixels, against those outside the commonest class: all background is 1, however much was."""
        wanted, got = first(reference["decode"]), first(target["decode"])
        got = (
            got.reshape(wanted.shape) if np.squeeze(got).shape == np.squeeze(wanted).shape else np.full_like(wanted, -1)
        )
        changed = wanted != got
        shares = distribution(self.decode.scores(reference)[changed], 1, self.decode.probabilities)
        lead = _pick(shares, wanted[changed], 1) - _pick(shares, got[changed], 0)
        count, commonest = len(lead), np.bincount(wanted.ravel()).argmax()
        return Agreement(
            cost=float(np.clip(_FADE * lead, 0, 1).sum()),
            weight=float(np.count_nonzero(changed | (wanted != commonest))),
            counts={"kept": wanted.size - count, "reclassified": count},
            parts={"pixels": Agreement(cost=count, weight=wanted.size)},
        )

    def describe(self, agreement: Agreement) -> str:
        return f"pixel agreement {1 - agreement.parts.get('pixels', agreement).loss:.3%}"

    def distortion(self, reference: Sequence["Tensor"], outputs: Sequence["Tensor"]) -> "Tensor":
        """The probability that moves, in thousands of pixels."""
        return moved_probability(reference[0], outputs[0], self.decode.axis, self.decode.probabilities) / 1000
