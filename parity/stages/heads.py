"""What a detector's outputs mean."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from parity.core.tensors import DeviceArray

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Head(ABC):
    """A formula from a network's outputs to a box and class scores for each anchor."""

    shapes: tuple[tuple[int, ...], ...]
    """Of the network's outputs, for one image."""

    @abstractmethod
    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        """Corners `[B,A,4]` in network pixels, scores `[B,A,C]`, and extras `[B,A,E]` that stay with each box."""

    @abstractmethod
    def parts(self, outputs: Sequence[DeviceArray]) -> dict[str, DeviceArray]:
        """Views of the outputs that hold one kind of value each."""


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
        return {"boxes": outputs[0][:, :4], "scores": outputs[0][:, 4 : 4 + self.classes]}


def corners(centre: "Tensor", size: "Tensor") -> "Tensor":
    import torch

    return torch.cat([centre - size / 2, centre + size / 2], -1)
