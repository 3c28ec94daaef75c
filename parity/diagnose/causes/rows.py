"""Explaining the rows that come out of decode, NMS and restore, or out of any run of them.

First each row is traced to the candidate that it was made from, which settles how values are computed. Then the rule
that chose those candidates is fitted. Faults of the two kinds therefore do not hide each other.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from parity.compare.overlaps import long_side_first
from parity.core.detections import AFTER_BOX, BASIC_WIDTH, BOTTOM_RIGHT, BOX, CLASS, SCORE, TOP_LEFT
from parity.core.tensors import Array, first
from parity.diagnose.causes import decode
from parity.diagnose.causes.anchors import fitted_boxings
from parity.diagnose.causes.base import Cause, Observation, distinct, dtype_cause, stale_cause
from parity.diagnose.causes.decode import RIGHT_BOXES, RIGHT_SCORES, STRAIGHT, Outputs, Scores, Walk, Way
from parity.diagnose.causes.formats import LEFT_OFFSETS, MISREADS, Misread
from parity.diagnose.causes.nms import Choice, Selection
from parity.diagnose.causes.pool import IDENTICAL, Pool, Slack, Twins, find_twins, leeway
from parity.diagnose.causes.restore import Inverse, inverses, right_inverses
from parity.stages.nms import Nms, by_score

_TRIED_FIRST = 12
_MOST_TRACED = 4
_BOX_STAGES = ("decode", "nms", "restore")


@dataclass(frozen=True)
class _Values:
    """How each row's values are computed."""

    walk: Walk = STRAIGHT
    scoring: Way[Scores] = RIGHT_SCORES
    boxing: Way[Array] = RIGHT_BOXES
    misread: Misread | None = None
    last: bool = False
    """The boxes are misread after they are restored."""


class _Image:
    def __init__(self, seen: Observation, rows: Array, span: Sequence[str], slack: Slack) -> None:
        nms = seen.pipeline.stages[Nms.name]
        assert isinstance(nms, Nms)
        self.seen, self.span, self.slack, self.nms = seen, span, slack, nms
        self.rows = by_score(self._boxes(rows))
        self.lowest = float(np.nan_to_num(self.rows[:, SCORE]).min(initial=np.inf))

    def _boxes(self, rows: Array) -> Array:
        """The columns that NMS reads."""
        return rows[:, : BASIC_WIDTH + self.nms.columns.angle].astype(np.float32)

    def _twins(self, rows: Array, pool: Pool, own: Array, gain: float = 1.0) -> Twins | None:
        rows, candidates = (long_side_first(side, self.nms.columns) for side in (rows, pool.rows))
        return find_twins(rows, replace(pool, rows=candidates), own, self.slack, gain)

    @cached_property
    def outputs(self) -> Outputs:
        return Outputs.of(self.seen)

    def pool(self, values: _Values) -> Pool:
        if "decode" in self.span:
            return self.outputs(values.walk).pool(values.scoring, values.boxing, self.lowest, self.slack)
        return Pool(self._boxes(first(self.seen.given["decode" if "nms" in self.span else "nms"])))

    def trace(
        self, values: _Values, count: int | None = None, strict: bool = False
    ) -> tuple[Twins, tuple[Cause, ...]] | None:
        """The candidates behind the best `count` rows, and what is wrong with the way back to the source."""
        rows, pool = self.rows[:count], self.pool(values)
        if self.slack and Nms.name in self.span and len(np.unique(rows, axis=0)) < len(rows) and not strict:
            return None  # Under noise, a row's copy would pass for its neighbour.
        if count and len(rows):
            pool = pool.only(np.flatnonzero(pool.rows[:, SCORE] >= rows[-1, SCORE] - self.slack.widest))
        if values.misread and not values.last:
            pool = pool.with_boxes(values.misread.apply(pool.rows))
        if "restore" not in self.span:
            twins = self._twins(rows, pool, leeway(rows))
            return (twins, ()) if twins else None
        for inverse in (
            right_inverses(self.seen) if strict or values.last else inverses(self.seen, pool, rows, self.slack)
        ):
            boxes = values.misread.apply(inverse(pool.rows)) if values.misread and values.last else inverse(pool.rows)
            gain = float(inverse.gain.min())
            if twins := self._twins(rows, pool.with_boxes(boxes), inverse.leeway(rows), gain):
                return twins, inverse.causes
        return None

    def has_scores(self, values: _Values) -> bool:
        rows, pool = self.rows[:_TRIED_FIRST], self.pool(values)
        pool = pool.only(np.flatnonzero(pool.rows[:, SCORE] >= rows[:, SCORE].min(initial=np.inf) - self.slack.widest))
        return bool(np.isfinite(pool.alike(rows, self.slack.widest)).any(1).all())

    def unrestored(self) -> Array:
        """Its rows in network pixels, less any that were clipped."""
        if "restore" not in self.span:
            return self.rows
        inverse: Inverse = right_inverses(self.seen)[0]
        assert inverse.limit is not None
        rows = self.rows[((self.rows[:, BOX] > 0) & (self.rows[:, BOX] < inverse.limit - 1)).all(1)]
        return np.column_stack([rows[:, BOX] * inverse.gain + inverse.offset, rows[:, AFTER_BOX]])


