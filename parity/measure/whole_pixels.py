"""Boxes that a program has rounded to whole pixels, which is no fault, and so no part of its drop."""

import numpy as np

from parity.compare.detections import match
from parity.core.detections import BOX
from parity.core.tensors import Array

_MOST_SHIFT = 1.5
"""In pixels: what truncating a corner and then a size moves an edge by, with half a pixel for the way to restore it."""


def are_whole(rows: Array) -> bool:
    return bool(len(rows)) and not (rows[:, BOX] % 1).any()


def unrounded(expected: Array, actual: Array) -> Array:
    """`actual`, less the shift that its edges have in common, and each up to half a pixel nearer to `expected`."""
    matches = match(expected, actual)
    wanted, got = (rows[:, BOX] for rows in matches.pairs)
    if not len(wanted):
        return actual
    got = got - np.median(got - wanted, 0).clip(-_MOST_SHIFT, _MOST_SHIFT)
    rows = actual.astype(np.float32)
    rows[matches.right, BOX] = wanted.clip(got - 0.5, got + 0.5)
    return rows
