"""Masks that lie beside their objects."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from parity.core.detections import BOX, EXTRAS
from parity.core.tensors import Array, first
from parity.diagnose.causes import resamplers
from parity.diagnose.causes.base import Cause, Observation
from parity.stages.masks import Masks, binary, mask_iou

_IMAGES, _MASKS = 3, 4
_REACH = 8
_MOVES = [ends for ends in product((1, -1, 0), repeat=2) if any(ends)]
_GAIN = 5
"""A shift must shrink the wrong pixels this many times."""


def explain_masks(seen: Sequence[Observation]) -> list[Cause] | None:
    fits = [fit for one in seen[:_IMAGES] if (fit := _fit_shift(one))]
    before, after = sum(fit[0] for fit in fits), sum(fit[1] for fit in fits)
    if not before or after * _GAIN > before:
        return None
    _, _, name, shift = max(fits, key=lambda fit: np.abs(fit[3]).max())
    down, across = (f"{a:.2g}" if abs(a - b) < 0.6 else f"{a:.2g} to {b:.2g}" for a, b in shift + 0.0)
    message = f"boxes match, but on {name} the masks lie {down} pixels down and {across} to the right"
    fix = "Upsample the logits to the input's size, with half-pixel centres, before cutting off the padding."
    return [Cause(Masks.name, "mask-shift", message, fix, {"image": name, "shift": shift.mean(1).tolist()})]


def _fit_shift(seen: Observation) -> tuple[int, int, str, Array] | None:
    """The wrong pixels before and after, and for each axis the shift at its two ends: cutting a pad also rescales."""
    stage, got = seen.pipeline.stages[Masks.name], first(seen.actual)
    assert isinstance(stage, Masks)
    rows, prototypes = stage.operands(seen.given)
    if got.shape != (len(rows), *stage.size):
        return None
    wanted, parts = first(stage.reference(seen.sample, seen.given)), []
    for index in np.argsort(-wanted.sum((1, 2), dtype=int))[:_MASKS]:
        twin = max(binary(got), key=lambda mask: mask_iou(wanted[index], mask))
        window = zip(stage.window(rows[index, BOX] + _REACH * np.array([-1, -1, 1, 1])), stage.size, strict=True)
        axes = [np.arange(side)[part][:: 1 + (part.stop - part.start) // 100] for part, side in window]
        logits = np.tensordot(rows[index, EXTRAS], prototypes[0], 1)[..., None]
        parts.append((logits, rows[index, [[1, 3], [0, 2]]], axes, twin[np.ix_(*axes)]))

    def wrong(shift: Array) -> int:
        """The box that crops a mask may or may not have moved with it."""
        counts = np.zeros(2, int)
        for logits, box, axes, mask in parts:
            moved = [a - np.interp(a, (0, n), ends) for a, n, ends in zip(axes, stage.size, shift, strict=True)]
            down, across = ((moved[i] + 0.5) * logits.shape[i] / stage.size[i] - 0.5 for i in (0, 1))
            positive = resamplers.sample(logits, down, across)[..., 0] > 0
            for variant, places in enumerate((axes, moved)):
                inside = np.outer(*((at >= low) & (at < high) for at, (low, high) in zip(places, box, strict=True)))
                counts[variant] += np.count_nonzero((positive & inside) != mask)
        return int(counts.min())

    before, grid = wrong(np.zeros((2, 2))), sorted(range(-_REACH, _REACH + 1, 4), key=abs)
    shift = min((np.array([[y, y], [x, x]], float) for y, x in product(grid, grid)), key=wrong)
    least = wrong(shift)
    for step in (2, 1, 0.5, 1, 0.5, 0.25):
        for _, ends, axis in product(range(2), _MOVES, (0, 1)):
            moved = shift.copy()
            moved[axis] += np.multiply(ends, step)
            if least and (count := wrong(moved)) < least:
                shift, least = moved, count
    return before, least, seen.sample.name, shift
