"""COCO's average precision. hotcoco matches and scores; the bootstrap weighs its matches anew for each draw."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import hotcoco
import numpy as np

from parity.accuracy.metric import Score, Scores, mean_of
from parity.core.devices import cores
from parity.core.tensors import Array

SIZES = ("small", "medium", "large")

_MOST_PER_CLASS = 100
"""COCO scores this many detections of a class in an image."""
_THRESHOLDS = 10
_AT_ONCE = 10_000
"""Detections handed to the evaluator at a time, in whole classes: it needs many times the memory that they do."""


@dataclass(frozen=True)
class Table:
    """The objects or the detections of all images, in the images' order."""

    image: Array
    label: Array
    boxes: Array
    """x, y, width, height."""
    value: Array
    """An object's area, or a detection's score."""
    flag: Array
    """Whether an object is a crowd, or whether a detection overlaps enough with any object to be matched."""
    masks: Array | None = None
    """RLE for each row, if masks are scored."""

    def __getitem__(self, rows: Array) -> "Table":
        return Table(*(None if column is None else column[rows] for column in vars(self).values()))  # type: ignore[arg-type]


def evaluate(
    truth: Table, found: Table, sizes: Sequence[tuple[int, int]], names: Sequence[str], weights: Array | None
) -> Scores:
    """mAP50-95 and mAP50, by size and by class. Classes with no labelled object are left out, as COCO does."""
    objects = np.bincount(truth.label[~truth.flag], minlength=len(names))
    counts = np.bincount(found.label, minlength=len(names))
    precision: dict[int, Array] = {}
    draws = {}
    with ThreadPoolExecutor(cores()) as pool:
        for group in _groups(np.flatnonzero(objects), counts):
            wanted, got = truth[np.isin(truth.label, group)], found[np.flatnonzero(np.isin(found.label, group))]
            got = got[_strongest(got)]
            labels = _labels(wanted, got, group, sizes)
            precision |= dict(zip(group, _precision(labels, got), strict=True))
            if weights is not None:
                hit, ignored = _matches(labels, got)
                for label in group:
                    rows, images = got.label == label, wanted.image[(wanted.label == label) & ~wanted.flag]
                    columns = got.image[rows], got.value[rows], hit[:, rows], ignored[:, rows]
                    draws[label] = pool.submit(resampled_ap, *columns, images, weights)
    classes = {
        names[label]: Score(
            float(table[:, 0].mean()),
            draws[label].result() if draws else None,
            int(objects[label]),
            len(np.unique(truth.image[(truth.label == label) & ~truth.flag])),
        )
        for label, table in precision.items()
    }
    loose = mean_of([Score(float(table[0, 0])) for table in precision.values()])
    by_size = {
        size: mean_of(scores)
        for area, size in enumerate(SIZES, 1)
        if (scores := [Score(float(table[:, area].mean())) for table in precision.values() if table[0, area] >= 0])
    }
    return Scores({"mAP50-95": mean_of(list(classes.values())), "mAP50": loose}, by_size, classes)


def _groups(labels: Array, counts: Array) -> Iterator[list[int]]:
    group: list[int] = []
    for label in labels.tolist():
        if group and counts[[*group, label]].sum() > _AT_ONCE:
            yield group
            group = []
        group.append(label)
    if group:
        yield group


def _strongest(found: Table) -> Array:
    """The rows that COCO scores, ordered by image, class and score."""
    order = np.lexsort((-found.value, found.label, found.image))
    place = np.arange(len(order))
    starts = (np.diff(found.image[order], prepend=-1) != 0) | (np.diff(found.label[order], prepend=-1) != 0)
    return order[place - np.maximum.accumulate(place * starts) < _MOST_PER_CLASS]


