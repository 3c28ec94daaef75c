"""What a deployment outputs at its own score threshold.

mAP and top-1 see only the order of the scores. A deployment whose scores are all too low keeps its mAP and finds
nothing. So the two sides' scores are paired by rank, in each class of each input, and their typical change is judged.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from parity.accuracy.metric import Metric, Predictions
from parity.core.tensors import Array

SOUND_SHIFT, NOISE = 0.5, 2.5
"""In logits. Sound INT8 moves the median of n scores by less than `SOUND_SHIFT + NOISE / sqrt(n)`."""

_INDEPENDENT = 5
"""The scores of one input move together, and count as this many at most."""
_LOWEST_THRESHOLD = 0.1
_LOWEST, _HIGHEST = 0.025, 0.95
"""Beyond these, a logit changes much where the score changes little."""


@dataclass(frozen=True)
class ScoreProblem:
    """The target's scores are too high or too low."""

    class_name: str | None
    """`None` if it holds for the classes together."""
    message: str
    fix: str
    expected: int
    actual: int
    """How many results the reference and the target have above the threshold."""
    inputs: list[str]
    """Where it shows, clearest first."""


def score_problems(
    metric: Metric, reference: Mapping[str, Predictions], target: Mapping[str, Predictions]
) -> list[ScoreProblem]:
    """One problem for all classes together, or else one for each class that is wrong, worst first.

    Both sides' predictions, by input or by view, come from `metric.estimation_case()` or from a lower threshold.
    """
    names, threshold = list(target), max(metric.case.decode.score_threshold, _LOWEST_THRESHOLD)
    tables = [_paired(metric, reference[name], target[name], threshold) for name in names]
    if not sum(map(len, tables)):
        return []
    inputs = np.arange(len(names)).repeat([len(table) for table in tables])
    labels, ours, theirs = np.concatenate(tables).T
    shifts = _logit(theirs) - _logit(ours)

    def excess(rows: Array) -> float:
        count = np.minimum(np.bincount(inputs[rows]), _INDEPENDENT).sum()
        return abs(float(np.median(shifts[rows]))) / (SOUND_SHIFT + NOISE / math.sqrt(count))

    def problem(class_name: str | None, rows: Array) -> ScoreProblem:
        expected, actual = (int((scores[rows] > threshold).sum()) for scores in (ours, theirs))
        lower = np.median(shifts[rows]) < 0
        whose = "its scores" if class_name is None else f"its scores for class {class_name}"
        message = (
            f"{whose} are too {'low' if lower else 'high'}: above the threshold of {threshold:g} it has {actual:,} "
            f"{metric.pipeline.unit} where the reference has {expected:,}, and a typical score is "
            f"{_score(theirs[rows], metric)} for {_score(ours[rows], metric)}"
        )
        fix = "Look for a sigmoid or softmax that is applied twice, or for a wrong scale on the scores."
        changes = np.bincount(inputs[rows], np.abs(shifts[rows]))
        clearest = [names[index] for index in np.argsort(-changes, kind="stable") if changes[index]]
        return ScoreProblem(class_name, message, fix, expected, actual, clearest)

    classes = {int(label): labels == label for label in np.unique(labels)}
    wrong = sorted((label for label in classes if excess(classes[label]) > 1), key=lambda one: -excess(classes[one]))
    everything = np.ones(len(labels), bool)
    others = labels != wrong[0] if wrong else everything
    # One common class, such as person, can move the median of all.
    if excess(everything) > 1 and not (wrong and others.any() and abs(np.median(shifts[others])) < SOUND_SHIFT):
        return [problem(None, everything)]
    class_names = metric.names
    return [problem(class_names[label], classes[label]) for label in wrong]


def _paired(metric: Metric, reference: Predictions, target: Predictions, threshold: float) -> Array:
    """Rows of class, the reference's score and the target's, for the pairs of which either is above `threshold`."""
    sides, floor, pairs = (metric.confidences(reference), metric.confidences(target)), _floor(metric), []
    for label in np.unique(np.concatenate([rows[rows[:, 1] > threshold, 0] for rows in sides])):
        ranked = [np.sort(rows[rows[:, 0] == label, 1])[::-1] for rows in sides]
        table = np.full((max(int((scores > threshold).sum()) for scores in ranked), 3), floor)
        table[:, 0] = label
        for column, scores in enumerate(ranked, 1):
            table[: len(scores), column] = np.maximum(scores[: len(table)], floor)
        pairs.append(table)
    return np.concatenate(pairs) if pairs else np.empty((0, 3))


def _floor(metric: Metric) -> float:
    """What a missing result is taken to score: the most that it could, unseen."""
    return max(metric.lowest_score, _LOWEST)


def _score(scores: Array, metric: Metric) -> str:
    typical = float(np.median(scores))
    return f"{typical:.2f}" if typical > _floor(metric) else f"under {_floor(metric):g}"


def _logit(scores: Array) -> Array:
    scores = np.minimum(scores, _HIGHEST)
    return np.log(scores / (1 - scores))
