"""The gate's decision. docs/gate.md gives the rules and their reasons."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from parity.accuracy.bootstrap import draw_weights, images_needed, margin
from parity.accuracy.estimate import estimate_drop
from parity.accuracy.label_fit import require_fit
from parity.accuracy.metric import Metric, Predictions, Score, Scores
from parity.core.accuracy import Accuracy, Decision, Figure
from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.results import Agreement
from parity.core.words import plural
from parity.io.labels import Labels
from parity.verdict.threshold import ScoreProblem, score_problems

ByImage: TypeAlias = Mapping[str, Predictions]

AGREEMENT = "agreement"
"""The figure without labels: 1 less the drop that labels would be expected to show."""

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


def score_reference(metric: Metric, labels: Labels[Any], reference: ByImage) -> Scores:
    """What `assess` needs of the reference, for targets to share. Labels that cannot show a drop are refused."""
    scores = metric.score(reference, labels, draw_weights(len(reference)))
    require_fit(metric, labels, reference, scores)
    return scores


def assess(
    metric: Metric,
    case: Case,
    labels: Labels[Any] | None,
    reference: ByImage,
    target: ByImage,
    reference_scores: Callable[[], Scores] | None = None,
) -> Accuracy:
    """Both sides hold the same images in the same order, run under `metric.evaluation_case()`."""
    count = len(target)
    if labels:
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(metric.score, target, labels, draw_weights(count))
            ours = reference_scores() if reference_scores else score_reference(metric, labels, reference)
            theirs = pending.result()
    elif any(metric.agreement(reference[name], kept).weight for name, kept in target.items()):
        terms = [[metric.drop_terms(reference[name], kept)] for name, kept in target.items()]
        drop = estimate_drop(metric, terms, case.gate.confidence)
        ours = Scores({AGREEMENT: Score(1.0)})
        theirs = Scores({AGREEMENT: Score(1 - drop.value, drop_interval=(drop.low, drop.high))})
    else:
        raise InputError(f"no {metric.pipeline.unit} on either side, so these images cannot show a drop")
    changes = (metric.agreement(reference[name], kept) for name, kept in target.items())
    alike = count < ENOUGH_IMAGES and sum(changes, Agreement()).loss <= case.max_drop
    dead = dead_classes(metric, reference, target, ours)
    dead_names = [one.name for one in dead]
    problems = [one for one in score_problems(metric, reference, target) if one.class_name not in dead_names]
    accuracy = decide(case, ours, theirs, count, dead, alike, labels is not None, problems)

    spoilt = [name for name, kept in target.items() if kept.spoilt]
    if spoilt:
        stage, first = target[spoilt[0]].spoilt, spoilt[0]
        problem = f"its {stage} gives NaN or infinity on {plural(len(spoilt), 'image')}, such as {first}"
        accuracy.decision, accuracy.summary, accuracy.images_needed = "fail", f"{problem}; {accuracy.summary}", None
        accuracy.below_reference = True
    suspects = [*spoilt[:1], *(one.images[0] for one in dead[:2]), *(one.inputs[0] for one in problems[:2])]
    accuracy.dead, accuracy.suspects = dead_names, list(dict.fromkeys(suspects))
    seen = sum((metric.presence(kept) >= metric.noticed for kept in target.values()), np.zeros(metric.classes, int))
    accuracy.found = {name: int(images) for name, images in zip(metric.names, seen, strict=True) if images}
    return accuracy


def figure_value(metric: Metric, labels: Labels[Any] | None, reference: ByImage, target: ByImage, name: str) -> float:
    """One of the target's figures with no interval, as for a step of the waterfall."""
    if labels:
        return metric.score(target, labels).figures[name].value
    return 1 - metric.expected_drop(np.concatenate([metric.drop_terms(reference[one], target[one]) for one in target]))


def dead_classes(
    metric: Metric, reference: Mapping[str, Predictions], target: Mapping[str, Predictions], scores: Scores
) -> list[DeadClass]:
    """It needs no labels, so it sees a class that is too rare for its accuracy to say anything."""
    seen, kept, peak = np.zeros((3, metric.classes))
    for name, expected in reference.items():
        ours = metric.presence(expected)
        seen += ours
        kept += np.minimum(ours, metric.presence(target[name]))
        peak = np.maximum(peak, ours)
    dead, names = [], metric.names
    for index in np.flatnonzero(kept < DEAD_SHARE * seen):
        borne_out = names[index] in scores.classes and scores.classes[names[index]].value >= _BORNE_OUT
        if peak[index] >= (metric.glimpsed if borne_out else metric.noticed):
            strengths = {name: metric.presence(expected)[index] for name, expected in reference.items()}
            images = sorted((name for name in strengths if strengths[name]), key=lambda name: -strengths[name])
            dead.append(DeadClass(names[index], kept[index] / seen[index], images))
    return dead


