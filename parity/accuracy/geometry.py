"""Scoring key points and oriented boxes."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from parity.accuracy.boxes import BoxMetric, fitted
from parity.accuracy.matching import Scene, evaluate_scenes
from parity.accuracy.metric import Predictions, Scores
from parity.compare.detections import match
from parity.compare.overlaps import fit, point_likeness, prob_iou
from parity.core import cache
from parity.core.detections import Detections, from_centre
from parity.core.errors import InputError
from parity.core.results import Agreement
from parity.core.tensors import Array
from parity.io.label_formats import read_objects
from parity.io.labels import Labels, Objects

_MOST_POSES, _MOST_BOXES = 20, 1500
"""Of a class in an image. The first is COCO's; an aerial photo can hold far more objects than COCO's 100."""


class _GeometryMetric(BoxMetric):
    """Without labels too, two detections are as alike as their key points or their turned boxes are."""

    def overlap(self, a: Array, b: Array) -> Array:
        return fit(a, b, self.columns)

    def agreement(self, reference: Predictions, target: Predictions) -> Agreement:
        threshold = self.case.decode.score_threshold
        return match(self.above(reference, threshold), self.above(target, threshold), columns=self.columns).agreement(
            threshold
        )

    def digest(self, truth: Objects) -> str:
        return cache.digest(super().digest(truth), truth.points)


class PoseMetric(_GeometryMetric):
    """COCO's key point mAP, by OKS, and then that of the boxes."""

    figures = (*(f"keypoint {name}" for name in BoxMetric.figures), *BoxMetric.figures)

    def read_labels(self, source: Path, images: Mapping[str, Path]) -> Labels[Objects]:
        labels = read_objects(source, images, self.case.names, self.classes, keypoints=self.columns.keypoints)
        if not any(truth.points is not None and truth.points[..., 2].any() for truth in labels.truths.values()):
            raise InputError(
                f"{source}: holds no key points for these images; give labels with {self.columns.keypoints} for each "
                "object, such as COCO's person_keypoints file"
            )
        return labels

    def score(
        self, results: Mapping[str, Predictions], labels: Labels[Objects], weights: Array | None = None
    ) -> Scores:
        boxes = super().score(results, labels, weights)
        scenes = (self._scene(fitted(labels, name, kept.size), kept) for name, kept in results.items())
        poses = evaluate_scenes(scenes, self.names, _MOST_POSES, weights)
        boxes.figures = {f"keypoint {name}": score for name, score in poses.figures.items()} | boxes.figures
        boxes.classes |= {f"{name} (key points)": score for name, score in poses.classes.items()}
        return boxes

    def _scene(self, truth: Objects, kept: Predictions) -> Scene:
        assert truth.points is not None
        ignored = truth.crowds | ~truth.points[..., 2].any(1)
        return Scene(truth.classes, ignored, truth.crowds, self.rows(kept), partial(self._oks, truth))

    def _oks(self, truth: Objects, rows: Array) -> Array:
        """As COCO has it: with no key point labelled, each counts by how far it lies outside thrice the box."""
        assert truth.points is not None
        points, labelled = Detections(rows, self.columns).keypoints[:, None, :, :2], truth.points[..., 2] > 0
        corner, size, bare = truth.rects[:, None, :2], truth.rects[:, None, 2:], ~labelled.any(1, keepdims=True)
        outside = np.maximum(corner - size - points, 0) + np.maximum(points - corner - 2 * size, 0)
        apart = np.where(np.expand_dims(bare, -1), outside, points - truth.points[..., :2])
        likeness = point_likeness(np.square(apart).sum(-1), truth.areas, self.columns)
        return (likeness * (labelled | bare)).sum(-1) / (labelled | bare).sum(-1)


class OrientedMetric(_GeometryMetric):
    """mAP by ProbIoU, as Ultralytics measures it. A label's box is the smallest rectangle around its polygon."""

    with_masks = True

    def read_labels(self, source: Path, images: Mapping[str, Path]) -> Labels[Objects]:
        labels = super().read_labels(source, images)
        if not any(isinstance(outline, list) for truth in labels.truths.values() for outline in truth.outlines):
            raise InputError(f"{source}: holds upright boxes alone; give labels with each object's four corners")
        return labels

    def score(
        self, results: Mapping[str, Predictions], labels: Labels[Objects], weights: Array | None = None
    ) -> Scores:
        scenes = (self._scene(fitted(labels, name, kept.size), kept) for name, kept in results.items())
        return evaluate_scenes(scenes, self.names, _MOST_BOXES, weights)

    def _scene(self, truth: Objects, kept: Predictions) -> Scene:
        shapes = np.reshape([_oriented(*entry) for entry in zip(truth.outlines, truth.rects, strict=True)], (-1, 5))
        boxes = from_centre(shapes[:, :2], shapes[:, 2:4])
        objects = Detections.of(boxes, np.ones(len(boxes)), truth.classes, shapes[:, 4]).rows
        rows = self.rows(kept)
        return Scene(truth.classes, truth.crowds, truth.crowds, rows, lambda some: prob_iou(some[:, None], objects))


def _oriented(outline: object, rect: Array) -> tuple[float, ...]:
    """The centre, the size and the angle."""
    if not isinstance(outline, list):
        return *(rect[:2] + rect[2:] / 2), *rect[2:], 0
    centre, size, degrees = cv2.minAreaRect(np.concatenate(outline).astype(np.float32).reshape(-1, 2))
    return *centre, *size, float(np.radians(degrees))
