"""Which rule chose the returned boxes among the candidates: thresholds, a cap, and the kind of overlap.

Greedy NMS gives a set exactly when no two of its boxes overlap past the threshold and a stronger one of them overlaps
each other candidate past it. So each rule has a range of thresholds that fit, found without any search, and ties and
noise cannot set off a chain of differences.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from parity.compare.detections import iou
from parity.compare.overlaps import prob_iou
from parity.core.case import NmsSettings
from parity.core.detections import (
    ANGLE,
    BOTTOM_RIGHT,
    CLASS,
    EXTRAS,
    PLAIN,
    SCORE,
    TOP_LEFT,
    X1,
    X2,
    Y1,
    Y2,
    Columns,
    centre_and_size,
)
from parity.core.tensors import Array
from parity.diagnose.causes import odds, offsets
from parity.diagnose.causes.base import Cause
from parity.diagnose.causes.formats import MISREADS
from parity.diagnose.causes.odds import Rule
from parity.diagnose.causes.pool import Pool, Slack, Twins
from parity.stages.boxes import SCORE_TOLERANCE
from parity.stages.nms import IOU_TOLERANCE, Nms

_MOST_KEPT = 3000
_AS_RECT = "corners are read as left, top and size"
_EXACT = 3e-5
"""Scores that agree this well came from the same input in FP32."""


@dataclass(frozen=True)
class Choice:
    """One image's candidates, and those that came out."""

    pool: Pool
    kept: Array
    dropped: Array
    """Indices into the pool."""
    ranks: Array
    """Of the dropped ones, by score."""
    noise: float
    """The largest change of a score, as it would be for a score of 0.5."""

    @classmethod
    def of(cls, pool: Pool, twins: Twins, rows: Array) -> "Choice":
        kept = np.column_stack([pool.rows[twins.index, :CLASS], rows[:, CLASS], pool.rows[twins.index, EXTRAS]])
        absent = np.ones(len(pool.rows), bool) if pool.optional is None else ~pool.optional
        absent[twins.index] = False
        ranks = np.argsort(np.argsort(-pool.rows[:, SCORE], kind="stable"))
        steepness = np.clip(4 * kept[:, SCORE] * (1 - kept[:, SCORE]), 0.3, 1)
        noise = float((twins.gaps / steepness).max()) if len(rows) else np.inf
        return cls(pool, kept, np.flatnonzero(absent), ranks[absent], noise)

    @property
    def weakest(self) -> float:
        return float(self.kept[:, SCORE].min(initial=np.inf))


def _overlap(a: Array, b: Array, plus: float = 0, clamp: bool = True, smaller: bool = False) -> Array:
    sides = (
        np.minimum(a[..., BOTTOM_RIGHT], b[..., BOTTOM_RIGHT]) - np.maximum(a[..., TOP_LEFT], b[..., TOP_LEFT]) + plus
    )
    sides = np.maximum(sides, 0) if clamp else sides
    shared = sides[..., X1] * sides[..., Y1]
    areas = [(x[..., X2] - x[..., X1] + plus) * (x[..., Y2] - x[..., Y1] + plus) for x in (a, b)]
    return np.nan_to_num(shared / (np.minimum(*areas) if smaller else areas[0] + areas[1] - shared))


class _Measure(NamedTuple):
    overlap: Callable[[Array, Array], Array]
    causes: tuple[Cause, ...] = ()
    odds: float = 1.0
    """Against the right one. These are estimates, and only their rough sizes matter."""
    across: bool = False
    """It keeps classes apart by itself, so all boxes are compared."""


def _polygon_iou(a: Array, b: Array) -> Array:
    """The exact overlap of oriented boxes, `[N,1]` against `[M]`."""
    shapes = [
        [
            (centre, size, math.degrees(angle))
            for centre, size, angle in zip(
                *(part.tolist() for part in (*centre_and_size(rows), rows[:, ANGLE])), strict=True
            )
        ]
        for rows in (a[:, 0], b)
    ]
    found = np.zeros((len(a), len(b)))
    for i, j in zip(*np.nonzero(prob_iou(a, b) > 0.05), strict=True):
        _, points = cv2.rotatedRectangleIntersection(one := shapes[0][i], other := shapes[1][j])
        shared = 0.0 if points is None else cv2.contourArea(cv2.convexHull(points))
        found[i, j] = shared / max(math.prod(one[1]) + math.prod(other[1]) - shared, 1e-30)
    return found


