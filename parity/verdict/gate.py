"""The gate's decision. docs/gate.md gives the rules and their reasons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from parity.accuracy.bootstrap import images_needed, margin
from parity.accuracy.metric import Metric, Predictions, Score, Scores
from parity.core.accuracy import Accuracy, Decision, Figure
from parity.core.case import Case
from parity.core.tensors import Array
from parity.core.words import plural

ENOUGH_IMAGES = 30
"""With fewer, a bootstrap's interval cannot be trusted to show a pass."""

FEWEST_IMAGES = 8
"""What will do for a target whose results are all but the reference's own."""

CLASS_LIMIT = 0.1
FEWEST_CLASS_IMAGES = 4

DEAD_SHARE = 0.1
"""A class is dead if the target keeps less than this share of what the reference sees of it, image by image."""

_NEAR = 0.1
"""A drop within this share of the limit could take any number of images to decide."""

_BORNE_OUT = 0.01
"""The reference's accuracy on a class at which the labels bear it out."""


@dataclass(frozen=True)
class DeadClass:
    name: str
    share: float
    images: list[str]
    """Where the reference sees it, clearest first."""


def dead_classes(
    metric: Metric, reference: Mapping[str, Predictions], target: Mapping[str, Predictions], scores: Scores
) -> list[DeadClass]:
    """It needs no labels, so it sees a class that is too rare for its accuracy to say anything."""
    seen, kept, peak = np.zeros((3, metric.classes))
    for name, right in reference.items():
        ours = metric.presence(right)
        seen += ours
        kept += np.minimum(ours, metric.presence(target[name]))
        peak = np.maximum(peak, ours)
    dead, names = [], metric.names
    for index in np.flatnonzero(kept < DEAD_SHARE * seen):
        right_by_labels = names[index] in scores.classes and scores.classes[names[index]].value >= _BORNE_OUT
        if peak[index] >= (metric.glimpsed if right_by_labels else metric.noticed):
            strengths = {name: metric.presence(right)[index] for name, right in reference.items()}
            images = sorted((name for name in strengths if strengths[name]), key=lambda name: -strengths[name])
            dead.append(DeadClass(names[index], kept[index] / seen[index], images))
    return dead


