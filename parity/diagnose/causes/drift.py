"""What sets a fault apart from noise over all the images, though each box alone is within its slack.

Noise falls on both sides of the right value, and it does not make a confident detection vanish.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from parity.compare.detections import SAME_OBJECT_IOU, Matches, iou, match
from parity.compare.overlaps import long_side_first
from parity.core.detections import AFTER_BOX, BASIC, BOX, CLASS, SCORE
from parity.core.tensors import Array, first
from parity.core.words import some
from parity.diagnose.causes.base import Observation
from parity.diagnose.causes.pool import IDENTICAL, Slack
from parity.diagnose.causes.restore import right_inverses, sound_inverses
from parity.stages.decode import Decode
from parity.stages.detection import DetectionPipeline
from parity.stages.nms import Nms, by_score, greedy
from parity.stages.restore import Restore
from parity.verdict.chance import INDEPENDENT, one_sided

_EDGES = ("left", "top", "right", "bottom")
_TOGETHER = ([0, 2], [1, 3], [0], [1], [2], [3])
_WHOLE = np.array([[-0.5, -0.5, -1, -1], [0, 0, 0.5, 0.5]])
"""The least and the most that corners move on average when they are rounded, truncated, or put in a cv::Rect."""
_LEAST_PIXELS = 0.25
_MOST_ROWS = 3000
_MOST_PAIRS = 100


@dataclass(frozen=True)
class _Image:
    name: str
    scores: Array
    """`[N,2]`: the reference's and the target's, for each pair."""
    shifts: Array
    """`[V,N,4]`: of each corner, under each sound way to restore it; NaN where it is clipped."""
    gain: float
    """Network pixels for each pixel of the shifts."""
    whole: bool
    reclassified: int
    lost: Array
    new: Array
    """How far above the threshold each object is that the other side has no box for."""
    best_gap: float
    """Between the two sides' best scores."""


