"""Scoring instance masks, apart from their boxes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from hotcoco import mask as rle
from hotcoco.primitives import mask_iou

from parity.accuracy.boxes import BoxMetric, fitted
from parity.accuracy.coco import evaluate
from parity.accuracy.metric import Predictions, Scores
from parity.compare.detections import MOVED_IOU, match
from parity.core.errors import InputError
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Trace, first
from parity.io.labels import Labels, Objects
from parity.stages.geometry import Placement
from parity.stages.instances import InstancePipeline
from parity.stages.masks import binary


class MaskMetric(BoxMetric):
    """Keeps each box's mask too, as RLE in source pixels."""

    figures = (*BoxMetric.figures, *(f"mask {name}" for name in BoxMetric.figures))
    with_masks = True
    pipeline: InstancePipeline

    def read_labels(self, source: Path, images: Mapping[str, Path]) -> Labels[Objects]:
        labels = super().read_labels(source, images)
        bare = [name for name, truth in labels.truths.items() if None in truth.outlines]
        if not any(any(truth.outlines) for truth in labels.truths.values()):
            raise InputError(f"{source}: holds boxes alone, so it cannot score masks; give labels with polygons")
        if bare:
            labels.notes.append(f"some objects, as in {bare[0]}, have no outline, so their box stands for their mask")
        return labels

    def keep(self, sample: Sample, trace: Trace) -> Predictions:
        rows, masks = first(trace["restore"]), first(trace["masks"])
        placement, usable = self.pipeline.before.placement(sample.size), np.flatnonzero(self.usable(rows))
        return Predictions.of(sample.size, rows[usable, :6], [_in_source(masks[row], placement) for row in usable])

    def score(
        self, results: Mapping[str, Predictions], labels: Labels[Objects], weights: Array | None = None
    ) -> Scores:
        truth, found = self.tables(results, labels)
        sizes = [kept.size for kept in results.values()]
        scores = evaluate(truth, found, sizes, self.names, weights)
        wanted, got, near, areas = [], [], [], list[float]()
        for name, kept in results.items():
            objects, theirs = fitted(labels, name, kept.size), _masks(kept)
            ours = [_outlined(*entry, kept.size) for entry in zip(objects.outlines, objects.rows, strict=True)]
            overlap = np.reshape(mask_iou(theirs, ours, objects.rows[:, 6] > 0), (len(theirs), len(ours)))
            near.append(((overlap > 0.499) & (kept.rows(6)[:, 5:] == objects.rows[:, 5])).any(1))
            areas += [rle.area(one) for one in ours] if labels.truths[name].relative else objects.rows[:, 4].tolist()
            wanted += ours
            got += theirs
        truth = replace(truth, value=np.array(areas, np.float64), masks=np.array(wanted, object))
        found = replace(found, flag=np.concatenate(near), masks=np.array(got, object))
        masks = evaluate(truth, found, sizes, self.names, weights)
        scores.figures |= {f"mask {name}": score for name, score in masks.figures.items()}
        scores.sizes |= {f"mask {name}": score for name, score in masks.sizes.items()}
        scores.classes |= {f"{name} (mask)": score for name, score in masks.classes.items()}
        return scores

    def agreement(self, reference: Predictions, target: Predictions) -> Agreement:
        return InstancePipeline.joined(super().agreement(reference, target), self._mask_agreement(reference, target))

    def _mask_agreement(self, reference: Predictions, target: Predictions) -> Agreement:
        sides = reference, target
        shown = [np.flatnonzero(kept.rows(6)[:, 4] > self.case.decode.score_threshold) for kept in sides]
        pairs = match(*(kept.rows(6)[rows] for kept, rows in zip(sides, shown, strict=True)))
        fit = _overlaps(reference, target, shown[0][pairs.left], shown[1][pairs.right])
        scores = pairs.pairs[0][:, 4]
        reshaped = int(((np.array(pairs.changes(), str) == "kept") & (fit < MOVED_IOU)).sum())
        counts = {"reshaped": reshaped} if reshaped else {}
        return Agreement(cost=float(scores @ (1 - fit)), weight=float(scores.sum()), counts=counts)

    def further_overlaps(self) -> dict[str, Callable[[Predictions, Predictions, Array, Array], Array]]:
        return {"mask mAP50-95": _overlaps}


def _overlaps(reference: Predictions, target: Predictions, left: Array, right: Array) -> Array:
    ours, theirs = _masks(reference), _masks(target)
    pairs = ((ours[i], theirs[j]) for i, j in zip(left, right, strict=True))
    return np.array([1.0 if a == b else mask_iou([a], [b], [False])[0, 0] for a, b in pairs])


def _masks(kept: Predictions) -> list[Any]:
    return [{"size": list(kept.size), "counts": blob} for blob in kept.blobs]


def _outlined(outline: Any, row: Array, size: tuple[int, int]) -> Any:
    if outline is None:
        x, y, width, height = row[:4].tolist()
        outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    if isinstance(outline, list):
        return rle.merge(rle.fr_py_objects(outline, *size))
    return rle.fr_py_objects(outline, *size) if isinstance(outline["counts"], list) else outline


def _in_source(mask: Array, placement: Placement) -> bytes:
    """A mask of the network's input as RLE of the source image. Only the part that is set is resampled."""
    mask = np.ascontiguousarray(binary(mask))
    whole = np.zeros(placement.source, np.uint8, order="F")
    x, y, width, height = cv2.boundingRect(mask)
    gain, offset = np.array(placement.gain), np.array(placement.offset)
    corners = (np.array([[y - 1, x - 1], [y + height + 1, x + width + 1]]) - offset) / gain
    (top, left), (bottom, right) = np.clip([np.floor(corners[0]), np.ceil(corners[1])], 0, placement.source).astype(int)
    if width and bottom > top and right > left:
        row, column = (np.array([top, left]) + 0.5) * gain + offset - 0.5 - (y, x)
        matrix = np.array([[gain[1], 0, column], [0, gain[0], row]])
        window, flags = mask[y : y + height, x : x + width] * np.uint8(255), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        whole[top:bottom, left:right] = cv2.warpAffine(window, matrix, (right - left, bottom - top), flags=flags) > 127
    return rle.encode(whole)["counts"]
