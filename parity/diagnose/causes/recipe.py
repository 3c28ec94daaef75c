"""How a target turned one image into the network's input, and where that departs from the reference."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from parity.core.case import PreprocessSettings
from parity.core.tensors import Array
from parity.diagnose.causes import resamplers
from parity.diagnose.causes.base import Cause
from parity.diagnose.causes.resamplers import Resampler
from parity.diagnose.causes.sources import Recolouring
from parity.io.images import turned
from parity.stages.geometry import Placement, place
from parity.stages.preprocess import Preprocess

TURNS = (
    "upright",
    "turned 90 degrees anticlockwise",
    "turned 180 degrees",
    "turned 90 degrees clockwise",
    "mirrored left to right",
    "transposed",
    "flipped top to bottom",
    "transposed about its other diagonal",
)
INTERLEAVED = "the pixels lie interleaved (HWC) in a buffer that is read as planes (CHW)"
PLANAR = "the pixels lie as planes (CHW) in a buffer that is read as interleaved (HWC)"

_FITS = {"letterbox": "letterboxed", "stretch": "stretched", "crop": "cropped"}


def windows(placement: Placement) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
    """Where the resized image and the canvas overlap: in the first, then in the second."""
    inner, outer = [], []
    for size, offset, canvas in zip(placement.resized, placement.offset, placement.canvas, strict=True):
        start = max(offset, 0)
        stop = max(min(offset + size, canvas), start)
        inner.append(slice(start - offset, stop - offset))
        outer.append(slice(start, stop))
    return (inner[0], inner[1]), (outer[0], outer[1])


@dataclass(frozen=True)
class Colour:
    """Channel `i` of the tensor is `gain[i] * level + bias[i]`, from plane `order[i]` of the BGR image."""

    order: tuple[int, ...]
    gain: tuple[float, ...]
    bias: tuple[float, ...]

    @classmethod
    def of(cls, settings: PreprocessSettings) -> "Colour":
        gain = tuple(1 / (settings.divisor * std) for std in settings.std)
        bias = tuple(-mean / std for mean, std in zip(settings.mean, settings.std, strict=True))
        return cls((2, 1, 0) if settings.channels == "rgb" else (0, 1, 2), gain, bias)

    def apply(self, levels: Array) -> Array:
        return levels[..., self.order] * np.array(self.gain, np.float32) + np.array(self.bias, np.float32)

    def levels(self, values: Array) -> Array:
        """The inverse of `apply`."""
        return ((values - np.array(self.bias, np.float32)) / np.array(self.gain, np.float32))[
            ..., np.argsort(self.order)
        ]

    @property
    def channels(self) -> str:
        return "".join("BGR"[plane] for plane in self.order)

    @property
    def formula(self) -> str:
        mean = [-bias / gain for gain, bias in zip(self.gain, self.bias, strict=True)]
        level = "level" if max(map(abs, mean)) < 0.5 else f"(level - {_numbers(mean)})"
        divisor = _numbers([1 / gain for gain in self.gain])
        return level if divisor == "1" else f"{level} / {divisor}"


def _numbers(values: list[float]) -> str:
    if np.ptp(values) < 0.003 * max(map(abs, values)):
        values = [float(np.mean(values))]
    texts = [f"{value:.0f}" if abs(value - round(value)) < 0.002 * abs(value) else f"{value:.4g}" for value in values]
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"


@dataclass(frozen=True)
class Recipe:
    stage: Preprocess
    placement: Placement
    resampler: Resampler
    colour: Colour
    fill: tuple[float, ...] | None
    """The padding's level in each plane; `None` if it is not constant."""
    turn: int = 0
    misread: Cause | None = None
    """What had to be undone before the tensor showed a picture at all."""
    unrounded: bool = False
    """The image is centred to a fraction of a pixel."""
    other_decoder: bool = False
    """It is reproduced only as closely as two JPEG decoders agree."""
    recolouring: Recolouring | None = None

    @classmethod
    def of(cls, stage: Preprocess, placement: Placement) -> "Recipe":
        settings = stage.settings
        return cls(stage, placement, resamplers.expected(settings), Colour.of(settings), (settings.pad_value,) * 3)

    def render(self, image: Array) -> Array:
        """`[H,W,3]`."""
        canvas = np.empty((*self.placement.canvas, 3), np.float32)
        canvas[:] = self.fill or 0
        inner, outer = windows(self.placement)
        image = self.recolouring.apply(image) if self.recolouring else image
        canvas[outer] = self.resampler.resize(turned(image, self.turn), self.placement.resized, inner[0])[:, inner[1]]
        return self.colour.apply(canvas)

    def causes(self) -> list[Cause]:
        return [*self._colours(), *self._geometry(), *([self.misread] if self.misread else [])]

    def _colours(self) -> Iterator[Cause]:
        ours, right, name = self.colour, Colour.of(self.stage.settings), self.stage.name
        if self.recolouring:
            yield self.recolouring.cause
        if ours.order != right.order:
            message = f"channels are {ours.channels}, the model expects {right.channels}"
            fix = (
                f"Write the channels in the order {right.channels}; OpenCV decodes to BGR, most other libraries to RGB."
            )
            yield Cause(name, "channel-order", message, fix, {"order": ours.channels})
        if (ours.gain, ours.bias) != (right.gain, right.bias):
            message = f"values are {ours.formula}, the model expects {right.formula}"
            fitted = {"gain": list(ours.gain), "bias": list(ours.bias)}
            yield Cause(name, "normalization", message, f"Compute {right.formula}.", fitted)
        wanted = self.stage.settings.pad_value
        if self.fill != (wanted,) * 3 and np.less(self.placement.resized, self.placement.canvas).any():
            fill = self.fill and [round(level) for level in self.fill]
            level = fill[0] if fill and len(set(fill)) == 1 else fill
            what = "is not constant, as if it were never written" if fill is None else f"is {level}"
            fix = f"Fill the whole input with the level {wanted} for each image, before normalising."
            yield Cause(name, "pad-value", f"the padding {what}; the model expects {wanted}", fix, {"value": level})

    def _geometry(self) -> Iterator[Cause]:
        ours, settings, name = self.placement, self.stage.settings, self.stage.name
        right = usual = self.stage.placement(ours.source)
        if self.turn:
            fix = "Turn the image upright by its EXIF tag, once, as cv::imread does, and do not flip or transpose it."
            yield Cause(name, "orientation", f"the image is {TURNS[self.turn]}", fix, {"turn": TURNS[self.turn]})
        if ours.canvas != right.canvas:
            message = f"the input is {_size(ours.canvas)}, the model expects {_size(right.canvas)}"
            fix = f"Make every input {_size(right.canvas)}; if yours is the size that you mean, give it as --imgsz."
            yield Cause(name, "input-shape", message, fix, {"size": list(ours.canvas)})
            right = place(ours.source, ours.canvas, settings)
            if ours.resized == usual.resized:
                right = replace(right, resized=usual.resized, offset=centred(usual.resized, ours.canvas))
        sizes = f"a {_size(ours.source)} image becomes {_size(ours.resized)}, where the model expects it"
        fitted = {"resized": list(ours.resized), "offset": list(ours.offset)}
        wanted = f"Resize that image to {_size(right.resized)} and put its corner at {_corner(right.offset)}."
        if np.abs(np.subtract(ours.resized, right.resized)).max() > 1:
            how = "stretched" if ours.resized == ours.canvas else "scaled and padded"
            how = "cropped" if np.greater(ours.resized, ours.canvas).any() else how
            message = f"the image is {how}: {sizes} {_FITS[settings.fit]} at {_size(right.resized)}"
            yield Cause(name, "stretch", message, wanted, fitted)
            if settings.centered and np.abs(np.subtract(ours.offset, centred(ours.resized, ours.canvas))).max() > 1:
                yield Cause(name, "pad-position", f"it starts at {_corner(ours.offset)}, off centre", wanted, fitted)
        elif ours.offset != right.offset:
            message = f"a {_size(ours.source)} image starts at {_corner(ours.offset)}, not at {_corner(right.offset)}"
            yield Cause(name, "pad-position", message, wanted, fitted)
        elif ours.resized != right.resized:
            yield Cause(
                name, "pad-position", f"sizes are rounded otherwise: {sizes} at {_size(right.resized)}", wanted, fitted
            )
        elif self.unrounded:
            message = (
                "the image is warped to a size and place that are not rounded to whole pixels, as the model expects"
            )
            yield Cause(name, "pad-position", message, wanted, fitted)
        if self.resampler is not (resampler := resamplers.expected(settings)) and not self.unrounded:
            message = f"the resize is {self.resampler.name}; the model expects {resampler.name}"
            fix = "Resize as Pillow does, with a filter that widens when it shrinks."
            if not settings.antialias:
                fix = "Resize as cv::resize does: read at (i + 0.5) * source / resized - 0.5, clamped to the image."
            yield Cause(name, "resize-sampling", message, fix, {"sampling": self.resampler.name})


def centred(resized: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
    return (canvas[0] - resized[0]) // 2, (canvas[1] - resized[1]) // 2


def layout_cause(stage: Preprocess, message: str) -> Cause:
    order = "all of the first channel, then the second, then the third"
    fix = f"Write {order if stage.settings.layout == 'nchw' else 'the three channels of each pixel together'}."
    return Cause(stage.name, "memory-layout", message, fix)


def _size(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"


def _corner(offset: tuple[int, int]) -> str:
    return f"row {offset[0]}, column {offset[1]}"
