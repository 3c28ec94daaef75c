"""What a detector's outputs mean."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from parity.core.detections import PLAIN, Columns
from parity.core.tensors import Array, DeviceArray

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Head(ABC):
    """A formula from a network's outputs to a box and class scores for each anchor."""

    shapes: tuple[tuple[int, ...], ...]
    """Of the network's outputs, for one image. Later outputs, such as mask prototypes, are not the head's."""
    columns: Columns = field(default=PLAIN, kw_only=True)
    """What its extras begin with."""
    reorders: ClassVar[bool] = False
    """A top-k inside the network orders its rows, so the slightest noise may change their order."""
    must_clip: ClassVar[bool] = True
    """The model's own code clips its final boxes to the image."""

    @property
    @abstractmethod
    def classes(self) -> int: ...

    @abstractmethod
    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        """Corners `[B,A,4]` in network pixels, scores `[B,A,C]`, and extras `[B,A,E]` that stay with each box."""

    @abstractmethod
    def parts(self, outputs: Sequence[DeviceArray]) -> dict[str, DeviceArray]:
        """Views of the outputs that hold one kind of value each."""

    def extra_parts(self, extras: DeviceArray) -> dict[str, DeviceArray]:
        """Those of its extras, `[B,E,A]`."""
        if self.columns.keypoints:
            names = ("key points' x", "key points' y", "visibility")[: self.columns.point_values]
            return {name: extras[:, start :: len(names)] for start, name in enumerate(names)}
        return {"angles" if self.columns.angle else "coefficients": extras} if extras.shape[1] else {}

    def partners(self, wanted: Sequence[Array], got: Sequence[Array]) -> tuple[Array, Array]:
        """For a head that `reorders`: the rows of each side that are the same. The outputs have no batch axis."""
        raise NotImplementedError

    def aligned(self, wanted: Sequence[Array], got: Sequence[Array]) -> list[Array]:
        """Likewise: `got`, with its rows in the order of `wanted`."""
        raise NotImplementedError


@dataclass(frozen=True)
class DecodedHead(Head):
    """`[B, 4+C+E, A]`: centre and size in pixels, class probabilities, then `extras` values such as mask weights."""

    extras: int = 0

    @property
    def classes(self) -> int:
        return self.shapes[0][1] - 4 - self.extras

    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        rows, end = outputs[0].transpose(1, 2), 4 + self.classes
        return corners(rows[..., :2], rows[..., 2:4]), rows[..., 4:end], rows[..., end:]

    def parts(self, outputs: Sequence[DeviceArray]) -> dict[str, DeviceArray]:
        end = 4 + self.classes
        parts = {"boxes": outputs[0][:, :4], "scores": outputs[0][:, 4:end]}
        return parts | self.extra_parts(outputs[0][:, end:])


@dataclass(frozen=True)
class ObjectnessHead(Head):
    """`[B, A, 5+C]`: centre and size in pixels, objectness, then class probabilities. A score is their product."""

    @property
    def classes(self) -> int:
        return self.shapes[0][2] - 5

    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        rows = outputs[0]
        return corners(rows[..., :2], rows[..., 2:4]), rows[..., 5:] * rows[..., 4:5], rows[..., :0]

    def parts(self, outputs: Sequence[DeviceArray]) -> dict[str, DeviceArray]:
        return {"boxes": outputs[0][..., :4], "objectness": outputs[0][..., 4], "scores": outputs[0][..., 5:]}


@dataclass(frozen=True)
class CellHead(ObjectnessHead):
    """As `ObjectnessHead`, but a centre is in cells from its cell's corner, and a size is the logarithm of cells."""

    strides: tuple[int, ...]
    grids: tuple[tuple[int, ...], ...]
    """Each level's height and width."""

    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        import torch

        rows = outputs[0]
        places = torch.cat([cells(grid, rows) for grid in self.grids])
        strides = rows.new_tensor(np.repeat(self.strides, np.prod(self.grids, 1))[:, None])
        return corners((rows[..., :2] + places) * strides, rows[..., 2:4].exp() * strides), *super().dense(outputs)[1:]


