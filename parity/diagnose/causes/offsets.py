"""Mistakes with the offset that keeps classes apart in one NMS: each box is moved by its class times a large step."""

from collections.abc import Callable, Iterator

import numpy as np

from parity.core.detections import BOTTOM_RIGHT, BOX, CLASS, TOP_LEFT
from parity.core.tensors import Array
from parity.diagnose.causes.base import Cause

STEPS = (7680, 4096)
"""Ultralytics' step, and the one that it had before."""
_SMALL_STEPS = (1, 10, 32, 64, 100, 128, 256)


def offset_cause(stage: str, words: str) -> Cause:
    fix = (
        "In a float32 copy of the boxes, add the class times a step larger than the input to x and y of both corners. "
        "Add nothing to widths and heights, and return the boxes as they were."
    )
    return Cause(stage, "class-offset", f"the offset that keeps classes apart {words}", fix)


def moved(rows: Array, step: float, times: tuple[int, int] = (1, 1)) -> Array:
    """The boxes, with the offset added so many times to each of the two corners."""
    return rows[..., BOX] + rows[..., CLASS, None].astype(np.float64) * step * np.repeat(times, 2)


def _as_rect(rows: Array) -> Array:
    boxes = moved(rows, STEPS[0])
    return np.concatenate([boxes[..., TOP_LEFT], boxes[..., TOP_LEFT] + boxes[..., BOTTOM_RIGHT]], -1)


def mistakes() -> Iterator[tuple[str, Callable[[Array], Array], float]]:
    """What is wrong, the boxes that NMS then compares whatever their class, and the odds against right code."""
    yield "is added to widths and heights too", lambda rows: moved(rows, STEPS[0], (1, 2)), 0.02
    yield "is added to corners that are then read as left, top and size", _as_rect, 0.005
    yield "is added to the top left corner alone", lambda rows: moved(rows, STEPS[0], (1, 0)), 0.003
    for step in STEPS:
        words = "is added in FP16, which rounds the boxes or overflows"
        yield words, lambda rows, step=step: moved(rows, step).astype(np.float16).astype(np.float32), 0.001  # type: ignore[misc]
    for step in _SMALL_STEPS:
        yield f"is only about {step} pixels", lambda rows, step=step: moved(rows, step), 0.0005  # type: ignore[misc]