def _selection(images: Sequence[_Image], values: _Values, twins: Sequence[Twins], misread: bool = False) -> Selection:
    span, choices = images[0].span, []
    for image, found in zip(images, twins, strict=True):
        pool = image.pool(values)
        pool = pool.with_boxes(values.misread.apply(pool.rows)) if misread and values.misread else pool
        choices.append(Choice.of(pool, found, image.rows))
    nms = images[0].nms
    stage = next(name for name in span if name in _BOX_STAGES)
    return Selection(choices, nms.settings if Nms.name in span else None, images[0].slack, stage, nms.columns)


def agrees(seen: Observation, span: Sequence[str], slack: Slack) -> bool:
    """Whether correct code for the stages of `span` could have made these rows."""
    with np.errstate(all="ignore"):
        image = _Image(seen, first(seen.actual), span, slack)
        found = image.trace(_Values(), strict=True)
        return found is not None and _selection([image], _Values(), [found[0]]).is_right()


def is_traceable(seen: Observation, span: Sequence[str], slack: Slack) -> bool:
    """Whether each row is a right candidate, whatever rule chose them."""
    with np.errstate(all="ignore"):
        return _Image(seen, first(seen.actual), span, slack).trace(_Values(), strict=True) is not None


def is_noiseless(seen: Sequence[Observation], span: Sequence[str], slack: Slack) -> bool:
    """Whether the best scores of every image are the reference's own, to float32's rounding."""
    found: list[bool] = []
    with np.errstate(all="ignore"):
        for image in (_Image(one, first(one.actual), span, slack) for one in seen):
            gaps = image.pool(_Values()).alike(image.rows[:_TRIED_FIRST], IDENTICAL)
            found += [bool(np.isfinite(row).any()) for row in gaps]
    return len(found) > 2 and all(found)


def explain_rows(seen: Sequence[Observation], span: Sequence[str], slack: Slack) -> list[Cause] | None:
    """The causes that reproduce every image's rows, the wrong ones first in `seen`; `None` if no rows can be traced."""
    with np.errstate(all="ignore"):
        for read, causes in _readings(seen, span[-1]):
            found = _explain([_Image(one, read(one), span, slack) for one in seen])
            if found is not None:
                return distinct([*found, *causes])
    return None


def _readings(seen: Sequence[Observation], stage: str) -> Iterator[tuple[Callable[[Observation], Array], list[Cause]]]:
    """The rows as they are stored, then with each mix-up of the buffer undone."""

    def fresh(one: Observation) -> Array:
        rows, old = first(one.actual), {row.tobytes() for row in first(one.previous)} if one.previous else set()
        return rows[[row.tobytes() not in old for row in rows]] if len(rows) else rows

    def halves(one: Observation) -> Array:
        rows = np.ascontiguousarray(first(one.actual))
        return rows.reshape(-1).view(np.float16)[: rows.size].reshape(rows.shape)

    dtype = first(seen[0].actual).dtype
    if dtype.kind in "iu" and dtype.itemsize == 2:
        yield halves, [dtype_cause(stage, f"float16 saved as {dtype.name}")]
    yield lambda one: first(one.actual), []
    if any(len(fresh(one)) < len(first(one.actual)) for one in seen):
        yield fresh, [stale_cause(stage, "it holds rows that are left from the image before")]
    if dtype == np.float32:
        yield halves, [dtype_cause(stage, "float16 read as float32")]
    fix = "Write each row as x1, y1, x2, y2, score, class."
    for words, order in (("box, class, score", [0, 1, 2, 3, 5, 4]), ("class, score, box", [2, 3, 4, 5, 1, 0])):
        order += range(BASIC_WIDTH, first(seen[0].actual).shape[1])
        if all(first(one.actual).shape[1] == len(order) for one in seen) and all(
            (first(one.actual)[:, order[CLASS]] % 1 == 0).all() for one in seen
        ):
            cause = Cause(stage, "output-layout", f"the columns are {words}", fix)
            yield lambda one, order=order: first(one.actual)[:, order], [cause]  # type: ignore[misc]


def _guesses(images: Sequence[_Image], trial: _Image) -> Iterator[_Values]:
    span = trial.span
    misreads = [
        (None, False),
        *((one, last) for last in (True, False) for one in MISREADS if not last or "restore" in span),
        *((one, False) for one in LEFT_OFFSETS if Nms.name in span),
    ]
    if "decode" not in span:
        yield from (_Values(misread=misread, last=last) for misread, last in misreads)
        return
    head = trial.outputs.head
    scorings, boxings = list(decode.scorings(head)), list(decode.boxings(head))
    for walk in decode.walks(head):
        for scoring in scorings:
            values = _Values(walk, scoring)
            if trial.has_scores(values):
                yield from (replace(values, boxing=boxing) for boxing in boxings)
                yield from (replace(values, misread=one, last=last) for one, last in misreads[1:])
                rows = [(image.outputs(walk), image.unrestored()) for image in images[:8]]
                yield from (replace(values, boxing=boxing) for boxing in fitted_boxings(rows, scoring, trial.slack))
                for boxing in boxings[1:] if "restore" not in span else ():
                    yield from (replace(values, boxing=boxing, misread=one) for one in MISREADS)


