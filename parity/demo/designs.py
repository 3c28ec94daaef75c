"""The six demo networks, untrained: a trunk and a head each."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from parity.demo.heads import AnchorDecode, AnchorDetect, Anchors, Decoder, Detect, Masks
from parity.demo.painting import CLASSES
from parity.demo.trunk import BACKBONE_WIDTHS, STRIDES, Backbone, Conv, Neck


class Network(nn.Module):
    """A backbone, and the facts that a checkpoint would carry."""

    names: tuple[str, ...] = CLASSES
    imgsz: tuple[int, int] = (256, 256)
    #: The files that hold its weights; a later one overrides an earlier one.
    files: tuple[str, ...]

    def __init__(self) -> None:
        super().__init__()
        self.backbone = Backbone()


class Detector(Network):
    """A network with a neck."""

    strides: tuple[int, ...] = STRIDES

    def __init__(self) -> None:
        super().__init__()
        self.neck = Neck()

    def levels(self, images: Tensor) -> tuple[Tensor, ...]:
        """The neck's features at strides 8, 16 and 32."""
        levels: tuple[Tensor, ...] = self.neck(*self.backbone(images)[2:])
        return levels


class YoloV8(Detector):
    """[B, 4 + C, A]: centre and size in pixels, then scores. With `raw`, three logit maps."""

    files = ("trunk", "yolov8")

    def __init__(self, raw: bool = False) -> None:
        super().__init__()
        self.detect = Detect(raw)

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        output: Tensor | tuple[Tensor, ...] = self.detect(*self.levels(images))
        return output


class YoloV8Seg(Detector):
    """[B, 4 + C + 32, A] and prototypes [B, 32, H / 4, W / 4]."""

    files = ("trunk", "yolov8", "yolov8-seg")

    def __init__(self) -> None:
        super().__init__()
        self.detect = Detect(raw=False)
        self.masks = Masks()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        levels = self.levels(images)
        coefficients, prototypes = self.masks(*levels)
        return torch.cat([self.detect(*levels), coefficients], dim=1), prototypes


class YoloV5(Detector):
    """[B, 3 * A, 5 + C]: box in pixels, objectness, scores. With `raw`, three logit maps."""

    files = ("trunk", "yolov5")
    anchors: Anchors = (
        ((11, 14), (19, 15), (18, 26)),
        ((34, 27), (30, 46), (52, 44)),
        ((58, 84), (92, 68), (116, 114)),
    )

    def __init__(self, raw: bool = False) -> None:
        super().__init__()
        self.detect = AnchorDetect()
        self.decode = None if raw else AnchorDecode(self.anchors)

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        maps = self.detect(*self.levels(images))
        output: Tensor | tuple[Tensor, ...] = maps if self.decode is None else self.decode(*maps)
        return output


class YoloV3(Detector):
    """Three logit maps [B, 3 * (5 + C), h, w], coarsest first."""

    files = ("trunk", "yolov3")
    imgsz = (416, 416)
    strides = STRIDES[::-1]
    anchors: Anchors = (
        ((92, 124), (136, 104), (178, 174)),
        ((42, 58), (62, 46), (78, 76)),
        ((15, 18), (27, 22), (30, 37)),
    )

    def __init__(self) -> None:
        super().__init__()
        self.detect = AnchorDetect(leaky=True)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(reversed(self.detect(*self.levels(images))))


class UNet(Network):
    """Logits [B, C + 1, H, W]. Channel 0 is background, so channel i is `names[i - 1]`."""

    files = ("trunk", "unet")

    def __init__(self) -> None:
        super().__init__()
        self.decoder = Decoder()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.decoder(*self.backbone(images))
        return logits


class Classifier(Network):
    """Logits [B, C], from images normalised with ImageNet's mean and standard deviation."""

    files = ("trunk", "classifier")
    imgsz = (128, 128)

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Sequential(
            Conv(BACKBONE_WIDTHS[-1], 128),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(128, len(CLASSES)),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(images)[-1])
        return logits


DESIGNS: dict[str, type[Network]] = {
    "yolov8": YoloV8,
    "yolov8-seg": YoloV8Seg,
    "yolov5": YoloV5,
    "yolov3": YoloV3,
    "unet": UNet,
    "classifier": Classifier,
}
RAW_DESIGNS: dict[str, Callable[[], Network]] = {
    "yolov8": lambda: YoloV8(raw=True),
    "yolov5": lambda: YoloV5(raw=True),
    "yolov3": YoloV3,
}
