"""The demo networks' heads. Each turns the trunk's features into what a real export returns."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from parity.demo.painting import CLASSES
from parity.demo.trunk import BACKBONE_WIDTHS, NECK_WIDTHS, STRIDES, Conv

Anchors = tuple[tuple[tuple[int, int], ...], ...]

BINS = 16  # of each box side's distribution
PROTOTYPES = 32


def _branches(hidden: int, outputs: int, bias: float = 0, leaky: bool = False) -> nn.ModuleList:
    """For each level, two 3x3 convolutions and a linear 1x1 that starts at `bias`."""
    branches = nn.ModuleList()
    for width in NECK_WIDTHS:
        last = nn.Conv2d(hidden, outputs, 1)
        last.bias = nn.Parameter(torch.full((outputs,), float(bias)))
        first, second = Conv(width, hidden, 3, leaky=leaky), Conv(hidden, hidden, 3, leaky=leaky)
        branches.append(nn.Sequential(first, second, last))
    return branches


def _apply(branches: nn.ModuleList, levels: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(branch(level) for branch, level in zip(branches, levels, strict=True))


def flatten(maps: Sequence[Tensor]) -> Tensor:
    """[B, C, h, w] for each level to [B, C, A]."""
    return torch.cat([level.flatten(2) for level in maps], dim=2)


def cells(level: Tensor) -> Tensor:
    """The x and y index of each cell of a [B, C, h, w] map, as [2, h, w]."""
    rows, columns = (torch.arange(size, dtype=level.dtype, device=level.device) for size in level.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y])


def anchor_points(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Cell centres [2, A], in cells, and each one's stride [1, A]."""
    centres = [cells(level).flatten(1) + 0.5 for level in maps]
    strides = [torch.full_like(c[:1], s) for c, s in zip(centres, STRIDES, strict=True)]
    return torch.cat(centres, dim=1), torch.cat(strides, dim=1)


class DFL(nn.Module):
    """The expected value of each box side's distribution, as a fixed 1x1 convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(BINS, 1, 1, bias=False)
        steps = torch.arange(BINS, dtype=torch.float32).reshape(1, BINS, 1, 1)
        self.conv.weight = nn.Parameter(steps, requires_grad=False)

    def forward(self, logits: Tensor) -> Tensor:
        bins = logits.reshape(logits.shape[0], 4, BINS, -1).permute(0, 2, 1, 3)
        sides: Tensor = self.conv(bins.softmax(dim=1))
        return sides.flatten(1, 2)


class Detect(nn.Module):
    """Anchor-free boxes: [B, 4 + C, A], or with `raw` a [B, 64 + C, h, w] map for each level."""

    def __init__(self, raw: bool) -> None:
        super().__init__()
        self.box = _branches(32, 4 * BINS)
        self.score = _branches(24, len(CLASSES), bias=-5)
        self.dfl = None if raw else DFL()

    def forward(self, *levels: Tensor) -> Tensor | tuple[Tensor, ...]:
        boxes, scores = _apply(self.box, levels), _apply(self.score, levels)
        if self.dfl is None:
            return tuple(torch.cat(pair, dim=1) for pair in zip(boxes, scores, strict=True))
        centres, strides = anchor_points(levels)
        before, after = self.dfl(flatten(boxes)).split([2, 2], dim=1)
        low, high = centres - before, centres + after
        pixels = torch.cat([(low + high) / 2, high - low], dim=1) * strides
        return torch.cat([pixels, flatten(scores).sigmoid()], dim=1)


class Masks(nn.Module):
    """Mask coefficients [B, 32, A] and prototypes [B, 32, H / 4, W / 4]."""

    def __init__(self) -> None:
        super().__init__()
        self.coefficients = _branches(24, PROTOTYPES)
        self.prototypes = nn.Sequential(
            Conv(NECK_WIDTHS[0], 48, 3),
            nn.ConvTranspose2d(48, 32, 2, stride=2),
            Conv(32, 32, 3),
            Conv(32, PROTOTYPES),
        )

    def forward(self, *levels: Tensor) -> tuple[Tensor, Tensor]:
        return flatten(_apply(self.coefficients, levels)), self.prototypes(levels[0])


class AnchorDetect(nn.Module):
    """Three anchors a cell: a [B, 3 * (5 + C), h, w] map of logits for each level."""

    def __init__(self, leaky: bool = False) -> None:
        super().__init__()
        self.levels = _branches(48, 3 * (5 + len(CLASSES)), leaky=leaky)

    def forward(self, *levels: Tensor) -> tuple[Tensor, ...]:
        return _apply(self.levels, levels)


def by_anchor(level: Tensor) -> Tensor:
    """[B, 3 * (5 + C), h, w] to [B, 3, h, w, 5 + C]."""
    batch, _, height, width = level.shape
    return level.reshape(batch, 3, 5 + len(CLASSES), height, width).permute(0, 1, 3, 4, 2)


class AnchorDecode(nn.Module):
    """YOLOv5's decoding of logit maps to [B, 3 * A, 5 + C], by level, anchor, row and column."""

    sizes: Tensor

    def __init__(self, anchors: Anchors) -> None:
        super().__init__()
        sizes = torch.tensor(anchors, dtype=torch.float32).reshape(3, 3, 1, 1, 2)
        self.register_buffer("sizes", sizes, persistent=False)

    def forward(self, *maps: Tensor) -> Tensor:
        rows = []
        for index, level in enumerate(maps):
            xy, wh, scores = by_anchor(level).sigmoid().split([2, 2, 1 + len(CLASSES)], dim=4)
            centres = (xy * 2 + (cells(level).permute(1, 2, 0) - 0.5)) * STRIDES[index]
            sizes = (wh * 2) ** 2 * self.sizes[index]
            rows.append(torch.cat([centres, sizes, scores], dim=4).flatten(1, 3))
        return torch.cat(rows, dim=1)


class _Rise(nn.Module):
    """One step of a U-Net's decoder: upsample, join the skip connection, convolve."""

    def __init__(self, inputs: int, skip: int, outputs: int) -> None:
        super().__init__()
        self.up = nn.Upsample(scale_factor=2, mode="nearest")
        self.mix = Conv(inputs + skip, outputs, 3)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        y: Tensor = self.mix(torch.cat([self.up(x), skip], dim=1))
        return y


class Decoder(nn.Module):
    """The backbone's five feature maps to logits [B, C + 1, H, W]; class 0 is background."""

    def __init__(self) -> None:
        super().__init__()
        w1, w2, w3, w4, w5 = BACKBONE_WIDTHS
        steps = (w5, w4, 48), (48, w3, 48), (48, w2, 32), (32, w1, 16)
        self.rises = nn.ModuleList(_Rise(*widths) for widths in steps)
        self.logits = nn.ConvTranspose2d(16, len(CLASSES) + 1, 2, stride=2)

    def forward(self, *features: Tensor) -> Tensor:
        x = features[-1]
        for rise, skip in zip(self.rises, features[-2::-1], strict=True):
            x = rise(x, skip)
        y: Tensor = self.logits(x)
        return y