def unlabelled_scores(metric: Metric, drop_terms: Sequence[Array], weights: Array | None) -> tuple[Scores, Scores]:
    """The reference's and the target's agreement: 1 less the loss of accuracy that labels would be expected to show."""
    rows, lengths = np.concatenate(drop_terms), [len(part) for part in drop_terms]
    value, draws = 1 - metric.expected_drop(rows), None
    if weights is not None:
        columns = weights.T[: max(40, 2_000_000 // max(len(rows), 1))]
        draws = np.array([1 - metric.expected_drop(rows.repeat(column.repeat(lengths), 0)) for column in columns])
    return Scores({"agreement": Score(1.0, np.ones(1))}), Scores({"agreement": Score(value, draws)})


def decide(
    case: Case, reference: Scores, target: Scores, images: int, dead: Sequence[DeadClass], alike: bool, labelled: bool
) -> Accuracy:
    """`alike`: the two sides' results differ by less than the limit, even if every change were a loss."""
    gate, limit = case.gate, case.max_drop
    tail = (1 - gate.confidence) / 2
    figures = [_figure(name, reference.figures[name], score, images, tail) for name, score in target.figures.items()]
    failures = []
    doubts: list[tuple[int, str]] = []
    for figure in figures:
        figure.floor = gate.floors.get(figure.name)
        if figure.interval:
            figure.limit = limit
            figure.decision = _decision(figure, images, FEWEST_IMAGES if alike else ENOUGH_IMAGES)
        if figure.decision == "fail":
            failures.append(f"{_drop(figure)}, over the limit of {limit:g}")
        elif figure.decision == "undecided":
            doubts.append((_needed(figure, images, alike), _drop(figure)))
        if figure.floor is not None and figure.value < figure.floor:
            figure.decision = "fail"
            failures.append(f"{figure.name} is {figure.value:.4f}, under its floor of {figure.floor:g}")

    if dead:
        failures.append(f"{_which(dead)}: the target keeps {dead[0].share:.0%} of what the reference finds of it")
    classes = _classes(case, reference, target, {one.name for one in dead})
    if worse := [one for one in classes if one.decision == "fail" and one.name not in {one.name for one in dead}]:
        more = f", as do {len(worse) - 1} more" if len(worse) > 1 else ""
        failures.append(f"class {_drop(worse[0])}, over the limit of {worse[0].limit:g}{more}")

    head, needed = figures[0], None
    decision: Decision = "fail" if failures else "undecided" if doubts else "pass"
    if failures:
        summary = "; ".join(failures)
    elif doubts:
        needed, what = max(doubts)
        summary = f"too few images to tell: {what} on {images:,}, and the limit is {limit:g}; about {needed:,} would do"
        if any(one.decision == "undecided" and 0 <= limit - one.drop < _NEAR * limit for one in figures):
            summary += " at the least, since the drop lies so near the limit"
    else:
        summary = f"{_drop(head)}, within the limit of {limit:g}"
    return Accuracy(
        metric=head.name,
        map=head.value,
        reference_map=head.reference,
        drop=head.drop,
        interval=head.interval or (-1.0, 1.0),
        confidence=gate.confidence,
        limit=limit,
        decision=decision,
        summary=summary,
        labelled=labelled,
        images=images,
        images_needed=needed,
        figures=figures,
        sizes=[_figure(name, reference.sizes[name], score, images, tail) for name, score in target.sizes.items()],
        classes=classes,
    )


def _figure(name: str, reference: Score, target: Score, images: int, tail: float) -> Figure:
    drop = reference.value - target.value
    figure = Figure(name=name, value=target.value, reference=reference.value, drop=drop, count=target.count)
    if reference.draws is not None and target.draws is not None:
        half = margin(reference.draws - target.draws, images, tail)
        figure.interval = max(drop - half, -1.0), min(drop + half, 1.0)
    return figure


def _decision(figure: Figure, images: int, fewest: int) -> Decision:
    assert figure.interval and figure.limit is not None
    low, high = figure.interval
    if figure.drop > figure.limit and low > (0 if images >= ENOUGH_IMAGES else figure.limit):
        return "fail"
    return "pass" if high <= figure.limit and images >= fewest else "undecided"


def _needed(figure: Figure, images: int, alike: bool) -> int:
    """To pass, the interval must clear the limit; to fail, it must clear zero."""
    assert figure.interval and figure.limit is not None
    if images < 2:
        return FEWEST_IMAGES if alike else ENOUGH_IMAGES
    half = max(figure.interval[1] - figure.drop, figure.drop - figure.interval[0])
    # A measured gain is luck, and will not last.
    room = figure.drop if figure.drop > figure.limit else max(figure.limit - max(figure.drop, 0), _NEAR * figure.limit)
    return max(images_needed(images, half, room), FEWEST_IMAGES if alike else ENOUGH_IMAGES)


def _classes(case: Case, reference: Scores, target: Scores, dead: set[str]) -> list[Figure]:
    """A class fails only if it is surely over its limit, even allowing for how many classes are looked at."""
    limit = max(CLASS_LIMIT, case.max_drop) if case.gate.max_class_drop is None else case.gate.max_class_drop
    tail, figures = (1 - case.gate.confidence) / 2, []
    for name, right in reference.classes.items():
        if (score := target.classes.get(name)) is None:
            continue
        figure = _figure(name, right, score, right.images, tail)
        figure.limit = limit
        if right.images < FEWEST_CLASS_IMAGES:
            figure.interval = None
        else:
            strict = _figure(name, right, score, right.images, tail / len(reference.classes)).interval
            figure.decision = "fail" if strict and strict[0] > limit else "pass"
        if name in dead:
            figure.decision = "fail"
        figures.append(figure)
    return sorted(figures, key=lambda figure: (figure.decision != "fail", -figure.drop))


def _drop(figure: Figure) -> str:
    interval = "" if figure.interval is None else " ({:.4f} to {:.4f})".format(*figure.interval)
    return f"{figure.name} drops by {figure.drop:.4f}{interval}"


def _which(dead: Sequence[DeadClass]) -> str:
    if len(dead) == 1:
        return f"class {dead[0].name} is dead"
    return f"{plural(len(dead), 'class')} are dead, such as {dead[0].name}"