def decide(
    case: Case,
    reference: Scores,
    target: Scores,
    images: int,
    dead: Sequence[DeadClass],
    alike: bool,
    labelled: bool,
    problems: Sequence[ScoreProblem] = (),
) -> Accuracy:
    """`alike`: the two sides' results differ by less than the limit, even if every change were a loss."""
    gate, limit = case.gate, case.max_drop
    tail = (1 - gate.confidence) / 2
    figures = [_figure(name, reference.figures[name], score, images, tail) for name, score in target.figures.items()]
    failures, floors = [], []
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
            floors.append(f"{figure.name} is {figure.value:.4f}, under its floor of {figure.floor:g}")

    if dead:
        failures.append(f"{_which(dead)}: the target keeps {dead[0].share:.0%} of what the reference finds of it")
    if problems:
        more = f"; the scores of {plural(len(problems) - 1, 'more class')} are wrong too" if len(problems) > 1 else ""
        failures.append(problems[0].message + more)
    marks = {one.class_name: one.message for one in problems if one.class_name}
    marks |= {one.name: f"dead: the target keeps {one.share:.0%} of what the reference finds of it" for one in dead}
    classes = _classes(case, reference, target, marks)
    if worse := [one for one in classes if one.decision == "fail" and one.name not in marks]:
        more = f", as do {len(worse) - 1} more" if len(worse) > 1 else ""
        failures.append(f"class {_drop(worse[0])}, over the limit of {worse[0].limit:g}{more}")

    head, needed = figures[0], None
    decision: Decision = "fail" if failures or floors else "undecided" if doubts else "pass"
    if decision == "fail":
        summary = "; ".join(failures + floors)
    elif doubts:
        needed, what = max(doubts)
        summary = f"too few images to tell: on {images:,}, {what}, and the limit is {limit:g}"
        summary += f". Give about {needed:,} images"
        if any(one.decision == "undecided" and 0 <= limit - one.drop < _NEAR * limit for one in figures):
            summary += " or more, because the drop is very near the limit"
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
        below_reference=bool(failures),
    )


def _figure(name: str, reference: Score, target: Score, images: int, tail: float) -> Figure:
    drop = reference.value - target.value
    figure = Figure(name=name, value=target.value, reference=reference.value, drop=drop, count=target.count)
    figure.interval = target.drop_interval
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


def _classes(case: Case, reference: Scores, target: Scores, marks: Mapping[str, str]) -> list[Figure]:
    """A class fails only if it is surely over its limit, even allowing for how many classes are looked at.

    `marks` holds the reason for each class that fails whatever its drop.
    """
    limit = max(CLASS_LIMIT, case.max_drop) if case.gate.max_class_drop is None else case.gate.max_class_drop
    figures = []
    for name, expected in reference.classes.items():
        if (score := target.classes.get(name)) is None:
            continue
        figure = _figure(
            name, expected, score, expected.images, (1 - case.gate.confidence) / 2 / len(reference.classes)
        )
        figure.limit = limit
        if expected.images < FEWEST_CLASS_IMAGES or figure.interval is None:
            figure.interval, figure.reason = None, f"not judged: it is in only {plural(expected.images, 'image')}"
        elif figure.interval[0] > limit:
            figure.decision, figure.reason = "fail", f"its whole interval is over the limit of {limit:g}"
        elif figure.drop > limit:
            figure.decision, figure.reason = "pass", f"its drop is over the limit of {limit:g}, but that may be chance"
        else:
            figure.decision, figure.reason = "pass", f"within the limit of {limit:g}"
        if name in marks:
            figure.decision, figure.reason = "fail", marks[name]
        figures.append(figure)
    return sorted(figures, key=lambda figure: -figure.drop)


def _drop(figure: Figure) -> str:
    drop, ends = round(figure.drop, 4), [round(end, 4) + 0.0 for end in figure.interval or ()]
    if drop < 0:
        most = f" (it may drop by up to {ends[1]:.4f})" if ends and ends[1] > 0 else ""
        return f"{figure.name} rises by {-drop:.4f}{most}"
    return f"{figure.name} drops by {abs(drop):.4f}" + (" ({:.4f} to {:.4f})".format(*ends) if ends else "")


def _which(dead: Sequence[DeadClass]) -> str:
    if len(dead) == 1:
        return f"class {dead[0].name} is dead"
    return f"{plural(len(dead), 'class')} are dead, such as {dead[0].name}"