def _oriented_measures() -> Iterator[_Measure]:
    yield _Measure(prob_iou)
    fix = "Measure the overlap by ProbIoU, as Ultralytics does: one minus the Hellinger distance of two Gaussians."
    for words, overlap in (("ignores the angle", iou), ("is that of the exact polygons", _polygon_iou)):
        yield _Measure(overlap, (Cause(Nms.name, "iou-formula", f"the overlap {words}", fix),), 0.2)


def _measures() -> Iterator[_Measure]:
    fix = "Use max(0, width) * max(0, height) for the intersection, divide by the union, and add 1 to no side."
    plus, unclamped = (
        "the IoU adds 1 to each width and height",
        "the overlap is not clamped at 0, so far diagonal boxes suppress",
    )
    yield _Measure(iou)
    for words, options, likely in (
        (unclamped, {"clamp": False}, 0.03),
        (plus, {"plus": 1}, 0.04),
        (f"{plus}, and {unclamped}", {"plus": 1, "clamp": False}, 0.003),
        ("the overlap is divided by the smaller box, not by the union", {"smaller": True}, 0.003),
    ):
        yield _Measure(partial(_overlap, **options), (Cause(Nms.name, "iou-formula", words, fix),), likely)
    for misread in MISREADS[:6]:

        def overlap(a: Array, b: Array, apply: Callable[[Array], Array] = misread.apply) -> Array:
            return _overlap(apply(a[:, 0])[:, None], apply(b))

        # cv::dnn::NMSBoxes takes left, top and size, and is often given corners.
        likely = 0.009 if misread.words.endswith(_AS_RECT) else 0.001
        yield _Measure(overlap, (misread.cause(Nms.name, "in the overlap, "),), likely)
    for words, boxes, likely in offsets.mistakes():

        def apart(a: Array, b: Array, boxes: Callable[[Array], Array] = boxes) -> Array:
            return _overlap(boxes(a), boxes(b))

        yield _Measure(apart, (offsets.offset_cause(Nms.name, words),), likely, across=True)


class _Tail(NamedTuple):
    """A reason for the weakest candidates' absence."""

    excused: list[Array]
    causes: tuple[Cause, ...] = ()
    odds: float = 1.0


