"""Judging a stage whose output is rows of detections."""

from collections import Counter

import numpy as np

from parity.compare.detections import describe, match
from parity.compare.overlaps import VISIBLE
from parity.core.detections import BASIC_WIDTH, BOX, PLAIN, SCORE, Columns, Detections, centre_and_size
from parity.core.tensors import Array
from parity.stages.base import Comparison

HALF_STEP = 2.0**-10
"""Code that keeps boxes and scores in FP16 is correct, so its rounding is tolerated."""

SCORE_TOLERANCE = HALF_STEP
PIXEL_TOLERANCE = 0.02


def pixel_tolerance(rows: Array, least: float = PIXEL_TOLERANCE) -> Array:
    return least + HALF_STEP * np.abs(rows[:, BOX]).max(1, initial=0)


def misplacement(wanted: Array, got: Array, columns: Columns, pixels: Array | float, score: float) -> Array:
    """For each pair of rows, how far its angle or each of its key points is off. The tolerance is 1.

    An angle counts by how far it moves the box's ends. A key point that is not visible may be written as 0, 0.
    """
    ours, theirs = Detections(wanted, columns), Detections(got, columns)
    reach = (pixels + pixel_tolerance(wanted, 0))[:, None]
    if columns.angle:
        arm = np.abs(centre_and_size(wanted)[1]).max(1, initial=0) / 2
        return (np.maximum(np.abs(ours.angles - theirs.angles) - 4 * HALF_STEP, 0) * arm)[:, None] / reach
    points, others = ours.keypoints[..., :2], theirs.keypoints[..., :2]
    off = np.abs(points - others).max(2) / (reach + HALF_STEP * np.abs(points).max(2))
    if columns.point_values == 2:
        return off
    visibility, other = ours.keypoints[..., 2], theirs.keypoints[..., 2]
    hidden = (visibility < VISIBLE + score) & ~others.any(2)
    return np.where(hidden, 0, np.maximum(off, np.abs(visibility - other) / score))


def compare_rows(
    expected: Array,
    actual: Array,
    columns: Columns = PLAIN,
    *,
    pixels: float = PIXEL_TOLERANCE,
    score: float = SCORE_TOLERANCE,
    threshold: float | None = None,
) -> Comparison:
    """Every row must have its twin, save those whose score is within a hair of `threshold`."""
    if actual.ndim != 2 or actual.shape[1] not in (columns.width, expected.shape[1]):
        return Comparison.misshapen(actual, f"[N,{expected.shape[1]}]")
    matches = match(expected, actual, columns=columns)
    wanted, got = matches.pairs
    counts = Counter[str](matches.changes(pixel_tolerance(wanted, pixels), score))
    for change, rows in (("lost", matches.lost), ("new", matches.new)):
        excused = np.zeros(len(rows), bool) if threshold is None else np.abs(rows[:, SCORE] - threshold) <= score
        counts[change] = int((~(excused & np.isfinite(rows).all(1))).sum())
    pairs = {"boxes": (wanted[:, BOX], got[:, BOX]), "scores": (wanted[:, SCORE], got[:, SCORE])}
    if columns != PLAIN:
        name = "key points" if columns.keypoints else "angles"
        pairs[name] = wanted[:, BASIC_WIDTH : columns.width], got[:, BASIC_WIDTH : columns.width]
        counts[f"with other {name}"] = int((misplacement(wanted, got, columns, pixels, score) > 1).any(1).sum())
    if actual.shape[1] > columns.width:
        pairs["extras"] = wanted[:, columns.width :], got[:, columns.width :]
        counts["with other extras"] = int((~np.isclose(*pairs["extras"], 2 * HALF_STEP, HALF_STEP)).any(1).sum())
    faults = counts.total() - counts["kept"]
    summary = describe(counts)
    severity = faults + counts["kept"] * 1e-6
    return Comparison(summary if faults else None, summary, severity, pairs, not len(expected) and not len(actual))
