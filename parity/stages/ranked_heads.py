"""Heads that need no NMS: a list of the best boxes, and a transformer's queries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from parity.compare.detections import match
from parity.core.detections import (
    BASIC_WIDTH,
    BOTTOM_RIGHT,
    BOX,
    CLASS,
    EXTRAS,
    SCORE,
    TOP_LEFT,
    Detections,
    centre_and_size,
    from_centre,
)
from parity.core.tensors import Array, DeviceArray
from parity.stages.distributions import distribution
from parity.stages.heads import Head, corners

if TYPE_CHECKING:
    from torch import Tensor

_NOTHING = 0.005
"""Runtimes approximate the sigmoid, which orders scores this small by chance."""
_FAINT = 0.1
"""A query with no better score may come or go when the scores that chose the queries are nearly tied."""


@dataclass(frozen=True)
class RowsHead(Head):
    """`[B, K, 6+E]`: the K best boxes, each with its score, its class and `extras` values, as a top-k left them."""

    class_count: int
    extras: int = 0
    centred: bool = False
    """A box is its centre and size. Otherwise it is two corners."""
    size: tuple[int, int] = (1, 1)
    """The input's height and width, if boxes are fractions of them."""
    reorders = True

    @property
    def must_clip(self) -> bool:  # type: ignore[override]
        return self.size == (1, 1)

    @property
    def classes(self) -> int:
        return self.class_count

    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        rows = outputs[0]
        boxes = corners(rows[..., TOP_LEFT], rows[..., BOTTOM_RIGHT]) if self.centred else rows[..., BOX]
        own = (rows[..., CLASS:BASIC_WIDTH] - rows.new_tensor(range(self.classes))).abs() < 0.5
        return boxes * rows.new_tensor(self.size[::-1] * 2), rows[..., SCORE:CLASS] * own.float(), rows[..., EXTRAS]

    def parts(self, outputs: Sequence[DeviceArray]) -> dict[str, DeviceArray]:
        rows = outputs[0]
        return {"boxes": rows[..., BOX], "scores": rows[..., SCORE], "classes": rows[..., CLASS]} | self.extra_parts(
            rows[..., EXTRAS].swapaxes(1, 2)
        )

    def detections(self, outputs: Sequence[Array]) -> Array:
        """One image's rows, with corners in network pixels."""
        rows = outputs[0].astype(np.float32)
        boxes = from_centre(rows[:, TOP_LEFT], rows[:, BOTTOM_RIGHT]) if self.centred else rows[:, BOX]
        rows[:, BOX], rows[:, CLASS] = boxes * np.array(self.size[::-1] * 2, np.float32), np.rint(rows[:, CLASS])
        return rows

    def partners(self, wanted: Sequence[Array], got: Sequence[Array]) -> tuple[Array, Array]:
        """Rows near the list's end have no partner: which of the nearly tied ones got in is chance."""
        sides = self.detections(wanted), self.detections(got)
        cut = _cut(*sides)
        ours = np.flatnonzero(sides[0][:, SCORE] > min(1.5 * cut, cut + _FAINT / 2) + _NOTHING)
        matches = match(sides[0][ours], sides[1])
        same = np.equal(*(rows[:, CLASS] for rows in matches.pairs))
        return ours[matches.left[same]], matches.right[same]

    def aligned(self, wanted: Sequence[Array], got: Sequence[Array]) -> list[Array]:
        """A row with no partner keeps its box. Its score is off by what it lacks, against the rows left over."""
        (left, right), rows = self.partners(wanted, got), wanted[0].astype(np.float32)
        lost = np.setdiff1d(np.arange(len(rows)), left)
        lost, new = lost[np.argsort(-rows[lost, SCORE])], -np.sort(-np.delete(got[0][:, SCORE], right))
        cut = _cut(rows, got[0])
        near = np.maximum(rows[lost, SCORE], new) <= max(3 * cut, cut + _FAINT / 2)
        rows[lost, SCORE] = np.where(near, new, cut - np.abs(new - cut))
        rows[left] = got[0][right]
        return [rows, *got[1:]]