def _explain(images: Sequence[_Image]) -> list[Cause] | None:
    span = images[0].span
    trial = max(images[:3], key=lambda image: min(len(image.rows), _TRIED_FIRST))
    if not any(len(image.rows) for image in images):
        return _explain_silence(images)
    answers: list[tuple[float, list[Cause]]] = []
    for values in _guesses(images, trial):
        own = [*values.walk.causes, *values.scoring.causes, *values.boxing.causes]
        if answers and len(own) + bool(values.misread) >= min(cost for cost, _ in answers):
            continue
        if not trial.trace(values, _TRIED_FIRST) or not (traced := _trace_all(images, values)):
            continue
        twins, restoring = traced
        # With slack, thousands of candidates hold a rough twin for anything. A right convention brings most close.
        if np.median(np.concatenate([found.gaps for found in twins])) > trial.slack.typical:
            continue
        for early in (True, False) if values.misread and not values.last and not values.misread.by_class else (False,):
            selection = _selection(images, values, twins, early)
            stage = selection.stage if early else span[-1] if values.last or Nms.name not in span else Nms.name
            causes = [*own, *([values.misread.cause(stage)] if values.misread else []), *restoring]
            chosen = selection.explain()
            # An inverse that is fitted anew on each image explains much, so a named convention is preferred to it.
            cost = len(causes) + 0.5 * bool(restoring) + (2.5 if chosen is None else len(chosen))
            answers.append((cost, causes + ([_unknown_choice(images, selection)] if chosen is None else chosen)))
        if len(answers) >= _MOST_TRACED or min(cost for cost, _ in answers) <= 1:
            break
    return min(answers, key=lambda answer: answer[0])[1] if answers else None


def _trace_all(images: Sequence[_Image], values: _Values) -> tuple[list[Twins], list[Cause]] | None:
    traced = []
    for image in images:
        if (found := image.trace(values)) is None:
            return None
        traced.append(found)
    return [twins for twins, _ in traced], distinct(chain(*(causes for _, causes in traced)))


def _unknown_choice(images: Sequence[_Image], selection: Selection) -> Cause:
    stage = Nms.name if selection.settings else selection.stage
    return Cause(stage, "unknown", "each box that it returns is a candidate, but no known rule chooses just those")


def _explain_silence(images: Sequence[_Image]) -> list[Cause] | None:
    """Nothing came out, which any stage can bring about. So a formula is named only if decode ran alone, and if it
    silences boxes too strong for any likely threshold."""
    span = images[0].span
    if "decode" not in span or max(i.pool(_Values()).rows[:, SCORE].max(initial=0) for i in images) < 0.6:
        return None
    for scoring in decode.scorings(images[0].outputs.head):
        pools = [image.pool(_Values(scoring=scoring)) for image in images]
        if not any((pool.rows[:, SCORE] > pool.threshold).any() for pool in pools):
            causes = [replace(one, message=f"nothing comes out, as when {one.message}") for one in scoring.causes]
            if len(span) == 1:
                return causes
            message = f"{causes[0].message}; but a fault anywhere from {span[0]} to {span[-1]} could do that too"
            fix = f"Dump {' and '.join(name for name in span[:-1] if name != Nms.name)} too, to narrow it down."
            return [Cause("decode", "unknown", message, fix, {"rivals": [causes[0].name]})]
    return None


def distance(seen: Observation, span: Sequence[str], slack: Slack) -> float:
    """How far the best rows are from any candidate of the network's outputs, whatever rule chose them."""
    with np.errstate(all="ignore"):
        image = _Image(seen, first(seen.actual), span, slack)
        rows, pool = np.nan_to_num(image.rows[:40]), image.pool(_Values())
        if not len(rows) or not len(pool.rows):
            return 0.3 * bool(len(rows))
        rows, candidates = (long_side_first(side, image.nms.columns) for side in (rows, pool.rows))
        pool = replace(pool, rows=candidates)
        gaps, apart = pool.alike(rows, 0.3), []
        for inverse in right_inverses(seen) if "restore" in span else [None]:
            boxes, own = (inverse(pool.rows), inverse.leeway(rows)) if inverse else (pool.rows[:, BOX], leeway(rows))
            excess = np.maximum(np.abs(rows[:, None, BOX] - boxes) - own[:, None], 0).max(2)
            sides = np.maximum(np.abs(rows[:, BOTTOM_RIGHT] - rows[:, TOP_LEFT]).max(1, keepdims=True), 8)
            apart.append(np.minimum((gaps + excess / sides / 2).min(1), 0.3).mean())
        # Scores that agree exactly are proof enough, even if another fault has moved the boxes.
        by_scores = 100 * np.minimum(gaps.min(1), 0.3).mean() if len(rows) > 1 else np.inf
        return float(min(*apart, by_scores))
