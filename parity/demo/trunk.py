"""The backbone and neck that the demo networks share, and their building blocks."""

import torch
from torch import Tensor, nn

BACKBONE_WIDTHS = (16, 32, 48, 64, 64)  # at strides 2, 4, 8, 16, 32
NECK_WIDTHS = (48, 48, 64)
STRIDES = (8, 16, 32)


class Conv(nn.Module):
    """Convolution, batch normalisation and SiLU (or Darknet's leaky ReLU)."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, leaky: bool = False) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3, momentum=0.03)
        self.act = nn.LeakyReLU(0.1) if leaky else nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(self.bn(self.conv(x)))
        return y


class Bottleneck(nn.Module):
    """Two 3x3 convolutions, with or without a residual connection."""

    def __init__(self, width: int, residual: bool) -> None:
        super().__init__()
        self.first = Conv(width, width, 3)
        self.second = Conv(width, width, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x))
        return x + y if self.residual else y


class C2f(nn.Module):
    """Splits the channels, refines one half repeatedly and merges every intermediate result."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        self.half_width = outputs // 2
        self.enter = Conv(inputs, outputs)
        self.blocks = nn.ModuleList(Bottleneck(self.half_width, residual) for _ in range(depth))
        self.merge = Conv((2 + depth) * self.half_width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        kept, refined = self.enter(x).split([self.half_width, self.half_width], dim=1)
        parts = [kept, refined]
        for block in self.blocks:
            refined = block(refined)
            parts.append(refined)
        y: Tensor = self.merge(torch.cat(parts, dim=1))
        return y


class SPPF(nn.Module):
    """Widens the receptive field with three chained max-pools."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = Conv(width, width // 2)
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)
        self.merge = Conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.enter(x)
        once = self.pool(narrow)
        twice = self.pool(once)
        y: Tensor = self.merge(torch.cat([narrow, once, twice, self.pool(twice)], dim=1))
        return y


def _stage(inputs: int, outputs: int, depth: int) -> nn.Sequential:
    return nn.Sequential(Conv(inputs, outputs, 3, 2), C2f(outputs, outputs, depth, residual=True))


class Backbone(nn.Module):
    """An image to features at strides 2, 4, 8, 16 and 32."""

    def __init__(self) -> None:
        super().__init__()
        w1, w2, w3, w4, w5 = BACKBONE_WIDTHS
        self.stem = Conv(3, w1, 3, 2)
        self.p2 = _stage(w1, w2, 1)
        self.p3 = _stage(w2, w3, 2)
        self.p4 = _stage(w3, w4, 1)
        self.p5 = _stage(w4, w5, 1)
        self.sppf = SPPF(w5)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        p1 = self.stem(images)
        p2 = self.p2(p1)
        p3 = self.p3(p2)
        p4 = self.p4(p3)
        return p1, p2, p3, p4, self.sppf(self.p5(p4))


class Neck(nn.Module):
    """Path aggregation over strides 8, 16 and 32: top-down, then bottom-up."""

    def __init__(self) -> None:
        super().__init__()
        w3, w4, w5 = BACKBONE_WIDTHS[2:]
        n3, n4, n5 = NECK_WIDTHS
        self.up5 = nn.Upsample(scale_factor=2, mode="nearest")
        self.mid4 = C2f(w5 + w4, n4)
        self.up4 = nn.Upsample(scale_factor=2, mode="nearest")
        self.out3 = C2f(n4 + w3, n3)
        self.down3 = Conv(n3, n3, 3, 2)
        self.out4 = C2f(n3 + n4, n4)
        self.down4 = Conv(n4, n4, 3, 2)
        self.out5 = C2f(n4 + w5, n5)

    def forward(self, p3: Tensor, p4: Tensor, p5: Tensor) -> tuple[Tensor, ...]:
        mid4 = self.mid4(torch.cat([self.up5(p5), p4], dim=1))
        out3 = self.out3(torch.cat([self.up4(mid4), p3], dim=1))
        out4 = self.out4(torch.cat([self.down3(out3), mid4], dim=1))
        return out3, out4, self.out5(torch.cat([self.down4(out4), p5], dim=1))
