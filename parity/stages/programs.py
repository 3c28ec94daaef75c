"""The arithmetic of the image and box stages, as PyTorch modules that export to ONNX."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from parity.core.case import NmsSettings, PreprocessSettings
from parity.core.detections import ANGLE, CLASS, X1, X2, Y1, Y2


class Warp(nn.Module):
    """Resample a BGR image through tables of indices and weights, fill the rest, and normalise."""

    mean: Tensor
    std: Tensor
    channels: Tensor

    def __init__(self, settings: PreprocessSettings, size: tuple[int, int]) -> None:
        super().__init__()
        self.settings, self.size = settings, size
        self.register_buffer("mean", torch.tensor(settings.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(settings.std).view(3, 1, 1))
        self.register_buffer("channels", torch.tensor([2, 1, 0] if settings.channels == "rgb" else [0, 1, 2]))

    def forward(
        self, image: Tensor, rows: Tensor, row_weights: Tensor, columns: Tensor, column_weights: Tensor
    ) -> tuple[Tensor]:
        wide = _resample(image.permute(1, 2, 0), columns, column_weights)  # [columns, 3, source rows]
        if self.settings.antialias:  # Pillow stores bytes between its two passes.
            wide = _to_bytes(wide)
        canvas = _to_bytes(_resample(wide.permute(2, 1, 0), rows, row_weights)).permute(1, 0, 2)
        inside = row_weights.sum(1).view(-1, 1) * column_weights.sum(1) > 0.5
        canvas = torch.where(inside, canvas, float(self.settings.pad_value)).index_select(0, self.channels)
        tensor = ((canvas / self.settings.divisor - self.mean) / self.std).unsqueeze(0)
        return (tensor if self.settings.layout == "nchw" else tensor.permute(0, 2, 3, 1),)


def _resample(planes: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Along the first axis, where a gather copies whole rows."""
    return (planes.contiguous()[index.long()] * weights[:, :, None, None]).sum(1)


def _to_bytes(values: Tensor) -> Tensor:
    return (values + 0.5).floor().clamp(0, 255)


class Candidates(nn.Module):
    """A head's formula, then for each anchor its box, its scores (or best score and class) and its extras."""

    def __init__(self, dense: Callable[[Sequence[Tensor]], tuple[Tensor, Tensor, Tensor]], best_only: bool) -> None:
        super().__init__()
        self.dense, self.best_only = dense, best_only

    def forward(self, *outputs: Tensor) -> tuple[Tensor, ...]:
        boxes, scores, extras = (part[0] for part in self.dense(outputs))
        rows = torch.cat([boxes, extras], 1) if extras.shape[1] else boxes
        return (rows, scores.amax(1), scores.argmax(1).float()) if self.best_only else (rows, scores)


class Suppress(nn.Module):
    """Rounds of greedy NMS over boxes sorted by score: a box is kept if no kept box above it overlaps it.

    Repeated until nothing changes, this is exactly greedy NMS, and it needs no shape that depends on the data.
    """

    ROUNDS = 4

    def __init__(self, settings: NmsSettings) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, rows: Tensor, rank: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        x1, y1, x2, y2, _, label = (rows[:, column] for column in range(6))
        width = (torch.minimum(x2[:, None], x2) - torch.maximum(x1[:, None], x1)).clamp(min=0)
        height = (torch.minimum(y2[:, None], y2) - torch.maximum(y1[:, None], y1)).clamp(min=0)
        area, overlap = (x2 - x1) * (y2 - y1), width * height
        beats = (overlap / (area[:, None] + area - overlap) > self.settings.iou_threshold) & (rank[:, None] < rank)
        if not self.settings.class_agnostic:
            beats = beats & (label[:, None] == label)
        suppresses = beats.float()
        for _ in range(self.ROUNDS):
            before, kept = kept, 1 - (suppresses * kept[:, None]).amax(0)
        return kept, before


class SuppressOriented(nn.Module):
    """For each of `rows`, whether one of `rivals` that ranks above it overlaps it. A row ends in its rank."""

    def __init__(self, settings: NmsSettings) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, rows: Tensor, rivals: Tensor) -> tuple[Tensor]:
        ours, theirs = [part[:, None] for part in _gaussian(rows)], _gaussian(rivals)
        dx, dy = ours[0] - theirs[0], ours[1] - theirs[1]
        xx, yy, xy = (ours[index] + theirs[index] for index in (2, 3, 4))
        spread = (xx * yy - xy * xy).clamp(min=1e-12)
        distance = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (4 * spread)
        distance = distance + (spread / (4 * ours[5] * theirs[5]).clamp(min=1e-13)).log() / 2
        overlap = 1 - (1 - (-distance.clamp(min=0)).exp()).sqrt()
        beats = (overlap > self.settings.iou_threshold) & (rivals[:, -1] < rows[:, -1:])
        if not self.settings.class_agnostic:
            beats = beats & (rows[:, CLASS, None] == rivals[:, CLASS])
        return (beats.float().amax(1),)


def _gaussian(rows: Tensor) -> list[Tensor]:
    """As `compare.overlaps` has it."""
    x1, y1, x2, y2 = (rows[:, column] for column in (X1, Y1, X2, Y2))
    along, across, cos, sin = (x2 - x1) ** 2 / 12, (y2 - y1) ** 2 / 12, rows[:, ANGLE].cos(), rows[:, ANGLE].sin()
    covariance = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin
    return [(x1 + x2) / 2, (y1 + y2) / 2, *covariance, (along * across).sqrt()]


class Unwarp(nn.Module):
    """Points from network pixels to source pixels, clipped."""

    def forward(self, points: Tensor, offset: Tensor, gain: Tensor, least: Tensor, limit: Tensor) -> tuple[Tensor]:
        return (torch.minimum(torch.maximum((points - offset) / gain, least), limit),)