class Drift:
    """Gathers the rows of one stage. `slack` is what correct code before it may have done to them."""

    def __init__(self, stage: str, slack: Slack) -> None:
        self.stage, self.slack = stage, slack
        self._images: list[_Image] = []

    def add(self, seen: Observation) -> None:
        pipeline, nms = seen.pipeline, seen.pipeline.stages[Nms.name]
        assert isinstance(pipeline, DetectionPipeline) and isinstance(nms, Nms)
        restored = self.stage == Restore.name
        sides = seen.given[Nms.name if restored else self.stage], seen.actual
        wanted, got = (
            by_score(long_side_first(first(side).astype(np.float32), nms.columns)[:, BASIC])[:_MOST_ROWS]
            for side in sides
        )
        if self.stage == Decode.name:  # An object counts once, however many anchors see it.
            wanted, got = greedy(wanted, nms.settings), greedy(got, nms.settings)
        full = [rows[-1, SCORE] for rows in (wanted, got) if len(rows) >= nms.settings.max_detections]
        threshold = max([pipeline.threshold, *full])
        matches, shifts, gain = _in_source(seen, wanted, got) if restored else _in_network(wanted, got)
        right, own = (rows[:_MOST_PAIRS] for rows in matches.pairs)
        image = _Image(
            seen.sample.name,
            np.column_stack([right[:, SCORE], own[:, SCORE]]),
            shifts[:, :_MOST_PAIRS].astype(np.float32),
            gain,
            whole=bool((got[:, BOX] % 1 == 0).all()),
            reclassified=int((right[:, CLASS] != own[:, CLASS]).sum()),
            lost=_alone(matches.lost, got) - threshold,
            new=_alone(matches.new, matches.reference) - threshold,
            best_gap=abs(
                float(wanted[:, SCORE].max(initial=threshold) - np.nan_to_num(got[:, SCORE]).max(initial=threshold))
            ),
        )
        self._images.append(image)

    @property
    def matched(self) -> int:
        return sum(len(image.scores) for image in self._images)

    def _each(self, values: list[float]) -> Array:
        """From one value for each image to one for each pair."""
        return np.repeat(values, [len(image.scores) for image in self._images])

    @property
    def _weights(self) -> Array:
        return self._each([min(INDEPENDENT / max(len(image.scores), 1), 1) for image in self._images])

    @property
    def _scores(self) -> Array:
        return np.concatenate([image.scores for image in self._images])

    def of_values(self) -> tuple[list[str], str] | None:
        """The images and the evidence, if scores or boxes are off one way."""
        evidence = "; ".join(filter(None, (self._of_scores(), self._of_boxes())))
        return ([image.name for image in self._images if len(image.scores)], evidence) if evidence else None

    def _of_scores(self) -> str | None:
        """A shift or a scale that the scores have in common."""
        wanted, got = self._scores.T
        for sign, words in ((-1, "lower"), (1, "higher")):
            gaps = sign * (got - wanted)
            if any(one_sided(gaps / unit, self.slack.score_drift / unit, self._weights) for unit in (1.0, wanted)):
                by = f"{np.median(gaps):.2g} ({np.median(gaps / wanted):.1%})"
                return f"its {len(gaps)} matched scores are {words} than the reference's by {by}, all in one direction"
        return None

    def _of_boxes(self) -> str | None:
        """A shift that an edge of the boxes has in common, under every sound way to restore them."""
        shifts = np.concatenate([image.shifts for image in self._images], 1)
        gain, whole = (self._each([getattr(image, name) for image in self._images]) for name in ("gain", "whole"))
        floor, weights = np.maximum(self.slack.pixel_drift / gain, _LEAST_PIXELS), self._weights

        def drifts(variant: Array, edges: list[int]) -> bool:
            for (sign, allowed), unit in product(zip((-1, 1), _WHOLE, strict=True), (1.0, gain)):
                values = sign * (variant.T[edges] - np.outer(allowed[edges], whole)) * unit
                if one_sided(values, floor * unit, weights):
                    return True
            return False

        if not all(any(drifts(variant, edges) for edges in _TOGETHER) for variant in shifts):
            return None
        usual = np.ma.median(np.ma.masked_invalid(shifts[0]), 0).filled(0).round(1) + 0.0
        edges = ", ".join(f"{edge} {shift:+.1f}" for edge, shift in zip(_EDGES, usual, strict=True))
        return f"its {len(gain)} matched boxes are all off in the same direction, in pixels: {edges}"

    def of_objects(self) -> tuple[list[str], str] | None:
        """The same, if objects come or go by more than the noise of the other scores explains."""
        gaps = np.abs(np.diff(self._scores)).ravel()
        most = max(self.slack.lead, min(1.5 * gaps.max(initial=0), 3 * self.slack.lead))
        power = float(np.square(gaps).sum()) / max(len(gaps), 1)

        def gone(leads: Array, image: _Image) -> bool:
            # In a crowd, many weak boxes cross the threshold by chance.
            return bool(np.square(leads.clip(0)).sum() > most**2 + 2 * power * (len(image.scores) + len(leads)))

        for side, words in (("lost", "lacks"), ("new", "adds")):
            if names := [image.name for image in self._images if gone(getattr(image, side), image)]:
                return names, f"on {some(names)} it {words} objects that are too far above the threshold for noise"
        return None

    def suspect(self, span: tuple[str, ...]) -> str:
        """The likeliest stage of `span` for a fault that no convention reproduces, from what it leaves intact."""
        decode, gaps = Decode.name if Decode.name in span else span[0], np.abs(np.diff(self._scores))
        images = [image for image in self._images if len(image.scores) or len(image.new)]
        if not images:
            return decode  # The last stage that drops boxes whatever else is near them.
        paired = len(gaps) > sum(len(image.new) for image in images)
        intact = paired and self._boxes_intact()
        if 2 * sum(image.reclassified for image in images) > len(gaps) or self._of_scores():
            return decode if intact else span[0]
        # Boxes that a later stage has moved may be paired wrongly or not at all, but the best score stays the best.
        if np.quantile(gaps if intact else [image.best_gap for image in images], 0.75) > self.slack.typical:
            return span[0]
        if not paired or self._of_boxes():
            return span[-1]
        if not intact and np.median(gaps) > IDENTICAL:  # Boxes that scatter come from the network.
            return span[0]
        return Nms.name if Nms.name in span and intact else span[-1]

    def _boxes_intact(self) -> bool:
        """As far as FP16 and whole pixels let one see."""
        off = [np.abs(image.shifts) * image.gain - image.whole * image.gain for image in self._images]
        sizes = np.nan_to_num(np.concatenate(off, 1)).max(2)
        return bool(np.median(sizes, 1).min() <= _LEAST_PIXELS)


def _in_network(wanted: Array, got: Array) -> tuple[Matches, Array, float]:
    right, own = (matches := match(wanted, got)).pairs
    return matches, (own - right)[None, :, BOX], 1.0


def _in_source(seen: Observation, wanted: Array, got: Array) -> tuple[Matches, Array, float]:
    """`wanted` is still in network pixels."""
    tried = [(match(np.column_stack([one(wanted), wanted[:, AFTER_BOX]]), got), one) for one in right_inverses(seen)]
    matches, right = min(tried, key=lambda entry: entry[0].agreement(0).cost)
    assert right.limit is not None
    own, expected = got[matches.right, BOX], np.array([one(wanted[matches.left]) for one in sound_inverses(seen)])
    inside = (np.minimum(expected, own) > 0) & (np.maximum(expected, own) < right.limit - 1)
    return matches, np.where(inside, own - expected, np.nan), float(right.gain.min())


def _alone(rows: Array, others: Array) -> Array:
    """The scores of the rows that none of `others` overlaps, as one would if NMS had only chosen otherwise."""
    return rows[~(iou(rows[:, None], others) >= SAME_OBJECT_IOU).any(1), SCORE]
