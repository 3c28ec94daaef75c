"""How well two detections agree on a place. Each function takes rows that broadcast against each other."""

import numpy as np

from parity.core.detections import (
    ANGLE,
    AREA_OF_BOX,
    BOX,
    X1,
    X2,
    Y1,
    Y2,
    Columns,
    Detections,
    centre_and_size,
    from_centre,
)
from parity.core.tensors import Array

VISIBLE = 0.5


def iou(a: Array, b: Array) -> Array:
    """Intersection over union; 0 where both boxes are empty."""
    width = np.minimum(a[..., X2], b[..., X2]) - np.maximum(a[..., X1], b[..., X1])
    height = np.minimum(a[..., Y2], b[..., Y2]) - np.maximum(a[..., Y1], b[..., Y1])
    overlap = np.maximum(width, 0) * np.maximum(height, 0)
    return overlap / np.maximum(area(a) + area(b) - overlap, 1e-30)


def area(rows: Array) -> Array:
    return (rows[..., X2] - rows[..., X1]) * (rows[..., Y2] - rows[..., Y1])


def prob_iou(a: Array, b: Array) -> Array:
    """ProbIoU, Ultralytics' overlap of oriented boxes: one minus the Hellinger distance between two Gaussians."""
    first, second = _gaussian(a), _gaussian(b)
    dx, dy = first[0] - second[0], first[1] - second[1]
    xx, yy, xy = (one + other for one, other in zip(first[2:5], second[2:5], strict=True))
    spread = np.maximum(xx * yy - xy * xy, 1e-12)
    distance = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (4 * spread)
    distance = distance + np.log(spread / np.maximum(4 * first[5] * second[5], 1e-13)) / 2
    return 1 - np.sqrt(-np.expm1(-np.maximum(distance, 0)))


def _gaussian(rows: Array) -> tuple[Array, ...]:
    """The mean's x and y, the covariance's xx, yy and xy, and the root of its determinant."""
    centre, size = centre_and_size(rows[..., BOX].astype(np.float64))
    along, across, angle = size[..., 0] ** 2 / 12, size[..., 1] ** 2 / 12, rows[..., ANGLE].astype(np.float64)
    cos, sin = np.cos(angle), np.sin(angle)
    covariance = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin
    return centre[..., 0], centre[..., 1], *covariance, np.sqrt(along * across)


def overlap(a: Array, b: Array, columns: Columns) -> Array:
    """Of the boxes, as their NMS measures it."""
    return prob_iou(a, b) if columns.angle else iou(a, b)


def point_likeness(squared_distances: Array, areas: Array, columns: Columns) -> Array:
    """COCO's term of OKS for each key point, along the last axis."""
    return np.exp(-squared_distances / (8 * np.square(columns.sigmas) * (areas[..., None] + np.spacing(1))))


def oks(a: Array, b: Array, columns: Columns) -> Array:
    """Object key point similarity, with `a` as the label. Each key point counts by its visibility in `a`."""
    ours, theirs = Detections(a, columns).keypoints, Detections(b, columns).keypoints
    squared = np.square(ours[..., :2] - theirs[..., :2]).sum(-1)
    weights = np.clip(ours[..., 2], 1e-3, 1) if columns.point_values == 3 else np.ones(ours.shape[:-1])
    return (point_likeness(squared, AREA_OF_BOX * np.abs(area(a)), columns) * weights).sum(-1) / weights.sum(-1)


def fit(a: Array, b: Array, columns: Columns) -> Array:
    """The worst of the similarities that the task's metrics put their thresholds on."""
    return np.minimum(iou(a, b), oks(a, b, columns)) if columns.keypoints else overlap(a, b, columns)


def turned_like(rows: Array, model: Array, columns: Columns) -> Array:
    """The same oriented boxes, written with the angle that is nearest to `model`'s. A quarter turn swaps the sides."""
    if not columns.angle:
        return rows
    quarters = np.rint((rows[:, ANGLE] - model[:, ANGLE]) / (np.pi / 2))
    rows = _with_sides_swapped(rows, quarters % 2 == 1)
    rows[:, ANGLE] -= quarters * (np.pi / 2)
    return rows


def long_side_first(rows: Array, columns: Columns) -> Array:
    """The same oriented boxes, each at least as wide as it is high. All ways to write one then have equal corners."""
    if not columns.angle:
        return rows
    _, size = centre_and_size(rows)
    rows = _with_sides_swapped(rows, swapped := size[:, 1] > size[:, 0])
    rows[swapped, ANGLE] += np.pi / 2
    return rows


def _with_sides_swapped(rows: Array, which: Array) -> Array:
    rows, (centre, size) = rows.copy(), centre_and_size(rows[which])
    rows[which, BOX] = from_centre(centre, size[:, ::-1])
    return rows
