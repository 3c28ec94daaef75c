"""The arithmetic of the mask and class stages, as PyTorch modules that export to ONNX."""

import torch
from torch import Tensor, nn

from parity.core.detections import EXTRAS


class PaintMasks(nn.Module):
    """Rows of a box, a score, a class and coefficients, to one mask each."""

    x: Tensor
    y: Tensor

    def __init__(self, prototypes: tuple[int, ...], size: tuple[int, int]) -> None:
        super().__init__()
        self.grid, self.size = prototypes[2:], size
        self.register_buffer("y", torch.arange(size[0], dtype=torch.float32).view(-1, 1))
        self.register_buffer("x", torch.arange(size[1], dtype=torch.float32))

    def forward(self, rows: Tensor, prototypes: Tensor) -> tuple[Tensor]:
        small = (rows[:, EXTRAS] @ prototypes[0].flatten(1)).view(-1, 1, *self.grid)
        logits = nn.functional.interpolate(small, self.size, mode="bilinear").view(-1, *self.size)
        x1, y1, x2, y2 = (rows[:, corner].view(-1, 1, 1) for corner in range(4))
        return ((logits > 0) & ((self.x >= x1) & (self.x < x2)) & ((self.y >= y1) & (self.y < y2)),)


class BestClass(nn.Module):
    """Each pixel's arg-max. A lone channel is the foreground's, and is held against `threshold`."""

    def __init__(self, axis: int, threshold: float | None) -> None:
        super().__init__()
        self.axis, self.threshold = axis, threshold

    def forward(self, scores: Tensor) -> tuple[Tensor]:
        best = scores.argmax(self.axis) if self.threshold is None else scores.amax(self.axis) > self.threshold
        return (best[0].float(),)


class TopClasses(nn.Module):
    def __init__(self, count: int, probabilities: bool, lone: bool) -> None:
        super().__init__()
        self.count, self.probabilities, self.lone = count, probabilities, lone

    def forward(self, scores: Tensor) -> tuple[Tensor]:
        row = scores.flatten(1)
        if self.lone:
            row = torch.cat([1 - row if self.probabilities else row * 0, row], 1)
        values, classes = (row if self.probabilities else row.softmax(1)).topk(self.count, 1)
        return (torch.stack([classes[0].float(), values[0]], 1),)
