"""Refusing labels that cannot show a drop: where the reference misses them too, a dead target would lose nothing."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from parity.accuracy.metric import Metric, Predictions, Scores
from parity.core.errors import InputError
from parity.io.labels import Labels

_FEWEST_IMAGES = 3
_MOSTLY = 0.8
_CHANCE_SHARE = 0.02
"""Of the labelled classes. Among a thousand, a model mixes up a few pairs of lookalikes."""


def require_fit(metric: Metric, labels: Labels[Any], reference: Mapping[str, Predictions], scores: Scores) -> None:
    """`scores` are the reference's own."""
    if scores.headline <= metric.chance:
        raise InputError(
            f"{labels.source}: the reference's own {metric.figures[0]} is {scores.headline:.4f}, so these "
            "labels cannot show a drop; check that they are of these images and of the model's classes"
        )
    suspect = any(one.images >= _FEWEST_IMAGES and one.value <= 1 - _MOSTLY for one in scores.classes.values())
    if suspect and (moved := _misnumbered(metric, labels, reference)):
        names = metric.names
        examples = ", and ".join(f"{names[seen]} where they say {names[label]}" for label, seen in moved[:3])
        raise InputError(
            f"{labels.source}: its classes are in another order than the model's, so it cannot show a drop in them: "
            f"the reference finds {examples}; renumber the labels, or give the model's `names` in a case file"
        )


def _misnumbered(metric: Metric, labels: Labels[Any], reference: Mapping[str, Predictions]) -> list[tuple[int, int]]:
    """The labels' classes that the reference nearly always takes for one other class, each with that class."""
    images = Counter(pair for pairs in metric.confusions(reference, labels) for pair in pairs)
    labelled, predicted = Counter[int](), Counter[int]()
    for (label, seen), count in images.items():
        labelled[label] += count
        predicted[seen] += count
    moved = [
        (label, seen)
        for (label, seen), count in images.most_common()
        # A weak model takes a rare class for a common one, but is right about the common one.
        if count >= max(_FEWEST_IMAGES, _MOSTLY * labelled[label])
        and images[seen, seen] <= (1 - _MOSTLY) * predicted[seen]
    ]
    return moved if len(moved) > _CHANCE_SHARE * len(labelled) else []
