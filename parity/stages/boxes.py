"""Judging a stage whose output is rows of detections."""

from collections import Counter

import numpy as np

from parity.compare.detections import describe, match
from parity.core.detections import BASIC_WIDTH, BOX, EXTRAS, SCORE
from parity.core.tensors import Array
from parity.stages.base import Comparison

HALF_STEP = 2.0**-10
"""Code that keeps boxes and scores in FP16 is correct, so its rounding is tolerated."""

SCORE_TOLERANCE = HALF_STEP
PIXEL_TOLERANCE = 0.02


def pixel_tolerance(rows: Array, least: float = PIXEL_TOLERANCE) -> Array:
    return least + HALF_STEP * np.abs(rows[:, BOX]).max(1, initial=0)


def compare_rows(
    expected: Array,
    actual: Array,
    *,
    pixels: float = PIXEL_TOLERANCE,
    score: float = SCORE_TOLERANCE,
    threshold: float | None = None,
) -> Comparison:
    """Every row must have its twin, save those whose score is within a hair of `threshold`."""
    if actual.ndim != 2 or actual.shape[1] not in (BASIC_WIDTH, expected.shape[1]):
        return Comparison.misshapen(actual, f"[N,{expected.shape[1]}]")
    matches = match(expected, actual)
    wanted, got = matches.pairs
    counts = Counter[str](matches.changes(pixel_tolerance(wanted, pixels), score))
    for change, rows in (("lost", matches.lost), ("new", matches.new)):
        excused = np.zeros(len(rows), bool) if threshold is None else np.abs(rows[:, SCORE] - threshold) <= score
        counts[change] = int((~(excused & np.isfinite(rows).all(1))).sum())
    pairs = {"boxes": (wanted[:, BOX], got[:, BOX]), "scores": (wanted[:, SCORE], got[:, SCORE])}
    if actual.shape[1] > BASIC_WIDTH:
        pairs["extras"] = wanted[:, EXTRAS], got[:, EXTRAS]
        counts["with other extras"] = int((~np.isclose(*pairs["extras"], 2 * HALF_STEP, HALF_STEP)).any(1).sum())
    faults = counts.total() - counts["kept"]
    summary = describe(counts)
    severity = faults + counts["kept"] * 1e-6
    return Comparison(summary if faults else None, summary, severity, pairs, not len(expected) and not len(actual))
