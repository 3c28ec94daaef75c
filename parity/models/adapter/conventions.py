"""The known, exact ways in which a deployment may write a quantity. Nothing here is fitted, so no fault can hide in it.

Each reads an array of `[channels, cells]`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from parity.core.detections import Columns
from parity.core.tensors import Array, DeviceArray
from parity.models.adapter import arrays

CORNERS, CENTRE = "corners", "centre and size"
_TO_CORNERS = {
    CORNERS: np.eye(4),
    CENTRE: np.array([[1, 0, -0.5, 0], [0, 1, 0, -0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]]),
    "left, top and size": np.array([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]]),
    "corners with y first": np.eye(4)[[1, 0, 3, 2]],
}
BOX_FORMATS = tuple(_TO_CORNERS)

_LEAST_PROBABILITY = 5e-4
"""Under the lowest score that is ever counted. The logarithm of a smaller one would be mostly rounding."""


def _same(values: DeviceArray) -> DeviceArray:
    return values


@dataclass(frozen=True)
class Convention:
    words: str = ""
    read: Callable[[DeviceArray], DeviceArray] = _same
    """To the reference's way of writing."""
    lose: Callable[[Array], Array] | None = None
    """What comes back of the reference's own values, if that is not all of them."""


AS_IT_IS = Convention()


def _times(matrix: Array, values: DeviceArray) -> DeviceArray:
    return arrays.beside(values, matrix) @ values


def _scaled(factors: Array, values: DeviceArray) -> DeviceArray:
    return arrays.beside(values, factors[:, None]) * values


def of_boxes(own: str | None, size: tuple[int, int], formats: tuple[str, ...] = BOX_FORMATS) -> Iterator[Convention]:
    """For boxes in pixels. If their `own` format is not known, only their unit may differ."""
    sides = np.array([size[1], size[0]] * 2, np.float32)
    yield AS_IT_IS
    yield Convention("its boxes are in 0 to 1", partial(_scaled, sides))
    for name in (name for name in formats if own and name != own):
        back = np.linalg.inv(_TO_CORNERS[str(own)])
        yield Convention(f"its boxes are {name}", partial(_times, np.float32(back @ _TO_CORNERS[name])))
        unit = np.float32(back @ np.diag(sides) @ _TO_CORNERS[name])
        yield Convention(f"its boxes are {name}, in 0 to 1", partial(_times, unit))


def of_points(columns: Columns, size: tuple[int, int]) -> list[Convention]:
    """For key points in pixels, with or without a visibility each."""
    factors = np.array([size[1], size[0], 1][: columns.point_values] * columns.keypoints, np.float32)
    return [
        AS_IT_IS,
        *[Convention("its key points are in 0 to 1", partial(_scaled, factors))] * bool(columns.keypoints),
    ]


def decoded(grids: Sequence[tuple[int, ...]], strides: Sequence[int]) -> Convention:
    """For boxes whose centre is in cells from their cell's corner, and whose size is the logarithm of cells."""
    cells = np.hstack([np.indices(grid, np.float32)[::-1].reshape(2, -1) for grid in grids])
    steps = np.repeat(strides, np.prod(grids, 1)).astype(np.float32)

    def read(boxes: DeviceArray) -> DeviceArray:
        boxes = boxes / arrays.beside(boxes, steps)
        return arrays.joined([boxes[:2] - arrays.beside(boxes, cells), arrays.log(boxes[2:].clip(1e-6, None))])

    return Convention("its boxes are decoded to pixels", read)


def _logit(values: DeviceArray) -> DeviceArray:
    values = values.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return arrays.log(values / (1 - values))


def _log(values: DeviceArray) -> DeviceArray:
    return arrays.log(values.clip(_LEAST_PROBABILITY / 5, None))


BEFORE_SIGMOID = Convention("its scores are logits", arrays.sigmoid)
BEFORE_SOFTMAX = Convention("its scores are logits", arrays.softmax)
AFTER_SIGMOID = Convention("it ends in a sigmoid", _logit, lambda values: _logit(arrays.sigmoid(values)))
AFTER_SOFTMAX = Convention("it ends in a softmax", _log, lambda values: _log(arrays.softmax(values)))
