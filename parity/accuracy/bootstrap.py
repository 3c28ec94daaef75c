"""The paired bootstrap: both sides are scored on the same resamplings of the images."""

import math
from statistics import NormalDist

import numpy as np

from parity.core.tensors import Array

_SEED = 0


def draw_weights(images: int) -> Array:
    """`[images, draws]`: how often each image is drawn. The draws only estimate a spread, which takes few."""
    draws = min(500, max(100, 100_000 // images))
    generator = np.random.default_rng(_SEED)
    columns = [np.bincount(generator.integers(images, size=images), minlength=images) for _ in range(draws)]
    return np.column_stack([column.astype(np.uint8) for column in columns])


def margin(differences: Array, images: int, tail: float) -> float:
    """How far the true drop may lie to one side of the measured one, but for a chance of `tail`.

    The draws' spread is laid around the measured drop. Their percentiles would be biased, since every draw loses
    some of the rare classes.
    """
    differences = differences[np.isfinite(differences)]
    if images < 2 or len(differences) < 2:
        return 1.0
    return float(differences.std(ddof=1)) * math.sqrt(images / (images - 1)) * student(1 - tail, images - 1)


def student(share: float, freedom: int) -> float:
    """A quantile of Student's t, by Peizer and Pratt's approximation."""
    if freedom == 1:
        return math.tan(math.pi * (share - 0.5))
    z = NormalDist().inv_cdf(share)
    return math.sqrt(freedom * math.expm1(z * z * (freedom - 5 / 6) / (freedom - 2 / 3 + 0.1 / freedom) ** 2))


def images_needed(images: int, half_width: float, room: float) -> int:
    """About how many images would narrow an interval to `room`, with a quarter to spare; to two figures."""
    needed = math.ceil(1.25 * images * max(half_width / max(room, 1e-4), 1) ** 2)
    step = 10 ** max(len(str(needed)) - 2, 0)
    return math.ceil(needed / step) * step
