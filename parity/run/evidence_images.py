"""Evidence of changed results: the worst photos, with what each side found on them."""

from functools import singledispatch

import numpy as np

from parity.compare.detections import Matches, match
from parity.core.evidence import Box, Detection, Photo
from parity.core.results import ImageResult, Target
from parity.core.tensors import Array, Sample, Trace, first
from parity.run.evidence_pictures import Worst, jpeg, shrink
from parity.stages.base import Pipeline
from parity.stages.detection import DetectionPipeline

MOST_PHOTOS, PASSING_PHOTOS = 10, 3
MOST_DETECTIONS = 60
_SIDE = 640


class Gallery:
    """Watches one target's images go by, and holds photos of the worst alone."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._worst = Worst[tuple[ImageResult, Photo | None]](MOST_PHOTOS)

    def add(self, result: ImageResult, sample: Sample, right: Trace, actual: Trace) -> None:
        """`right` and `actual` are finished traces, and `result` is their entry in the target's `images`."""
        if result.agreement.weight:
            self._worst.offer(
                result.agreement.cost, lambda: (result, photograph(self._pipeline, sample, right, actual))
            )

    def attach(self, target: Target) -> None:
        """Give the worst entries their photos, once the target's status is known."""
        for result, photo in self._worst.items[: PASSING_PHOTOS if target.status == "pass" else None]:
            result.photo = photo


def photograph(pipeline: Pipeline, sample: Sample, right: Trace, actual: Trace) -> Photo | None:
    """`None` for a sample that is not an image."""
    if not sample.image.size:
        return None
    photo = Photo(picture=jpeg(shrink(sample.image, _SIDE)), size=sample.size)
    annotate(pipeline, photo, right, actual)
    return photo


@singledispatch
def annotate(pipeline: Pipeline, photo: Photo, right: Trace, actual: Trace) -> None:
    """Add both sides' results to `photo`. A new kind of pipeline may register its own way; without one, it is bare."""


@annotate.register
def _boxes(pipeline: DetectionPipeline, photo: Photo, right: Trace, actual: Trace) -> None:
    _add_detections(photo, match(first(right["restore"]), first(actual["restore"])))


def _add_detections(photo: Photo, matches: Matches) -> list[tuple[int | None, int | None]]:
    """Returns each detection's row on either side."""
    sides = matches.reference, matches.actual
    lost, new = (
        np.setdiff1d(np.flatnonzero(np.isfinite(rows).all(1)), paired).tolist()
        for rows, paired in zip(sides, (matches.left, matches.right), strict=True)
    )
    found: list = list(zip(matches.changes(), matches.left.tolist(), matches.right.tolist(), strict=True))
    found += [("lost", row, None) for row in lost] + [("new", None, row) for row in new]
    found.sort(key=lambda e: (e[0] == "kept", -(sides[1][e[2], 4] if e[1] is None else sides[0][e[1], 4])))
    found = found[:MOST_DETECTIONS]
    photo.detections = [Detection(change=c, reference=_box(sides[0], i), actual=_box(sides[1], j)) for c, i, j in found]
    photo.left_out = len(sides[0]) + len(sides[1]) - len(matches.left) - len(found)
    return [(i, j) for _, i, j in found]


def _box(rows: Array, index: int | None) -> Box | None:
    if index is None:
        return None
    x1, y1, x2, y2, score, label = rows[index, :6].tolist()
    corners = round(x1, 1), round(y1, 1), round(x2, 1), round(y2, 1)
    return Box(corners=corners, score=round(score, 4), label=int(np.clip(label, -1, 2**31)))
