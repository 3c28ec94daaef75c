"""U-Net, and every network that scores each pixel's classes: `[1, classes, h, w]` or `[1, h, w, classes]`."""

from typing import TYPE_CHECKING

from parity.core.case import Case
from parity.core.tensors import Tensors, TensorSpec, first
from parity.families.base import Settings
from parity.families.ultralytics import UltralyticsFamily
from parity.stages.distributions import are_probabilities
from parity.stages.pixels import PixelPipeline

if TYPE_CHECKING:
    from torch import nn

_COARSEST_STRIDE = 16


def _class_axis(case: Case, shape: tuple[int, ...]) -> int | None:
    """The map may be smaller than the input, by a stride or by unpadded convolutions."""
    if len(shape) != 4 or case.imgsz is None:
        return None
    height, width = case.imgsz
    maps = {1: shape[2:], 3: shape[1:3]}
    axes = [
        axis
        for axis, (rows, columns) in maps.items()
        if height / _COARSEST_STRIDE <= rows <= 2 * height and width / _COARSEST_STRIDE <= columns <= 2 * width
    ]
    return min(axes, key=lambda axis: abs(maps[axis][0] / height - maps[axis][1] / width), default=None)


class UNet(UltralyticsFamily):
    name = "unet"
    stages = ("preprocess", "engine", "decode")

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        """Auxiliary outputs of the same shape may follow the first."""
        shapes = {output.sizes for output in outputs}
        return len(shapes) == 1 and _class_axis(case, outputs[0].sizes) is not None

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> PixelPipeline:
        axis = _class_axis(case, outputs[0].sizes)
        assert case.imgsz and axis
        return PixelPipeline(case, case.imgsz, outputs[0].sizes, axis)

    def output_settings(self, case: Case, outputs: Tensors) -> Settings:
        axis = _class_axis(case, first(outputs).shape)
        return {"decode": {"probabilities": are_probabilities(first(outputs), axis)}} if axis else {}

    def demo_module(self, case: Case) -> "nn.Module":
        module = super().demo_module(case)
        vars(module)["names"] = ("background", *super().module_settings(module)["names"])
        return module


FAMILY = UNet
