"""Boxes that are written in one format and read in another."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import numpy as np

from parity.core.detections import BOTTOM_RIGHT, BOX, TOP_LEFT
from parity.core.tensors import Array
from parity.diagnose.causes import offsets
from parity.diagnose.causes.base import Cause

_Pair = tuple[Array, Array]
_FORMS: dict[str, tuple[Callable[[Array, Array], _Pair], Callable[[Array, Array], _Pair]]] = {
    "centre and size": (lambda a, b: ((a + b) / 2, b - a), lambda a, b: (a - b / 2, a + b / 2)),
    "left, top and size": (lambda a, b: (a, b - a), lambda a, b: (a, a + b)),
    "corners": (lambda a, b: (a, b), lambda a, b: (a, b)),
}
"""From two corners to the form, and back."""


@dataclass(frozen=True)
class Misread:
    words: str
    apply: Callable[[Array], Array]
    """From the right corners, `[N,4]`, to the ones that result."""
    by_class: bool = False
    """`apply` takes whole rows."""

    def cause(self, stage: str, where: str = "") -> Cause:
        if self.by_class:
            return offsets.offset_cause(stage, self.words)
        fix = "Convert once, to x1 = cx - w / 2 and x2 = cx + w / 2, and y likewise. cv::Rect is x1, y1, w, h."
        return Cause(stage, "box-format", f"{where}{self.words}", fix, {"format": self.words})


def _mixed(written: str, read: str) -> Misread:
    def apply(boxes: Array) -> Array:
        return np.hstack(_FORMS[read][1](*_FORMS[written][0](boxes[:, TOP_LEFT], boxes[:, BOTTOM_RIGHT])))

    return Misread(f"boxes given as {written} are read as {read}", apply)


MISREADS = (
    *(_mixed(written, read) for written, read in permutations(_FORMS, 2)),
    Misread("boxes have y before x", lambda boxes: boxes[:, [1, 0, 3, 2]]),
    Misread(
        "a box's whole size, not half of it, lies on each side of its centre",
        lambda boxes: boxes[:, BOX] + (boxes[:, BOX] - boxes[:, [2, 3, 0, 1]]) / 2,
    ),
)
LEFT_OFFSETS = tuple(
    Misread("is left in the boxes that are returned", partial(offsets.moved, step=step), True) for step in offsets.STEPS
)