def _labels(truth: Table, found: Table, group: list[int], sizes: Sequence[tuple[int, int]]) -> hotcoco.COCO:
    used = np.union1d(truth.image, found.image).tolist()
    return hotcoco.COCO.from_arrays(
        [{"id": image, "height": sizes[image][0], "width": sizes[image][1]} for image in used],
        [{"id": label, "name": str(label)} for label in group],
        truth.image,
        truth.label,
        truth.boxes,
        area=truth.value,
        iscrowd=truth.flag,
        segmentation=None if truth.masks is None else truth.masks.tolist(),
    )


def _evaluator(labels: hotcoco.COCO, found: Table) -> Any:
    rows = np.column_stack([found.image, found.boxes, found.value, found.label]).astype(np.float64)
    if found.masks is None:
        evaluator = hotcoco.COCOeval(labels, labels.load_res(rows), "bbox")
    else:
        # Without a box, a detection's size is its mask's, as when COCO scores a file of masks.
        entries = zip(found.image.tolist(), found.label.tolist(), found.value.tolist(), found.masks, strict=True)
        listed = [dict(zip(("image_id", "category_id", "score", "segmentation"), row, strict=True)) for row in entries]
        evaluator = hotcoco.COCOeval(labels, labels.load_res(listed), "segm")
    evaluator.params.max_dets = [_MOST_PER_CLASS]
    return evaluator


def _precision(labels: hotcoco.COCO, found: Table) -> Array:
    """`[class, IoU threshold, size]`, with -1 where a class has no object of a size."""
    evaluator = _evaluator(labels, found)
    evaluator.evaluate()
    evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"])[..., -1].mean(1).transpose(1, 0, 2)


def _matches(labels: hotcoco.COCO, found: Table) -> tuple[Array, Array]:
    """At each IoU threshold, which detections hit an object, and which fell on a crowd."""
    hit, ignored = np.zeros((2, _THRESHOLDS, len(found.image)), bool)
    # Reading matches out is the slow part, so it is done only for the detections that can have one.
    rows = np.flatnonzero(found.flag)
    evaluator = _evaluator(labels, found[rows])
    evaluator.params.area_rng, evaluator.params.area_rng_lbl = [[0, 1e10]], ["all"]
    evaluator.evaluate()
    for entry in filter(None, evaluator.eval_imgs):
        if entry["dtIds"]:
            at = rows[np.array(entry["dtIds"]) - 1]
            hit[:, at], ignored[:, at] = entry["dtMatches"], entry["dtIgnore"]
    return hit & ~ignored, ignored


def resampled_ap(image: Array, score: Array, hit: Array, ignored: Array, objects: Array, weights: Array) -> Array:
    """One class's AP in each draw. `objects` holds the image of each labelled object."""
    total = weights[objects].sum(0, dtype=np.int32)
    order = np.argsort(-score, kind="stable")
    image, hit, ignored = image[order], hit[:, order], ignored[:, order]
    summed = np.zeros(weights.shape[1])
    if len(marks := np.flatnonzero((hit | ignored).any(0))):
        # The weight of all detections up to each one that is ever matched; the others only add to it.
        ranked = weights[image[: marks[-1] + 1]]
        upto = np.add.reduceat(ranked, np.append(0, marks[:-1] + 1), 0, np.int32).cumsum(0, np.int32)
        marked = ranked[marks]
        for hits, crowds in zip(hit[:, marks], ignored[:, marks], strict=True):
            if not hits.any():
                continue
            true, counted = marked[hits].cumsum(0, np.int32), upto[hits]
            if crowds.any():
                before = np.insert(marked[crowds].cumsum(0, np.int32), 0, 0, 0)
                counted -= before[crowds.cumsum()[hits]]
            best = np.maximum.accumulate((true / np.maximum(counted, 1))[::-1], 0)[::-1]
            # Each hit stands for the points of COCO's 101 recall steps that it is the first to reach.
            reached = np.floor(true * (100 / np.maximum(total, 1)) + 1e-9)
            summed += (best * np.diff(reached, axis=0, prepend=-1)).sum(0)
    return np.where(total > 0, summed / (101 * _THRESHOLDS), np.nan)
