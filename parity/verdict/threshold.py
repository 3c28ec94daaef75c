"""What a deployment outputs at its own score threshold.

mAP and top-1 see only the order of the scores. A deployment whose scores are all too low keeps its mAP and finds
nothing. So the two sides' scores are paired by rank, in each class of each input, and their typical change is judged.
The same is done by size of object, since one dead level of a detector's head loses only one size.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from parity.accuracy.coco import SIZES
from parity.accuracy.metric import Metric, Predictions
from parity.core.tensors import Array

SOUND_SHIFT, NOISE = 0.65, 2.3
"""In logits. Sound INT8 moves the median of n scores by less than `SOUND_SHIFT + NOISE / sqrt(n)`."""

_SIZE_TOLERANCE = 0.65
"""Of that. Sizes are compared object by object, and sound INT8 changes them all alike."""
_INDEPENDENT = 5
"""The scores of one input move together, and count as this many at most."""
_FEWEST, _FEW_INPUTS, _FEW_GROUPS = 3, 4, 10
"""A class or size is judged on this many scores, from two inputs unless there are few. More groups allow more noise."""
_LOWEST_THRESHOLD = 0.1
_LOWEST, _HIGHEST = 0.025, 0.95
"""Beyond these, a logit changes much where the score changes little."""
_UNSEEN = 0.6
"""A missing result is taken to score this share of the lowest score that is kept."""

_FIX = "Look for a sigmoid or softmax applied twice, a wrong scale on the scores, or INT8 ranges that clip."
_FIX_FOR_A_SIZE = (
    "Check the level of the head that finds objects of this size: its outputs, their scale and its stride."
)


@dataclass(frozen=True)
class ScoreProblem:
    """The target's scores are too high or too low."""

    class_name: str | None
    """`None` if it is not one class's."""
    message: str
    fix: str
    expected: int
    actual: int
    """How many results the reference and the target have above the threshold."""
    shift: float
    """The median change of a score, in logits."""
    inputs: list[str]
    """Where it shows, clearest first."""


def score_problems(
    metric: Metric, reference: Mapping[str, Predictions], target: Mapping[str, Predictions]
) -> list[ScoreProblem]:
    """One problem for all classes together, else one for each class that is wrong, else for each size. Worst first.

    Both sides' predictions, by input, come from `metric.estimation_case()` or from a lower threshold.
    """
    threshold = max(metric.case.decode.score_threshold, _LOWEST_THRESHOLD)
    sides = {name: (reference[name], kept) for name, kept in target.items()}
    pairs = _Pairs(metric, threshold, {name: _by_rank(metric, threshold, *both) for name, both in sides.items()})
    if not len(pairs.groups):
        return []
    wrong, everything = pairs.wrong_groups(1.0), np.ones(len(pairs.groups), bool)
    # One common class, such as person, can move the median of all.
    others = pairs.shifts[pairs.groups != wrong[0]] if wrong else ()
    if pairs.excess(everything) > 1 and not (len(others) and abs(np.median(others)) < SOUND_SHIFT):
        return [pairs.problem(everything, "its scores")]
    lowest = max(metric.lowest_score, _LOWEST_THRESHOLD)
    sizes = _Pairs(metric, threshold, {name: metric.scores_by_size(*both, lowest) for name, both in sides.items()})
    by_size = [
        sizes.problem(sizes.groups == size, f"its scores for {SIZES[size]} objects", fix=_FIX_FOR_A_SIZE)
        for size in sizes.wrong_groups(_SIZE_TOLERANCE)
        # A score that seems to rise may be a neighbour's.
        if np.median(sizes.shifts[sizes.groups == size]) < 0
    ]
    names = metric.names
    by_class = [pairs.problem(pairs.groups == one, _scores_of(names[one]), names[one]) for one in wrong]
    # A class may be mostly of one size, and a size mostly of one class. The cause is the one that shifts more.
    return by_size if by_size and (not by_class or abs(by_size[0].shift) > 1.2 * abs(by_class[0].shift)) else by_class


def _scores_of(class_name: str) -> str:
    return f"its scores for class {class_name.removeprefix('class ')}"


def _by_rank(metric: Metric, threshold: float, reference: Predictions, target: Predictions) -> Array:
    """Rows of class and both sides' scores, for the pairs of which either is above `threshold`."""
    sides, tables = (metric.confidences(reference), metric.confidences(target)), [np.empty((0, 3))]
    for label in np.unique(np.concatenate([rows[rows[:, 1] > threshold, 0] for rows in sides])):
        ranked = [np.sort(rows[rows[:, 0] == label, 1])[::-1] for rows in sides]
        table = np.zeros((max(int((scores > threshold).sum()) for scores in ranked), 3))
        table[:, 0] = label
        for column, scores in enumerate(ranked, 1):
            table[: len(scores), column] = scores[: len(table)]
        tables.append(table)
    return np.concatenate(tables)


class _Pairs:
    """From each input's rows of a group, the reference's score and the target's. A missing result scores 0."""

    def __init__(self, metric: Metric, threshold: float, tables: Mapping[str, Array]) -> None:
        self._names, self._unit, self._threshold = list(tables), metric.pipeline.unit, threshold
        self._lowest = max(metric.lowest_score, _LOWEST)
        self._inputs = np.arange(len(tables)).repeat([len(table) for table in tables.values()])
        self.groups, self._expected, self._actual = np.concatenate([np.empty((0, 3)), *tables.values()]).T
        scores = np.clip([self._expected, self._actual], max(_UNSEEN * metric.lowest_score, _LOWEST), _HIGHEST)
        self.shifts = np.diff(np.log(scores / (1 - scores)), axis=0)[0]

    def excess(self, rows: Array, groups: int = 1) -> float:
        """The median shift of these rows, as a multiple of what sound INT8 may give to the worst of so many groups."""
        count = np.minimum(np.bincount(self._inputs[rows]), _INDEPENDENT).sum()
        noise = NOISE * math.sqrt(max(math.log(groups, _FEW_GROUPS), 1) / count)
        return abs(float(np.median(self.shifts[rows]))) / (SOUND_SHIFT + noise)

    def wrong_groups(self, tolerance: float) -> list[int]:
        """Sound INT8 now and then all but loses an object, or a few that are alike in one input."""
        groups, excesses = np.unique(self.groups), {}
        for group in groups:
            rows = self.groups == group
            if rows.sum() >= _FEWEST and (len(set(self._inputs[rows])) > 1 or len(self._names) <= _FEW_INPUTS):
                excesses[int(group)] = self.excess(rows, len(groups))
        return sorted((group for group in excesses if excesses[group] > tolerance), key=lambda group: -excesses[group])

    def problem(self, rows: Array, subject: str, class_name: str | None = None, fix: str = _FIX) -> ScoreProblem:
        sides, shift = (self._expected[rows], self._actual[rows]), float(np.median(self.shifts[rows]))
        expected, actual = (int((scores > self._threshold).sum()) for scores in sides)
        was, now = (f"{one:.2f}" if one > self._lowest else f"under {self._lowest:g}" for one in map(np.median, sides))
        message = (
            f"{subject} are too {'low' if shift < 0 else 'high'}: above the threshold of "
            f"{self._threshold:g} it has {actual:,} {self._unit} where the reference has {expected:,}, and a typical "
            f"score is {now} where the reference's is {was}"
        )
        changes = np.bincount(self._inputs[rows], np.abs(self.shifts[rows]))
        clearest = [self._names[index] for index in np.argsort(-changes, kind="stable") if changes[index]]
        return ScoreProblem(class_name, message, fix, expected, actual, shift, clearest)
