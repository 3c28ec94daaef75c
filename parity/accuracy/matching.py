"""COCO's average precision under any measure of similarity, such as OKS or the overlap of oriented boxes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from parity.accuracy.coco import resampled_ap
from parity.accuracy.metric import Score, Scores, mean_of
from parity.core.detections import CLASS, SCORE
from parity.core.tensors import Array

_THRESHOLDS = np.linspace(0.5, 0.95, 10)


@dataclass(frozen=True)
class Scene:
    """One image's labelled objects and detections."""

    classes: Array
    ignored: Array
    """Objects that need not be found, and whose detections are neither right nor wrong."""
    crowds: Array
    """Those of them that any number of detections may fall on."""
    rows: Array
    similarity: Callable[[Array], Array]
    """From some of `rows` to `[rows, objects]`."""


def _matched(scene: Scene, most: int) -> tuple[Array, Array, Array]:
    """The best `most` rows of each class; and at each threshold, which hit an object and which an ignored one."""
    rows = scene.rows[np.lexsort((-scene.rows[:, SCORE], scene.rows[:, CLASS]))]
    rows = rows[np.arange(len(rows)) - np.searchsorted(rows[:, CLASS], rows[:, CLASS]) < most]
    hit, ignored = np.zeros((2, len(_THRESHOLDS), len(rows)), bool)
    if not len(rows) or not len(scene.classes):
        return rows, hit, ignored
    similarity = np.nan_to_num(scene.similarity(rows)) * (rows[:, CLASS, None] == scene.classes)
    taken, levels = np.zeros((len(_THRESHOLDS), len(scene.classes)), bool), np.arange(len(_THRESHOLDS))
    for row in np.flatnonzero(similarity.max(1) >= _THRESHOLDS[0]):
        free = ~taken & (similarity[row] >= _THRESHOLDS[:, None])
        best, found = (free * (similarity[row] + ~scene.ignored)).argmax(1), free.any(1)
        hit[:, row], ignored[:, row] = found & ~scene.ignored[best], found & scene.ignored[best]
        taken[levels, best] |= found & ~scene.crowds[best]
    return rows, hit, ignored


def evaluate_scenes(scenes: Iterable[Scene], names: Sequence[str], most: int, weights: Array | None) -> Scores:
    """mAP50-95 and mAP50, and the first by class. `weights` is `[images, draws]`."""
    found, objects = [], []
    for scene in scenes:
        found.append(_matched(scene, most))
        objects.append(scene.classes[~scene.ignored].astype(int))
    images, once = np.arange(len(found)), np.ones((len(found), 1), np.int32)
    owners, labels = images.repeat([len(own) for own in objects]), np.concatenate(objects)
    image, rows = images.repeat([len(one[0]) for one in found]), np.concatenate([one[0] for one in found])
    hit, ignored = (np.concatenate([one[part] for one in found], 1) for part in (1, 2))
    classes, loose = {}, []
    for label in np.unique(labels).tolist():
        own, where = rows[:, CLASS] == label, owners[labels == label]
        ranked, marks = (image[own], rows[own, SCORE]), (hit[:, own], ignored[:, own])
        draws = None if weights is None else resampled_ap(*ranked, *marks, where, weights)
        value = float(resampled_ap(*ranked, *marks, where, once)[0])
        classes[names[label]] = Score(value, draws, len(where), len(np.unique(where)))
        at_half = resampled_ap(*ranked, marks[0][:1], marks[1][:1], where, once)[0] * len(_THRESHOLDS)
        loose.append(Score(float(at_half)))
    return Scores({"mAP50-95": mean_of(list(classes.values())), "mAP50": mean_of(loose)}, classes=classes)
