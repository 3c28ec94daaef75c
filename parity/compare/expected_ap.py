"""The loss of mAP50-95 to expect from a change in detections, when there are no labels.

Labels are imagined from the reference: each of its boxes is an object with the probability of its score, and lies
further from that object the lower the score. Both sides are scored against these, in expectation. Taking the
reference's boxes as certain instead would count every flicker as a loss, most of which labels do not see.

The constants were set on half of the models of `benchmarks.verdicts`; docs/benchmarks.md has the other half's figures.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from parity.compare.detections import iou
from parity.core.detections import CLASS, SCORE
from parity.core.tensors import Array

LOWEST_SCORE = 0.025
"""Detections are wanted down to here, so that an object whose score sinks is ranked lower rather than lost."""

Overlap: TypeAlias = Callable[[Array, Array], Array]

_SIDE, _SCORE, _CHANCE, _SHIFT = range(4)
_OBJECT_SCORE = 0.05
_NEAR_CUT, _FAINT_OBJECTS = 0.2, 4
"""An object this near a high threshold may slip under it, and stands for this many fainter ones on both sides."""
_SLACK = 1 - np.linspace(0.5, 0.95, 10)
"""What each of COCO's thresholds allows of 1 - IoU."""
_BEST_MISFIT, _MISFIT_SLOPE = 0.03, 0.7
"""A box's mean 1 - IoU with its object, at score 1 and for each unit below."""
_GAIN = 1.33
"""Scores understate how many boxes are right, so labels show more of a loss than the imagined ones do."""
_NOISE_SHARE, _NOISE_SIZE = 0.25, 0.15
"""The reference's own order is partly chance, so labels show only this share of a slight change of order, and all of
one far above this size."""


def drop_terms(
    reference: Array, actual: Array, cut: float = 0.0, overlap: Overlap = iou, further: Sequence[Overlap] = ()
) -> Array:
    """A row for each detection of one image: side (1 for `actual`), score, chance of an object, and shifts.

    Neither side has scores under `cut`. A shift is 1 less the overlap with the object: first by `overlap`, then by each
    of `further`, such as of masks, which get the row numbers of the pairs in `reference` and in `actual`.
    """
    objects = np.flatnonzero(reference[:, SCORE] > _OBJECT_SCORE)
    found = np.flatnonzero(np.isfinite(actual).all(1) & (actual[:, SCORE] > LOWEST_SCORE))
    chances, scores = reference[objects, SCORE], actual[found, SCORE]
    alike = reference[objects, None, CLASS] == actual[found, CLASS]
    fit = np.where(alike, overlap(reference[objects, None], actual[found]), 0)
    # Evaluators give an object to the strongest box that overlaps it enough, so score counts too.
    affinity, partners = np.where(fit > 0.5, fit * scores**0.25, 0), np.full(len(objects), -1)
    for index in np.argsort(-chances, kind="stable"):
        if affinity[index].any():
            partners[index] = affinity[index].argmax()
            affinity[:, partners[index]] = 0
    left, right = np.flatnonzero(partners >= 0), partners[partners >= 0]

    ours, theirs = (np.zeros((len(rows), _SHIFT + 1 + len(further))) for rows in (objects, found))
    ours[:, _SCORE] = ours[:, _CHANCE] = chances
    theirs[:, _SIDE], theirs[:, _SCORE], theirs[right, _CHANCE] = 1, scores, chances[left]
    for column, overlaps in enumerate(
        [fit[left, right], *(one(objects[left], found[right]) for one in further)], _SHIFT
    ):
        theirs[right, column] = 1 - overlaps
    return np.concatenate([ours, theirs, *(_under_the_cut(ours, partners < 0, cut) if cut > _OBJECT_SCORE else ())])


def _under_the_cut(objects: Array, lost: Array, cut: float) -> list[Array]:
    """Rows for what a high threshold hides. Without them, every box that wavers around it would count as lost."""
    near = objects[:, _CHANCE] < cut + _NEAR_CUT
    slipped, faint = objects[near & lost], objects[near].repeat(_FAINT_OBJECTS, 0)
    slipped[:, _SIDE], slipped[:, _SCORE] = 1, cut
    faint[:, _SCORE] = faint[:, _CHANCE] = cut / 2
    return [slipped, faint, faint + (np.arange(faint.shape[1]) == _SIDE)]


def expected_drop(rows: Array, shift: int = 0, best_misfit: float = _BEST_MISFIT) -> float:
    """From the `drop_terms` of all images, by the `shift`-th of their overlaps.

    Classes are ranked together, since few images leave few boxes in each.
    """
    ours, theirs = rows[rows[:, _SIDE] == 0], rows[rows[:, _SIDE] == 1]
    if not len(ours):
        return 0.0
    theirs = theirs[np.argsort(-theirs[:, _SCORE], kind="stable")]
    chances = theirs[:, _CHANCE]
    in_place = _hits(chances, 0 * chances, best_misfit)
    ranked = np.sort(ours[:, _CHANCE])[::-1]
    whole = _summed_precision(_hits(ranked, 0 * ranked, best_misfit))
    in_order = _summed_precision(in_place[np.argsort(-chances, kind="stable")])
    reordered = _summed_precision(in_place)
    moved = _summed_precision(_hits(chances, theirs[:, _SHIFT + shift], best_misfit))
    objects = ranked.sum()
    order = max(in_order - reordered, 0) / objects
    shown = _NOISE_SHARE + (1 - _NOISE_SHARE) * order / (order + _NOISE_SIZE)
    return float(np.clip(_GAIN * ((whole - moved) / objects - (1 - shown) * order), 0, 1))


def _hits(chances: Array, shifts: Array, best_misfit: float) -> Array:
    """For each detection and each IoU threshold, the probability that it counts as right."""
    misfit = best_misfit + _MISFIT_SLOPE * np.maximum(1 - chances[:, None], 0)
    # The reference's misfit follows a Rayleigh distribution, and the shift adds to it in quadrature.
    return chances[:, None] * -np.expm1(-np.pi / 4 * np.maximum(_SLACK**2 - shifts[:, None] ** 2, 0) / misfit**2)


def _summed_precision(hits: Array) -> float:
    precision = (hits.cumsum(0) - hits + 1) / np.arange(1, len(hits) + 1)[:, None]
    return float((hits * precision).sum(0).mean())
