"""Layers that stand in for those a classic YOLOv5 checkpoint names, so that it loads without their repository.

Unpickling restores each layer's children and attributes, so a class here needs a `forward` and nothing else.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _Restored(nn.Module):
    """Its attributes come from the file, so their types are unknown."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


class Conv(_Restored):
    """Convolution, normalisation unless it was folded in, and activation."""

    def forward(self, x: Tensor) -> Tensor:
        for step in ("conv", "bn", "act"):
            x = getattr(self, step)(x) if hasattr(self, step) else x
        return x


class Focus(_Restored):
    """Each 2x2 block of pixels as channels, column by column."""

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))


class Residual(_Restored):
    def forward(self, x: Tensor) -> Tensor:
        branch = self.cv2(self.cv1(x))
        return x + branch if self.add else branch


class CrossStage(_Restored):
    """A deep branch and a shallow one, joined by a third convolution."""

    def forward(self, x: Tensor) -> Tensor:
        deep = self.m(self.cv1(x))
        return self.cv3(torch.cat([deep, self.cv2(x)], 1))


class NormalisedCrossStage(_Restored):
    """The older form, whose branches end in bare convolutions and are normalised together."""

    def forward(self, x: Tensor) -> Tensor:
        deep = self.cv3(self.m(self.cv1(x)))
        joined = self.bn(torch.cat([deep, self.cv2(x)], 1))
        return self.cv4(self.act(joined))


class Pyramid(_Restored):
    """A map beside three poolings of it: by separate windows, or by one window again and again."""

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.cv1(x)]
        separate = isinstance(self.m, nn.ModuleList)
        for pool in self.m if separate else [self.m] * 3:
            maps.append(pool(maps[0 if separate else -1]))
        return self.cv2(torch.cat(maps, 1))


class Join(_Restored):
    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, self.d)


class AnchorOutput(_Restored):
    """`[B, anchors, 5+C]` in pixels and probabilities, or with `raw` each level's logits. `anchors` is in cells."""

    raw = False

    def forward(self, levels: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
        maps = tuple(conv(level) for conv, level in zip(self.m, levels, strict=True))
        return maps if self.raw else torch.cat([self._rows(index, logits) for index, logits in enumerate(maps)], 1)

    def _rows(self, index: int, logits: Tensor) -> Tensor:
        batch, _, height, width = logits.shape
        shares = logits.view(batch, self.na, self.no, height, width).permute(0, 1, 3, 4, 2).sigmoid()
        offset, size, scores = shares.split([2, 2, self.no - 4], 4)
        rows, columns = (torch.arange(side, device=logits.device).to(logits.dtype) for side in (height, width))
        corner = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], 2) - 0.5
        stride = self.stride.tolist()[index]
        prior = self.anchors[index].view(-1, 1, 1, 2) * stride
        return torch.cat([(offset * 2 + corner) * stride, (size * 2) ** 2 * prior, scores], 4).view(batch, -1, self.no)


class Network(_Restored):
    """Layers in a row. Each one's `f` is the index of the layer that it reads, or a list of them."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for layer in self.modules():
            if isinstance(layer, nn.Upsample):  # PyTorch turns this on in old files, which exports sizes, not scales.
                layer.recompute_scale_factor = None

    def forward(self, images: Tensor) -> Any:
        made: list[Any] = []
        for layer in self.model:
            earlier = made or [images]
            made.append(layer(earlier[layer.f] if isinstance(layer.f, int) else [earlier[i] for i in layer.f]))
        return made[-1]


STAND_INS: dict[str, type[nn.Module]] = {
    "models.common.Conv": Conv,
    "models.common.DWConv": Conv,
    "models.common.Focus": Focus,
    "models.common.Bottleneck": Residual,
    "models.common.C3": CrossStage,
    "models.common.BottleneckCSP": NormalisedCrossStage,
    "models.common.SPP": Pyramid,
    "models.common.SPPF": Pyramid,
    "models.common.Concat": Join,
    "models.yolo.Detect": AnchorOutput,
    "models.yolo.Model": Network,
    "models.yolo.DetectionModel": Network,
}
