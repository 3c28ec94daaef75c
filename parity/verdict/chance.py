"""How far two sound deployments of one model can differ by chance, when there are few results to average."""

import math
from collections.abc import Sequence

import numpy as np

from parity.core.results import Agreement
from parity.core.tensors import Array

INDEPENDENT = 10
"""The boxes or pixels of one image move together, and count as this many results at most."""
_SURE = 16.0
"""Twice the logarithm of a likelihood ratio: four standard errors with many values, and more with few."""


def chance(images: Sequence[Agreement]) -> float:
    """1 for a single result, falling as there are more."""
    return 1 / math.sqrt(max(sum(min(sum(image.counts.values()), INDEPENDENT) for image in images), 1))


def far_worse(distortion: float, sound: float, images: Sequence[Agreement], alike: bool = True) -> bool:
    """Whether `distortion` is too far above `sound` for chance. NaN is.

    Quantisations that are not `alike` differ in which tensors they round and in their calibration images.
    """
    least, spread = (1.35, 1.25) if alike else (1.7, 3.0)
    return not distortion <= sound * (least + spread * chance(images))


def ruined(image: Agreement) -> bool:
    """Whether one image has lost more than a sound quantisation takes from any. A lone result may flip."""
    return image.loss > 0.5 + 0.5 * chance([image])


def one_sided(values: Array, floor: Array | float, weights: Array) -> bool:
    """Whether the mean of `values` is above that of `floor`, by more than their own scatter explains.

    Each counts for its weight, and NaN for nothing. The tenth at each end is pulled in, since noise has a long tail.
    """
    known = np.isfinite(values)
    values, floor, weights = (array[known] for array in np.broadcast_arrays(values, floor, weights))
    if len(values) < 3:
        return False
    values = np.clip(values, *np.sort(values)[[len(values) // 10, -1 - len(values) // 10]])
    excess = np.average(values - floor, weights=weights)
    return bool(excess > 0 and weights.sum() * np.log1p(excess**2 / (values.var() + 1e-20)) > _SURE)
