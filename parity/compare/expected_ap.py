"""The loss of mAP50-95 to expect from a change in detections, when there are no labels.

Labels are imagined from the reference: each of its boxes is an object with the probability of its score, and lies
further from that object the lower the score. Both sides are scored against these, in expectation. Taking the
reference's boxes as certain instead would count every flicker as a loss, most of which labels do not see.
"""

import numpy as np

from parity.compare.detections import iou
from parity.core.tensors import Array

LOWEST_SCORE = 0.025
"""Detections are wanted down to here, so that an object whose score sinks is ranked lower rather than lost."""

_OBJECT_SCORE = 0.1
_SLACK = 1 - np.linspace(0.5, 0.95, 10)
"""What each of COCO's thresholds allows of 1 - IoU."""
_BEST_MISFIT, _MISFIT_SLOPE = 0.01, 0.9
"""A box's mean 1 - IoU with its object, at score 1 and for each unit below. Fitted: see docs/benchmarks.md."""


def drop_terms(reference: Array, actual: Array) -> Array:
    """A row for each detection of one image: side (1 for `actual`), score, chance of an object, shift as 1 - IoU."""
    objects = reference[reference[:, 4] > _OBJECT_SCORE]
    actual = actual[np.isfinite(actual[:, :6]).all(1)]
    theirs = np.column_stack([np.ones(len(actual)), actual[:, 4], np.zeros((len(actual), 2))])
    overlap = np.where(objects[:, None, 5] == actual[:, 5], iou(objects[:, None], actual), 0)
    # Evaluators give an object to the strongest box that overlaps it enough, so score counts too.
    affinity = np.where(overlap > 0.5, overlap * actual[:, 4] ** 0.25, 0)
    for index in np.argsort(-objects[:, 4], kind="stable"):
        if affinity[index].any():
            best = affinity[index].argmax()
            theirs[best, 2:] = objects[index, 4], 1 - overlap[index, best]
            affinity[:, best] = 0
    ours = np.column_stack([np.zeros(len(objects)), objects[:, 4], objects[:, 4], np.zeros(len(objects))])
    return np.concatenate([ours, theirs])


def expected_drop(rows: Array) -> float:
    """From the `drop_terms` of all images. Classes are ranked together, since few images leave few boxes in each."""
    ours, theirs = rows[rows[:, 0] == 0], rows[rows[:, 0] == 1]
    objects = ours[:, 2].sum()
    return max(0.0, float((_summed_precision(ours) - _summed_precision(theirs)) / objects)) if objects else 0.0


def _summed_precision(rows: Array) -> float:
    rows = rows[np.argsort(-rows[:, 1], kind="stable")]
    chance, shift = rows[:, 2:3], rows[:, 3:4]
    misfit = _BEST_MISFIT + _MISFIT_SLOPE * np.maximum(1 - chance, 0)
    # The reference's misfit follows a Rayleigh distribution, and the shift adds to it in quadrature.
    hits = chance * -np.expm1(-np.pi / 4 * np.maximum(_SLACK**2 - shift**2, 0) / misfit**2)
    precision = (hits.cumsum(0) - hits + 1) / np.arange(1, len(rows) + 1)[:, None]
    return float((hits * precision).sum(0).mean())
