"""Both sides' final results in a form that can be drawn over a photo, for each kind of pipeline."""

from functools import singledispatch
from itertools import pairwise

import cv2
import numpy as np

from parity.compare.detections import MOVED_IOU, Matches, match
from parity.compare.overlaps import oks
from parity.core.detections import BASIC, SCORE, Columns, Detections
from parity.core.evidence import Box, ClassMaps, ClassShare, Detection, Photo
from parity.core.tensors import Array, Sample, Trace, first
from parity.measure.evidence.pictures import PHOTO_SIDE, png, shrink
from parity.stages.base import Pipeline
from parity.stages.classes import ClassPipeline
from parity.stages.detection import DetectionPipeline
from parity.stages.geometry import Placement
from parity.stages.instances import InstancePipeline
from parity.stages.masks import binary, mask_iou
from parity.stages.pixels import PixelPipeline
from parity.stages.restore import unwarp

MOST_DETECTIONS = 60
_MOST_PATHS, _MOST_POINTS, _MOST_CLASSES = 8, 160, 12
_COLOURS = "#56b4e9", "#e69f00", "#009e73", "#f0e442", "#cc79a7", "#0072b2", "#d55e00", "#999999"
"""Okabe and Ito's, which the colour-blind can tell apart. The rarest classes share the last."""
_COCO_CHAINS = (15, 13, 11, 12, 14, 16), (9, 7, 5, 6, 8, 10), (11, 5, 3, 1, 0, 2, 4, 6, 12), (1, 2)
_COCO_SKELETON = [pair for chain in _COCO_CHAINS for pair in pairwise(chain)]

Row = int | None
Found = tuple[Detection, Row, Row]
"""A detection, and its row of `restore` on either side."""


@singledispatch
def annotate(pipeline: Pipeline, photo: Photo, sample: Sample, right: Trace, actual: Trace) -> None:
    """Add the results to `photo`. A new kind of pipeline may register its own way; without one, the photo is bare."""


@annotate.register
def _boxes(pipeline: DetectionPipeline, photo: Photo, sample: Sample, right: Trace, actual: Trace) -> None:
    matches = pipeline.matches(right, actual)
    photo.skeleton = _COCO_SKELETON if pipeline.columns.keypoints == 17 else []
    for found, i, j in _keep(photo, matches):
        if pipeline.columns.keypoints and i is not None and j is not None:
            found.oks = round(float(oks(matches.reference[i], matches.actual[j], pipeline.columns)), 3)


@annotate.register
def _instances(pipeline: InstancePipeline, photo: Photo, sample: Sample, right: Trace, actual: Trace) -> None:
    placement = pipeline.before.placement(sample.size)
    wanted, got = (_masks_by_row(trace, placement) for trace in (right, actual))
    for found, i, j in _keep(photo, match(first(right["restore"]), first(actual["restore"]))):
        masks = [binary(side[row]) if row in side else None for side, row in ((wanted, i), (got, j))]
        for box, mask in zip((found.reference, found.actual), masks, strict=True):
            if box and mask is not None:
                box.outline = _outline(mask, placement)
        if masks[0] is not None and masks[1] is not None:
            found.mask_iou = round(float(mask_iou(masks[0], masks[1])), 3)
            found.change = "reshaped" if found.change == "kept" and found.mask_iou < MOVED_IOU else found.change
    photo.detections.sort(key=lambda found: found.change == "kept")


@annotate.register
def _classes(pipeline: ClassPipeline, photo: Photo, sample: Sample, right: Trace, actual: Trace) -> None:
    sides, labels = [], []
    for trace in (right, actual):
        shares, rows = pipeline.decode.shares(trace if "engine" in trace else right).copy(), first(trace["decode"])
        if pipeline.decode.well_formed(rows):  # What it reported overrules what its network gave.
            labels += rows[:, 0].astype(int).tolist()
            shares[rows[:, 0].astype(int)] = np.nan_to_num(rows[:, 1])
        sides.append(shares.tolist())
    shown = sorted(set(labels), key=lambda label: -max(side[label] for side in sides))
    photo.classes = [ClassShare(label=n, reference=sides[0][n], actual=sides[1][n]) for n in shown]


