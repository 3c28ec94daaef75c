"""Telling which of the boxes that a stage was given are the ones that it returned."""

from dataclasses import dataclass, replace

import numpy as np

from parity.core.case import Precision
from parity.core.detections import AFTER_BOX, BOTTOM_RIGHT, BOX, CLASS, SCORE, TOP_LEFT
from parity.core.tensors import Array
from parity.stages.boxes import PIXEL_TOLERANCE, SCORE_TOLERANCE, pixel_tolerance

IDENTICAL = 1e-5
"""Scores that agree to float32's rounding do so by no coincidence."""
_STRAY = 3.0
"""Noise has a long tail: a tenth of the rows may be off by this many times the slack."""


@dataclass(frozen=True)
class Slack:
    """How far correct code upstream may have moved a box. All zero where the stage's input is known."""

    score: float = 0.0
    pixels: float = 0.0
    share: float = 0.0
    """Of the box's longer side."""
    bias: float = 0.0
    """How much of that all the boxes of an image may have in common."""
    score_drift: float = 0.005
    pixel_drift: float = 0.1
    """The most that all the images' scores, or edges, may have in common."""
    lead: float = 0.06
    """How far above the threshold an object may be, and yet come or go."""

    def __bool__(self) -> bool:
        return self.score > 0

    @property
    def widest(self) -> float:
        return SCORE_TOLERANCE + _STRAY * self.score

    @property
    def typical(self) -> float:
        """The most that the median score may be off. Unlike the other limits, it holds at worst too."""
        return 0.06 if self.bias else 0.01

    @property
    def at_worst(self) -> "Slack":
        """For the odd image: on real YOLOv8n, a grey level can move one score by 0.1."""
        return replace(self, score=self.score + 0.09, pixels=self.pixels + 1, share=self.share + 0.05)


EXACT = Slack()
FLOAT = Slack(0.03, 1.0, 0.03)
"""An FP16 engine, and an input that is off by a grey level."""
COARSE = Slack(0.18, 3.0, 0.16, 0.3, score_drift=0.06, pixel_drift=0.6, lead=0.3)
"""A BF16, INT8 or FP8 engine."""


def slack_of(precision: Precision | None) -> Slack:
    return COARSE if precision in ("bf16", "int8", "fp8") else FLOAT


@dataclass(frozen=True)
class Pool:
    """Every row that could have come out."""

    rows: Array
    table: Array | None = None
    """Each row's score for every class, where the choice among classes is still open."""
    threshold: float | None = None
    """The score that a row needs to go on, if that too is still open."""
    optional: Array | None = None
    """Rows whose absence proves nothing."""

    def with_boxes(self, boxes: Array) -> "Pool":
        return replace(self, rows=np.column_stack([boxes, self.rows[:, AFTER_BOX]]))

    def only(self, index: Array) -> "Pool":
        table, optional = (None if part is None else part[index] for part in (self.table, self.optional))
        return Pool(self.rows[index], table, self.threshold, optional)

    def score_as(self, index: Array, classes: Array, tie: float) -> Array:
        """The score of each row under a class that is its best or within `tie` of it; otherwise minus infinity."""
        best = self.rows[index, SCORE]
        if self.table is None:
            return np.where(self.rows[index, CLASS] == classes, best, -np.inf)
        valid = (classes >= 0) & (classes < self.table.shape[1]) & (classes % 1 == 0)
        scores = self.table[index, np.where(valid, classes, 0).astype(np.intp)]
        return np.where(valid & (scores >= best - tie), scores, -np.inf)

    def alike(self, rows: Array, tolerance: float) -> Array:
        """`[rows, pool]`: the gap in score, or infinity if it is past `tolerance` or the class is another."""
        gaps = np.abs(self.score_as(np.arange(len(self.rows)), rows[:, CLASS, None], tolerance) - rows[:, SCORE, None])
        return np.where(gaps <= tolerance, gaps, np.inf)


@dataclass(frozen=True)
class Twins:
    index: Array
    """For each returned row, its row of the pool."""
    gaps: Array
    """Between their scores."""


def leeway(rows: Array, pixels: float = PIXEL_TOLERANCE) -> Array:
    """`[N,4]`: how far each corner may be off through the stage's own rounding."""
    return np.repeat(pixel_tolerance(rows, pixels)[:, None], 4, 1)


def find_twins(rows: Array, pool: Pool, own: Array, slack: Slack, gain: float = 1.0) -> Twins | None:
    """A different row of the pool for each of `rows`, or `None` if one has none. `own` is their `leeway`."""
    if len(rows) > len(pool.rows) or not np.isfinite(rows).all():
        return None
    noise = slack.pixels / gain + slack.share * np.abs(rows[:, BOTTOM_RIGHT] - rows[:, TOP_LEFT]).max(
        1, initial=0, keepdims=True
    )
    reach = own + _STRAY * noise
    # Only rows whose corners add up to nearly the same are compared, so thousands of boxes stay cheap.
    keys = np.nan_to_num(pool.rows[:, BOX].sum(1, dtype=np.float64), nan=np.inf)
    order = np.argsort(keys)
    sums = rows[:, BOX].sum(1, dtype=np.float64)
    low, high = (np.searchsorted(keys[order], sums + sign * reach.sum(1)) for sign in (-1, 1))
    if (high == low).any():
        return None
    left = np.repeat(np.arange(len(rows)), high - low)
    right = order[np.arange(len(left)) - np.repeat(np.cumsum(high - low) - high, high - low)]
    near = (np.abs(rows[left, BOX] - pool.rows[right, BOX]) <= reach[left]).all(1)
    left, right = left[near], right[near]
    gaps = np.abs(pool.score_as(right, rows[left, CLASS], slack.widest) - rows[left, SCORE])
    left, right, gaps = (column[gaps <= slack.widest] for column in (left, right, gaps))
    shifts = rows[left, BOX] - pool.rows[right, BOX]
    off = (np.abs(shifts) / (own + noise)[left]).max(1, initial=0)
    distance = off + gaps / (SCORE_TOLERANCE + slack.score) - (gaps < IDENTICAL)
    chosen, taken = np.full(len(rows), -1), set()
    for pair in np.argsort(distance, kind="stable").tolist():
        if chosen[left[pair]] < 0 and right[pair] not in taken:
            chosen[left[pair]] = pair
            taken.add(right[pair])
    for row in np.flatnonzero(chosen < 0):
        # Under noise, neighbouring anchors cannot be told apart, so one may have taken another's twin.
        pairs = np.flatnonzero(left == row)
        if not slack or not len(pairs) or gaps[pairs].min() < IDENTICAL:
            return None
        chosen[row] = pairs[distance[pairs].argmin()]
    if slack and len(rows):
        strays = (off[chosen] > 1) | (gaps[chosen] > SCORE_TOLERANCE + slack.score)
        # Noise averages out; an offset does not.
        biased = np.abs(np.median(shifts[chosen], 0)) > np.median(own + noise * max(2 / len(rows), slack.bias), 0)
        if biased.any() or strays.sum() > 1 + len(rows) // 10:
            return None
    return Twins(right[chosen], gaps[chosen])
