"""Detections: named views over the rows that stages pass on and that dumps hold.

A row is x1, y1, x2, y2, score and class, then an angle or key points if the head has them, then mask coefficients.
"""

from dataclasses import dataclass

import numpy as np

from parity.core.tensors import Array

X1, Y1, X2, Y2, SCORE, CLASS, ANGLE = range(7)
BOX, TOP_LEFT, BOTTOM_RIGHT = slice(X1, SCORE), slice(X1, X2), slice(X2, SCORE)
BASIC_WIDTH = CLASS + 1
BASIC, EXTRAS = slice(BASIC_WIDTH), slice(BASIC_WIDTH, None)
"""The columns that every detector has, and those after them."""
AFTER_BOX = slice(SCORE, None)

AREA_OF_BOX = 0.53
"""The share of its box that a person covers in COCO. OKS is relative to that area."""


@dataclass(frozen=True)
class Columns:
    """What a head's rows hold after their class."""

    angle: bool = False
    """In radians, clockwise in the image. The corners are those of the box before it is turned about its centre."""
    keypoints: int = 0
    point_values: int = 3
    """For each key point: x and y, and with 3 its visibility."""
    sigmas: tuple[float, ...] = ()
    """For each key point, how far labels of it scatter, as OKS takes it."""

    @property
    def width(self) -> int:
        """Of a final row. Mask coefficients follow, up to the restore stage."""
        return BASIC_WIDTH + self.angle + self.keypoints * self.point_values

    @property
    def points(self) -> slice:
        return slice(BASIC_WIDTH + self.angle, self.width)


PLAIN = Columns()


@dataclass(frozen=True, eq=False)
class Detections:
    """`rows` may have any leading axes. Each property is a view of it, so writing to one changes the rows."""

    rows: Array
    columns: Columns = PLAIN

    @classmethod
    def of(cls, boxes: Array, scores: Array, classes: Array, *extras: Array, columns: Columns = PLAIN) -> "Detections":
        return cls(np.column_stack([boxes, scores, classes, *extras]).astype(np.float32), columns)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Array | slice) -> "Detections":
        return Detections(self.rows[index], self.columns)

    @property
    def boxes(self) -> Array:
        return self.rows[..., BOX]

    @property
    def scores(self) -> Array:
        return self.rows[..., SCORE]

    @property
    def classes(self) -> Array:
        return self.rows[..., CLASS]

    @property
    def angles(self) -> Array:
        assert self.columns.angle
        return self.rows[..., ANGLE]

    @property
    def keypoints(self) -> Array:
        """`[..., key points, 2 or 3]`."""
        shape = *self.rows.shape[:-1], self.columns.keypoints, self.columns.point_values
        return self.rows[..., self.columns.points].reshape(shape)

    @property
    def coefficients(self) -> Array:
        return self.rows[..., self.columns.width :]

    @property
    def final(self) -> Array:
        """The rows without their mask coefficients."""
        return self.rows[..., : self.columns.width]


def centre_and_size(boxes: Array) -> tuple[Array, Array]:
    low, high = boxes[..., TOP_LEFT], boxes[..., BOTTOM_RIGHT]
    return (low + high) / 2, high - low


def from_centre(centre: Array, size: Array) -> Array:
    return np.concatenate([centre - size / 2, centre + size / 2], -1)