@annotate.register
def _pixels(pipeline: PixelPipeline, photo: Photo, sample: Sample, right: Trace, actual: Trace) -> None:
    expected, given, count = first(right["decode"]), first(actual["decode"]), pipeline.decode.classes
    if np.squeeze(given).shape != np.squeeze(expected).shape:
        return
    given = np.where(np.isin(given, np.arange(count)), given, -1).reshape(expected.shape)
    wanted, got = (
        shrink(pipeline.source_classes(sample, {"decode": {"decode": side}}), PHOTO_SIDE, cv2.INTER_NEAREST)
        for side in (expected, given)
    )
    before, after = (np.bincount(side[side >= 0], minlength=count) / side.size for side in (wanted, got))
    seen = [label for label in np.argsort(-np.maximum(before, after)).tolist() if before[label] or after[label]]
    # Class 0 is the background in most models, and the photo is easier to read through it.
    colours = {label: _COLOURS[min(rank, len(_COLOURS) - 1)] for rank, label in enumerate(filter(None, seen))}
    palette = np.zeros((count + 1, 4), np.uint8)  # The last row is for -1.
    for label, colour in colours.items():
        palette[label] = *bytes.fromhex(colour[1:])[::-1], 170
    stripes = np.indices(wanted.shape).sum(0) % max(4, max(wanted.shape) // 80) < 2
    changed = np.zeros((*wanted.shape, 4), np.uint8)
    changed[(wanted != got) & stripes] = 255, 255, 255, 200
    photo.maps = ClassMaps(
        reference=png(palette[wanted]), actual=png(palette[got]), changed=png(changed), colours=colours
    )
    photo.classes = [
        ClassShare(label=label, reference=float(before[label]), actual=float(after[label]))
        for label in seen[:_MOST_CLASSES]
    ]


def _keep(photo: Photo, matches: Matches) -> list[Found]:
    """Put the changed and then the best-scoring detections on `photo`, as many as it may hold."""
    wanted, got = matches.reference, matches.actual
    lost, new = (
        np.setdiff1d(np.flatnonzero(np.isfinite(rows).all(1)), paired).tolist()
        for rows, paired in ((wanted, matches.left), (got, matches.right))
    )
    rows: list = list(zip(matches.changes(), matches.left.tolist(), matches.right.tolist(), strict=True))
    rows += [("lost", row, None) for row in lost] + [("new", None, row) for row in new]
    rows.sort(key=lambda row: (row[0] == "kept", -(got[row[2], SCORE] if row[1] is None else wanted[row[1], SCORE])))
    kept = [
        (
            Detection(change=change, reference=_box(wanted, i, matches.columns), actual=_box(got, j, matches.columns)),
            i,
            j,
        )
        for change, i, j in rows[:MOST_DETECTIONS]
    ]
    photo.detections = [found for found, _, _ in kept]
    photo.left_out = len(wanted) + len(got) - len(matches.left) - len(kept)
    return kept


def _box(rows: Array, index: Row, columns: Columns) -> Box | None:
    if index is None:
        return None
    x1, y1, x2, y2, score, label = rows[index, BASIC].tolist()
    corners = round(x1, 1), round(y1, 1), round(x2, 1), round(y2, 1)
    box, found = (
        Box(corners=corners, score=round(score, 4), label=int(np.clip(label, -1, 2**31))),
        Detections(rows[index], columns),
    )
    box.angle = round(float(found.angles), 4) if columns.angle else None
    for x, y, *visibility in found.keypoints[:_MOST_POINTS].tolist():
        box.keypoints.append((round(x, 1), round(y, 1), round(visibility[0], 2) if visibility else 1.0))
    return box


def _masks_by_row(trace: Trace, placement: Placement) -> dict[Row, Array]:
    """By row of `restore`. Masks follow the rows of `nms`, which a deployment may have sorted since."""
    masks, kept, restored = (first(trace[stage]) for stage in ("masks", "nms", "restore"))
    if masks.shape != (len(kept), *placement.canvas):
        return {}
    matches = match(restored, unwarp(kept[:, BASIC], placement))
    if len(matches.left) < len(restored) == len(kept):  # A wrong `restore` has moved them out of recognition.
        return dict(enumerate(masks))
    return {row: masks[index] for row, index in zip(matches.left.tolist(), matches.right, strict=True)}


def _outline(mask: Array, placement: Placement) -> list[list[int]]:
    contours, _ = cv2.findContours(np.ascontiguousarray(mask), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    paths, tolerance = sorted(contours, key=cv2.contourArea, reverse=True)[:_MOST_PATHS], 0.5
    while sum(map(len, paths)) > _MOST_POINTS:
        paths, tolerance = [cv2.approxPolyDP(path, tolerance, True) for path in paths], 1.5 * tolerance
    in_source = ((path[:, 0] + 0.5 - placement.offset[::-1]) / placement.gain[::-1] for path in paths)
    return [points.round().astype(int).ravel().tolist() for points in in_source]
