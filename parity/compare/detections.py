"""Matching two sets of detections, whatever their order. A row is x1, y1, x2, y2, score, class."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import numpy as np

from parity.compare.overlaps import fit, long_side_first, overlap, turned_like
from parity.compare.overlaps import iou as iou
from parity.core.detections import BASIC, BASIC_WIDTH, BOTTOM_RIGHT, BOX, CLASS, PLAIN, SCORE, TOP_LEFT, Columns
from parity.core.errors import InputError
from parity.core.evidence import Change
from parity.core.results import Agreement
from parity.core.tensors import Array

SAME_OBJECT_IOU = 0.4
MOVED_IOU = 0.9
RESCORED_BY = 0.05

MAX_OVERLAPS = 30_000_000
"""Pairs of rows that could be one object. Each takes about 60 bytes."""

_BLOCK = 1 << 20
_FADE = 3.0
"""An unmatched box costs this many times its lead over the threshold, up to its score: a hair costs nothing."""


@dataclass(frozen=True)
class Matches:
    """Row `left[i]` of `reference` is the same object as row `right[i]` of `actual`."""

    reference: Array
    actual: Array
    left: Array
    right: Array
    columns: Columns = PLAIN

    @property
    def pairs(self) -> tuple[Array, Array]:
        """Oriented boxes of `actual` are written in the convention of their partners."""
        wanted = self.reference[self.left]
        return wanted, turned_like(self.actual[self.right], wanted, self.columns)

    @property
    def fits(self) -> Array:
        """For each pair, from 0 to 1. An empty box has no overlap, and fits any row within a pixel of it."""
        wanted, got = self.pairs
        places = np.r_[BOX, BASIC_WIDTH : self.columns.width]
        empty = (wanted[:, BOTTOM_RIGHT] <= wanted[:, TOP_LEFT]).any(1)
        equal = np.abs(wanted[:, places] - got[:, places]).max(1, initial=0) <= empty
        return np.where(equal, 1, fit(wanted, got, self.columns))

    @property
    def lost(self) -> Array:
        return np.delete(self.reference, self.left, 0)

    @property
    def new(self) -> Array:
        return np.delete(self.actual, self.right, 0)

    def changes(self, pixels: Array | float | None = None, score: float = RESCORED_BY) -> list[Change]:
        """What became of each pair. A box has moved if a corner is off by `pixels`, or else by `MOVED_IOU`."""
        wanted, got = self.pairs
        shift = np.abs(wanted[:, BOX] - got[:, BOX]).max(1, initial=0)
        apart = (overlap(wanted, got, self.columns) < MOVED_IOU) & ((shift > 1) | self.columns.angle)
        moved = apart if pixels is None else shift > pixels
        tests = [wanted[:, CLASS] != got[:, CLASS], moved, np.abs(wanted[:, SCORE] - got[:, SCORE]) > score]
        tests.append((self.fits < MOVED_IOU) & (pixels is None and self.columns.keypoints > 0))
        return np.select(tests, ["reclassified", "moved", "rescored", "reshaped"], "kept").tolist()

    def agreement(self, threshold: float) -> Agreement:
        """Each box weighs its score. A pair costs its change of score and the share of the box that no longer fits."""
        wanted, got = self.pairs
        high, low = np.maximum(wanted[:, SCORE], got[:, SCORE]), np.minimum(wanted[:, SCORE], got[:, SCORE])
        alone = np.concatenate([self.lost[:, SCORE], self.new[:, SCORE]]).astype(np.float64)
        alone = np.clip(np.nan_to_num(alone, nan=1.0, neginf=1.0), 0, 1)
        paired = np.where(wanted[:, CLASS] == got[:, CLASS], high - low * self.fits, _faded(high, threshold))
        counts = Counter[str](self.changes()) + Counter(lost=len(self.lost), new=len(self.new))
        cost = paired.sum(dtype=np.float64) + _faded(alone, threshold).sum()
        return Agreement(cost=float(cost), weight=float(high.sum(dtype=np.float64) + alone.sum()), counts=dict(counts))


def _faded(scores: Array, threshold: float) -> Array:
    return np.minimum(scores, _FADE * np.abs(scores - threshold))


def match(reference: Array, actual: Array, *, columns: Columns = PLAIN) -> Matches:
    """Pair the rows that show the same object: the same class first, then the closest box and score.

    A row with a NaN or an infinity pairs with nothing.
    """
    given = reference, actual
    reference, actual = (long_side_first(rows, columns) for rows in given)
    partner = _twins(reference, actual) if len(reference) * len(actual) > _BLOCK else {}
    taken = set(partner.values())
    free_left, free_right = (np.asarray(np.isfinite(rows).all(1)) for rows in (reference, actual))
    free_left[list(partner)] = free_right[list(taken)] = False
    left, right, affinity = _candidates(reference, actual, np.flatnonzero(free_left), np.flatnonzero(free_right))
    order = np.argsort(-affinity, kind="stable")
    for start in range(0, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        for i, j in zip(left[block].tolist(), right[block].tolist(), strict=True):
            if i not in partner and j not in taken:
                partner[i] = j
                taken.add(j)
    rows = sorted(partner)
    return Matches(*given, np.array(rows, np.intp), np.array([partner[i] for i in rows], np.intp), columns)


def _twins(reference: Array, actual: Array) -> dict[int, int]:
    """Equal rows, in order. The search would find them too, but to it each row of padding overlaps every other."""
    waiting: dict[tuple[float, ...], deque[int]] = defaultdict(deque)
    for j in np.flatnonzero(np.isfinite(actual).all(1)).tolist():
        waiting[tuple(actual[j, BASIC].tolist())].append(j)
    usable = np.flatnonzero(np.isfinite(reference).all(1)).tolist()
    return {i: equal.popleft() for i in usable if (equal := waiting.get(tuple(reference[i, BASIC].tolist())))}


def _candidates(reference: Array, actual: Array, usable_left: Array, usable_right: Array) -> tuple[Array, Array, Array]:
    """Every pair that could be one object, found in blocks so that memory does not grow with the square."""
    found, count = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))], 0
    others = actual[usable_right, BASIC]
    step = max(1, _BLOCK // max(len(others), 1))
    for start in range(0, len(usable_left), step):
        block = usable_left[start : start + step]
        rows = reference[block, None, BASIC]
        with np.errstate(over="ignore", invalid="ignore"):
            shared = iou(rows, others)
        near = np.ones(shared.shape, bool)  # Tiny and empty boxes have no useful IoU.
        for corner in range(4):
            near &= np.abs(rows[..., corner] - others[:, corner]) <= 1
        i, j = np.nonzero((shared >= SAME_OBJECT_IOU) | near)
        if (count := count + len(i)) > MAX_OVERLAPS:
            raise InputError(f"more than {MAX_OVERLAPS:,} pairs of detections overlap; raise the score threshold")
        a, b = rows[i, 0].astype(np.float64), others[j].astype(np.float64)
        shift = np.abs(a[:, BOX] - b[:, BOX]).max(1, initial=0)
        affinity = 2.0 * (a[:, CLASS] == b[:, CLASS]) + iou(a, b) - np.abs(a[:, SCORE] - b[:, SCORE]) / 2 - 1e-6 * shift
        found.append((block[i], usable_right[j], affinity))
    left, right, affinity = (np.concatenate(column) for column in zip(*found, strict=True))
    return left, right, affinity


def describe(counts: dict[str, int]) -> str:
    """Such as `38 kept, 2 moved, 14 lost`."""
    order = ["kept", "moved", "rescored", "reshaped", "reclassified", "lost", "new"]
    names = [*order, *(name for name in counts if name not in order)]
    return ", ".join(f"{counts[name]:,} {name}" for name in names if counts.get(name)) or "nothing on either side"