def _cut(*sides: Array) -> float:
    """The score that a row needs to be in both lists."""
    return max(0.0, *(float(rows[:, SCORE].min()) for rows in sides))


@dataclass(frozen=True)
class QueryHead(Head):
    """For each query, class scores and a box: centre and size, as fractions of the input's sides.

    `[B,Q,C]` and `[B,Q,4]` in either order, or one `[B,Q,4+C]`.
    """

    size: tuple[int, int]
    activation: Literal["softmax", "sigmoid", "none"]
    """After a softmax, the last class stands for no object."""
    boxes_first: bool = False
    must_clip = False

    @property
    def reorders(self) -> bool:  # type: ignore[override]
        """Models with sigmoid scores choose their queries by a top-k. DETR's are learned, and keep their places."""
        return self.activation != "softmax"

    @property
    def classes(self) -> int:
        if len(self.shapes) == 1:
            return self.shapes[0][2] - 4
        return self.shapes[self.boxes_first][2] - (self.activation == "softmax")

    def parts(self, outputs: Sequence[DeviceArray]) -> dict[str, DeviceArray]:
        if len(self.shapes) == 1:
            return {"boxes": outputs[0][..., :4], "scores": outputs[0][..., 4:]}
        return {"boxes": outputs[not self.boxes_first], "scores": outputs[self.boxes_first]}

    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        boxes, scores = self.parts(outputs).values()
        if self.activation != "none":
            scores = scores.sigmoid() if self.activation == "sigmoid" else scores.softmax(-1)[..., :-1]
        scale = boxes.new_tensor(self.size[::-1] * 2)
        return corners(boxes[..., TOP_LEFT], boxes[..., BOTTOM_RIGHT]) * scale, scores, boxes[..., :0]

    def _best(self, outputs: Sequence[Array]) -> Array:
        """One image's queries as rows with no class."""
        boxes, scores = self.parts(outputs).values()
        best = scores.max(1) if self.activation == "none" else distribution(scores.max(1)[:, None], 1, False)[:, 1]
        in_pixels = from_centre(boxes[:, TOP_LEFT], boxes[:, BOTTOM_RIGHT]) * (self.size[::-1] * 2)
        return Detections.of(in_pixels, best, np.zeros(len(best))).rows

    def partners(self, wanted: Sequence[Array], got: Sequence[Array]) -> tuple[Array, Array]:
        matches = match(self._best(wanted), self._best(got))
        ours, theirs = matches.pairs
        # A faint query that has left may have a neighbour, which is not the same query.
        near = np.abs(ours - theirs)[:, BOX].max(1, initial=0) <= 0.02 * centre_and_size(ours)[1].max(1, initial=0)
        kept = near | (ours[:, SCORE] > _FAINT)
        return matches.left[kept], matches.right[kept]

    def aligned(self, wanted: Sequence[Array], got: Sequence[Array]) -> list[Array]:
        """The queries left over are paired by rank, and two faint ones count as equal."""
        (left, right), scores = self.partners(wanted, got), [self._best(side)[:, SCORE] for side in (wanted, got)]
        lost, new = (
            rest[np.argsort(-side[rest])]
            for side, paired in zip(scores, (left, right), strict=True)
            for rest in [np.setdiff1d(np.arange(len(side)), paired)]
        )
        strong = np.maximum(scores[0][lost], scores[1][new]) > _FAINT
        strong |= len(left) < len(lost)  # Most are gone, which no tie explains.
        left, right = np.append(left, lost[strong]), np.append(right, new[strong])
        outputs = [np.array(array, np.float32) for array in wanted[: len(self.shapes)]]
        for ours, theirs in zip(outputs, got, strict=False):
            ours[left] = theirs[right]
        return [*outputs, *got[len(outputs) :]]