class Selection:
    """`settings` is `None` if no NMS lies between the pool and the rows. `stage` is where the pool was taken in."""

    def __init__(
        self,
        choices: Sequence[Choice],
        settings: NmsSettings | None,
        slack: Slack,
        stage: str,
        columns: Columns = PLAIN,
    ) -> None:
        self.oriented = columns.angle
        self.choices, self.settings, self.stage = choices, settings, stage
        noise = max((choice.noise for choice in choices if len(choice.kept)), default=slack.score)
        self.hair, self.iou_hair = SCORE_TOLERANCE, IOU_TOLERANCE
        if noise > _EXACT and slack:
            self.hair += min(slack.score + 3 * noise, slack.widest)
            self.iou_hair += 0.02 + min(3 * noise, 2 * slack.share, 0.16)
        elif noise > _EXACT:  # Halves, whose boxes are rounded too.
            self.iou_hair += 0.01
        elif slack:
            self.hair += 1e-4

    def is_right(self) -> bool:
        tail = next(self._tails(), None)
        if tail is None or tail.causes:
            return False
        if self.settings is None:
            return all(excused.all() for excused in tail.excused)
        low, high = self._range(
            self._overlaps(prob_iou if self.oriented else iou, self.settings.class_agnostic, tail), tail
        )
        return low <= self.settings.iou_threshold < high

    def explain(self) -> list[Cause] | None:
        """The likeliest causes under which exactly these boxes come out; `None` if there are none."""
        if self.is_right():
            return []
        if not any(len(choice.kept) for choice in self.choices):  # Too many faults give nothing at all.
            return None
        tails = list(self._tails())
        if self.settings is None:
            rules = [
                Rule(tail.causes, self._odds(tail, [np.ones_like(out) for out in tail.excused]))
                for tail in tails
                if all(excused.all() for excused in tail.excused)
            ]
        else:
            rules = _with_lookalike(list(self._rules(self.settings, tails)))
        boxes = sum(len(choice.kept) for choice in self.choices)
        return odds.likeliest(rules, Nms.name if self.settings else self.stage, boxes)

    def _rules(self, settings: NmsSettings, tails: list[_Tail]) -> Iterator[Rule]:
        agnostic, wanted = settings.class_agnostic, settings.iou_threshold
        if not tails[0].causes and all(excused.all() for excused in tails[0].excused):
            fix = "Check that NMS runs, that its IoU is no integer division, and that the union leaves out the overlap."
            yield Rule((Cause(Nms.name, "unknown", "nothing is suppressed", fix, {"rivals": []}),), 0.05)
        words = "boxes suppress only their own class" if agnostic else "boxes of different classes suppress each other"
        fix = "Compare boxes whatever their class." if agnostic else "Compare only boxes of the same class."
        mixed, best = (Cause(Nms.name, "class-agnostic", words, fix),), 0.0
        for measure, other in product(_oriented_measures() if self.oriented else _measures(), (False, True)):
            prior, rare = measure.odds * (0.1 if other else 1), measure.odds < odds.RARE
            if prior < best / 100 or (measure.across and (other or agnostic)):
                continue
            overlaps = self._overlaps(measure.overlap, measure.across or agnostic != other, tails[0])
            for tail in tails:
                low, high = self._range(overlaps, tail)
                # No threshold suppresses boxes that lie apart.
                if max(low, 0) >= min(high, 1.01) or high <= self.iou_hair:
                    continue
                causes, fits = (*tail.causes, *measure.causes, *mixed * other), low <= wanted < high
                likely = prior * self._odds(tail, [most <= (wanted if fits else low) for _, most in overlaps])
                if not fits:
                    share = odds.iou_threshold(low, high)
                    # A rare overlap with a free threshold, and classes mixed too, fits nearly any set by chance.
                    if (rare or measure.across) and (other or share < odds.RARE / 2):
                        continue
                    causes, likely = (*causes, _threshold_cause(max(low, 0), min(high, 1), wanted)), likely * share
                best = max(best, likely)
                yield Rule(causes, likely, rare)

    def _odds(self, tail: _Tail, unsuppressed: list[Array]) -> float:
        """A score threshold lies between the weakest box that is kept and the next that nothing else removes."""
        if not any(cause.name == "score-threshold" for cause in tail.causes):
            return tail.odds
        weakest = min(choice.weakest for choice in self.choices)
        free = np.concatenate(
            [c.pool.rows[c.dropped[own], SCORE] for c, own in zip(self.choices, unsuppressed, strict=True)]
        )
        low = free[free < weakest].max(initial=0)
        return tail.odds * odds.score_threshold(low - self.hair, weakest + self.hair)

    def _overlaps(
        self, overlap: Callable[[Array, Array], Array], agnostic: bool, tail: _Tail
    ) -> list[tuple[float, Array]]:
        """For each image: the most that two kept boxes overlap, and the most that each dropped box is overlapped."""
        found = []
        for choice, excused in zip(self.choices, tail.excused, strict=True):
            kept, most = choice.kept, np.full(len(choice.dropped), np.inf)
            if len(kept) > _MOST_KEPT:
                return [(np.inf, most) for _ in self.choices]
            among = np.where(agnostic | (kept[:, None, CLASS] == kept[:, CLASS]), overlap(kept[:, None], kept), -1)
            index = choice.dropped[~excused]
            rows = choice.pool.rows[index]
            rivals = kept[:, SCORE] >= rows[:, SCORE, None] - self.hair
            if not agnostic:
                rivals &= np.isfinite(choice.pool.score_as(index[:, None], kept[:, CLASS], self.hair))
            most[~excused] = np.where(rivals, overlap(rows[:, None], kept), -1).max(1, initial=-1)
            if self.oriented and overlap is prob_iou:  # Ultralytics lets a suppressed box suppress others too.
                most[~excused] = np.maximum(most[~excused], self._among_dropped(rows, agnostic))
            found.append((float(np.triu(among + 1, 1).max(initial=0)) - 1, most))
        return found

    def _among_dropped(self, rows: Array, agnostic: bool) -> Array:
        most, others = np.full(len(rows), -1.0), np.argsort(-rows[:, SCORE])[:_MOST_KEPT]
        for own in np.array_split(np.arange(len(rows)), len(rows) // 256 + 1):
            rivals = (rows[others, SCORE] >= rows[own, SCORE, None] - self.hair) & (others != own[:, None])
            rivals &= agnostic | (rows[others, CLASS] == rows[own, CLASS, None])
            most[own] = np.where(rivals, prob_iou(rows[own, None], rows[others]), -1).max(1, initial=-1)
        return most

    def _range(self, overlaps: list[tuple[float, Array]], tail: _Tail) -> tuple[float, float]:
        low = max(among for among, _ in overlaps)
        if low == np.inf:
            return low, low
        high = min(most[~out].min(initial=np.inf) for (_, most), out in zip(overlaps, tail.excused, strict=True))
        return low - self.iou_hair, float(high) + self.iou_hair

    def _tails(self) -> Iterator[_Tail]:
        """The first is the plainest, and each later one excuses more."""
        choices, wanted = self.choices, self.choices[0].pool.threshold
        scores = [choice.pool.rows[choice.dropped, SCORE] for choice in choices]
        weakest, most = min(choice.weakest for choice in choices), max(len(choice.kept) for choice in choices)
        limit = self.settings.max_detections if self.settings else np.inf

        def under(threshold: float) -> list[Array]:
            return [row <= threshold + self.hair for row in scores]

        def capped(cap: float) -> list[Array]:
            pairs = zip(choices, scores, strict=True)
            return [(row <= choice.weakest + self.hair) & (len(choice.kept) >= cap) for choice, row in pairs]

        raised = _Tail(under(weakest), (_score_cause(self.stage, weakest, wanted),), 0.2 if wanted is None else 1.0)
        lowered = wanted is not None and weakest < wanted - self.hair
        floors = [raised] if lowered else [_Tail(under(-np.inf if wanted is None else wanted)), raised]
        stage = Nms.name if self.settings else self.stage
        likely = odds.cap(most) * (1 if self.settings else 0.3)
        lower = _Tail(capped(most), (_cap_cause(stage, f"at most {most} boxes are kept", most, limit),), likely)
        caps = [_Tail(capped(limit)), lower]
        if most > limit:
            caps = [lower._replace(causes=(_cap_cause(stage, f"up to {most} boxes are kept", most, limit),))]
        elif self.settings:
            best = max(int((c.pool.rows[:, SCORE] >= c.weakest).sum()) for c in choices)
            cause = _cap_cause(stage, f"only about the {best} best candidates are looked at", best, limit)
            caps.append(_Tail([choice.ranks >= best for choice in choices], (cause,), odds.cap(best) / 10))
        repeated = sum(len(choice.kept) == most for choice in choices) > 1
        for floor, cap in product(floors, caps):
            if floor.causes and cap.causes and not lowered and not (repeated and cap is lower) and most <= limit:
                continue  # A cap for one image and a threshold for the others would fit any loss of weak boxes.
            excused = [a | b for a, b in zip(floor.excused, cap.excused, strict=True)]
            yield _Tail(excused, floor.causes + cap.causes, floor.odds * cap.odds)


def _with_lookalike(rules: list[Rule]) -> list[Rule]:
    """Corners that are read as a rectangle overlap more, as under a lower threshold. If both fit, neither is named."""
    lone = [rule for rule in rules if len(rule.causes) == 1]
    rival = max((rule.odds for rule in lone if rule.causes[0].name == "iou-threshold"), default=0)
    return [
        rule._replace(odds=max(rule.odds, rival / 2)) if rule in lone and _AS_RECT in rule.causes[0].message else rule
        for rule in rules
    ]


def _score_cause(stage: str, weakest: float, wanted: float | None) -> Cause:
    expects = "this stage should not filter by score" if wanted is None else f"the threshold should be {wanted:g}"
    fix = "Filter by score in decode alone." if wanted is None else f"Keep scores above {wanted:g}"
    fix += "" if wanted is None else ", or set score_threshold under [decode] to yours."
    message = f"scores are kept down to {weakest:.3f}, where {expects}"
    return Cause(stage, "score-threshold", message, fix, {"threshold": weakest})


def _cap_cause(stage: str, words: str, cap: int, limit: float) -> Cause:
    if limit == np.inf:
        return Cause(stage, "max-detections", words, "Pass every candidate on to NMS.", {"cap": cap})
    fix = f"Keep the best {limit} after NMS, or set max_detections under [nms] to yours."
    return Cause(stage, "max-detections", f"{words}, where the limit should be {limit}", fix, {"cap": cap})


def _threshold_cause(low: float, high: float, wanted: float) -> Cause:
    message = f"the IoU threshold lies between {low:.2f} and {high:.2f}, where it should be {wanted:g}"
    fix = f"Suppress above an IoU of {wanted:g}, or set iou_threshold under [nms] to yours."
    if wanted >= 1:
        message = f"boxes are suppressed above an IoU between {low:.2f} and {high:.2f}, but this model needs no NMS"
        fix = "Remove the NMS, or set iou_threshold under [nms] to yours."
    return Cause(Nms.name, "iou-threshold", message, fix, {"range": [low, high]})