@dataclass(frozen=True)
class AnchorHead(Head):
    """A map of logits for each level: x, y, width, height, objectness and classes, for each of its anchor boxes.

    Rows come by level, anchor box, row and column.
    """

    strides: tuple[int, ...]
    anchors: tuple[tuple[tuple[float, float], ...], ...]
    """Width and height in pixels. Like `strides`, in the order of the outputs."""
    formula: Literal["exp", "square"]
    """With s the sigmoid, `exp` has centre s(t) and size exp(t); `square` has 2 s(t) - 0.5 and (2 s(t))^2."""
    layout: Literal["nchw", "nhwc", "nahwc"] = "nchw"
    """`[B, n(5+C), h, w]`, `[B, h, w, n(5+C)]` or `[B, n, h, w, 5+C]`, for n anchor boxes."""

    @property
    def classes(self) -> int:
        if self.layout == "nahwc":
            return self.shapes[0][4] - 5
        return self.shapes[0][1 if self.layout == "nchw" else 3] // len(self.anchors[0]) - 5

    @property
    def grids(self) -> list[tuple[int, ...]]:
        """Each level's height and width."""
        return [shape[1:3] if self.layout == "nhwc" else shape[2:4] for shape in self.shapes]

    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        import torch

        boxes, scores = [], []
        for output, grid, stride, anchors in zip(outputs, self.grids, self.strides, self.anchors, strict=True):
            logits = self.by_anchor(output, grid, len(anchors))
            squashed, prior = logits.sigmoid(), logits.new_tensor(anchors).view(-1, 1, 2)
            if self.formula == "exp":
                offset, size = squashed[..., :2], logits[..., 2:4].exp()
            else:
                offset, size = squashed[..., :2] * 2 - 0.5, (squashed[..., 2:4] * 2).square()
            boxes.append(corners((offset + cells(grid, logits)) * stride, size * prior).flatten(1, 2))
            scores.append((squashed[..., 5:] * squashed[..., 4:5]).flatten(1, 2))
        joined = torch.cat(boxes, 1)
        return joined, torch.cat(scores, 1), joined[..., :0]

    def by_anchor(self, output: "Tensor", grid: tuple[int, ...], boxes: int) -> "Tensor":
        """`[B, n, h*w, 5+C]`."""
        area, values = grid[0] * grid[1], 5 + self.classes
        if self.layout == "nchw":
            return output.reshape(-1, boxes, values, area).transpose(2, 3)
        if self.layout == "nhwc":
            return output.reshape(-1, area, boxes, values).transpose(1, 2)
        return output.reshape(-1, boxes, area, values)

    def parts(self, outputs: Sequence[DeviceArray]) -> dict[str, DeviceArray]:
        return {f"stride {stride}": output for stride, output in zip(self.strides, outputs, strict=True)}


@dataclass(frozen=True)
class DistributionHead(Head):
    """`[B, 4*bins + C, h, w]` logits for each level: the distances to left, top, right and bottom, then classes.

    A distance, in cells from the cell's centre, is the mean of a softmax over its bins.
    """

    strides: tuple[int, ...]
    bins: int = 16

    @property
    def classes(self) -> int:
        return self.shapes[0][1] - 4 * self.bins

    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        import torch

        boxes, scores, split = [], [], 4 * self.bins
        for output, shape, stride in zip(outputs, self.shapes, self.strides, strict=True):
            logits = output.flatten(2).transpose(1, 2)
            shares = logits[..., :split].reshape(-1, shape[2] * shape[3], 4, self.bins).softmax(-1)
            sides = (shares * logits.new_tensor(range(self.bins))).sum(-1)
            centres = cells(shape[2:], logits) + 0.5
            boxes.append(torch.cat([centres - sides[..., :2], centres + sides[..., 2:]], -1) * stride)
            scores.append(logits[..., split:].sigmoid())
        joined = torch.cat(boxes, 1)
        return joined, torch.cat(scores, 1), joined[..., :0]

    def parts(self, outputs: Sequence[DeviceArray]) -> dict[str, DeviceArray]:
        parts = {}
        for stride, output in zip(self.strides, outputs, strict=True):
            parts[f"boxes, stride {stride}"] = output[:, : 4 * self.bins]
            parts[f"scores, stride {stride}"] = output[:, 4 * self.bins :]
        return parts


def cells(grid: tuple[int, ...], like: "Tensor") -> "Tensor":
    """The column and row of each cell, `[h*w, 2]`."""
    return like.new_tensor(np.indices(grid)[::-1].reshape(2, -1).T.copy())


def corners(centre: "Tensor", size: "Tensor") -> "Tensor":
    import torch

    return torch.cat([centre - size / 2, centre + size / 2], -1)
