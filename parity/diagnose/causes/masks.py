"""Masks that lie beside their objects."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from parity.core.tensors import Array, first
from parity.diagnose.causes import resamplers
from parity.diagnose.causes.base import Cause, Seen
from parity.stages.masks import Masks, binary, mask_iou

_IMAGES, _MASKS = 3, 4
_GAIN = 5
"""A shift must shrink the wrong pixels this many times."""


def explain_masks(seen: Sequence[Seen]) -> list[Cause] | None:
    fits = [fit for one in seen[:_IMAGES] if (fit := _fit_shift(one))]
    before, after = (sum(fit[side] for fit in fits) for side in (0, 1))
    if not before or after * _GAIN > before:
        return None
    _, _, name, shift = max(fits, key=lambda fit: np.abs(fit[3]).max())
    down, across = (f"{a:.2g}" if abs(a - b) < 0.6 else f"{a:.2g} to {b:.2g}" for a, b in shift + 0.0)
    message = f"boxes match, but on {name} the masks lie {down} pixels down and {across} to the right"
    fix = "Upsample the logits to the input's size, with half-pixel centres, before cutting off the padding."
    return [Cause(Masks.name, "mask-shift", message, fix, {"image": name, "shift": shift.mean(1).tolist()})]


def _fit_shift(seen: Seen) -> tuple[int, int, str, Array] | None:
    """The wrong pixels before and after, and for each axis the shift at its two ends: cutting a pad also rescales."""
    stage, got = seen.pipeline.stages[Masks.name], first(seen.actual)
    assert isinstance(stage, Masks)
    rows, prototypes = stage.inputs(seen.given)
    if got.shape != (len(rows), *stage.size):
        return None
    wanted, parts = first(stage.reference(seen.sample, seen.given)), []
    for index in np.argsort(-wanted.sum((1, 2), dtype=int))[:_MASKS]:
        twin = max(binary(got), key=lambda mask: mask_iou(wanted[index], mask))
        # The box's own edge may or may not have moved with the mask, so a margin inside it is left out.
        window = zip(stage.window(rows[index, :4]), stage.size, strict=True)
        down, across = (np.arange(side)[part][:: 1 + (part.stop - part.start) // 120] for part, side in window)
        down, across = (axis[(axis >= axis[:1] + 4) & (axis <= axis[-1:] - 4)] for axis in (down, across))
        logits = np.tensordot(rows[index, 6:], prototypes[0], 1)[..., None]
        parts.append((logits, down, across, twin[np.ix_(down, across)]))

    def wrong(shift: Array) -> int:
        count = 0
        for logits, *axes, mask in parts:
            positions = [
                (axis - np.interp(axis, (0, side), ends) + 0.5) * cells / side - 0.5
                for axis, side, ends, cells in zip(axes, stage.size, shift, logits.shape, strict=False)
            ]
            count += np.count_nonzero((resamplers.sample(logits, positions[0], positions[1])[..., 0] > 0) != mask)
        return int(count)

    shift = np.zeros((2, 2))
    before = least = wrong(shift)
    for step in (4, 2, 1, 0.5, 0.25):
        for _, axis, ends in product(range(3), (0, 1), ((1, 1), (-1, -1), (1, -1), (-1, 1))):
            moved = shift.copy()
            moved[axis] += np.multiply(ends, step)
            if least and (count := wrong(moved)) < least:
                shift, least = moved, count
    return before, least, seen.sample.name, shift
