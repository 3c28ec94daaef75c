"""From an image to the network's input."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from parity.core.case import PreprocessSettings
from parity.core.tensors import Array, Sample, ShapeRange, Tensors, Trace, first
from parity.stages.base import Comparison, Execute, Program, ProgramInput, Stage
from parity.stages.geometry import Placement, place
from parity.stages.sampling import taps

TOLERANCE_LEVELS = 1.5
"""Correct resizers differ by one grey level, because some work in fixed point."""

_LARGEST_SIDE = 8192
_OPENCV = {"bilinear": cv2.INTER_LINEAR, "nearest": cv2.INTER_NEAREST, "cubic": cv2.INTER_CUBIC}


@dataclass(frozen=True)
class Preprocess(Stage):
    """Resize, pad or crop, order the channels, normalise and lay out."""

    name = "preprocess"
    reads = ()
    output = "image"
    settings: PreprocessSettings
    size: tuple[int, int]

    def placement(self, source: tuple[int, int]) -> Placement:
        return place(source, self.size, self.settings)

    def reference(self, sample: Sample, trace: Trace) -> Tensors:
        """Resized by OpenCV or Pillow themselves, since those are what models are trained with."""
        return {self.name: self.normalise(self.canvas(sample.image, self.placement(sample.size)))}

    def canvas(self, image: Array, placement: Placement) -> Array:
        """The resized image on its background, still BGR bytes."""
        size = placement.resized[::-1]
        if placement.resized == placement.source:
            resized = image
        elif self.settings.antialias:
            from PIL import Image

            method = Image.Resampling[self.settings.sampling.upper().replace("CUBIC", "BICUBIC")]
            resized = np.asarray(Image.fromarray(image).resize(size, method))
        else:
            resized = cv2.resize(image, size, interpolation=_OPENCV[self.settings.sampling])
        canvas = np.full((*placement.canvas, 3), self.settings.pad_value, np.uint8)
        top, left = placement.offset
        window = canvas[max(top, 0) :, max(left, 0) :]
        shown = resized[max(-top, 0) :, max(-left, 0) :][: window.shape[0], : window.shape[1]]
        window[: shown.shape[0], : shown.shape[1]] = shown
        return canvas

    def normalise(self, canvas: Array) -> Array:
        settings = self.settings
        planes = cv2.split(canvas)[:: -1 if settings.channels == "rgb" else 1]
        levels = np.arange(256, dtype=np.float32) / np.float32(settings.divisor)
        tensor = np.empty((1, 3, *canvas.shape[:2]), np.float32)
        for plane, mean, std, out in zip(planes, settings.mean, settings.std, tensor[0], strict=True):
            cv2.LUT(plane, (levels - np.float32(mean)) / np.float32(std), dst=out)
        return tensor if settings.layout == "nchw" else np.ascontiguousarray(tensor.transpose(0, 2, 3, 1))

    def program(self) -> Program:
        from parity.stages.programs import Warp

        usual = taps(2, 2, self.settings.sampling, False)[0].shape[1]
        least, most = (1, 4 * _LARGEST_SIDE // min(self.size) + 8) if self.settings.antialias else (usual, usual)
        # TensorRT reserves memory for the largest shape, and `run` sends only the pixels that are read.
        image = ShapeRange((1, 1, 3), (*self.size, 3), (*(min(max(_LARGEST_SIDE, n), n * most) for n in self.size), 3))
        inputs = [ProgramInput("image", "float32", image)]
        for axis, length in zip(("row", "column"), self.size, strict=True):
            table = ShapeRange((length, least), (length, usual), (length, most))
            inputs += [ProgramInput(f"{axis}s", "int32", table), ProgramInput(f"{axis}_weights", "float32", table)]
        return Program(Warp(self.settings, self.size), tuple(inputs), (self.name,))

    def tables(self, source: tuple[int, int]) -> list[Array]:
        """For each row of the canvas, then each column: source indices and weights. Padding has no weight."""
        placement = self.placement(source)
        tables = []
        for axis in (0, 1):
            index, weights = taps(
                source[axis], placement.resized[axis], self.settings.sampling, self.settings.antialias
            )
            position = np.arange(self.size[axis]) - placement.offset[axis]
            inside = (position >= 0) & (position < len(index))
            position = np.where(inside, position, 0)
            tables += [index[position], weights[position] * inside[:, None]]
        return tables

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        rows, row_weights, columns, column_weights = self.tables(sample.size)
        # Only the pixels that are read are sent, so a photo of any size fits the program's shape range.
        used_rows, used_columns = np.unique(rows), np.unique(columns)
        rows, columns = np.searchsorted(used_rows, rows), np.searchsorted(used_columns, columns)
        image = sample.image.take(used_rows, 0).take(used_columns, 1).astype(np.float32)
        (tensor,) = execute(image, rows.astype(np.int32), row_weights, columns.astype(np.int32), column_weights)
        return {self.name: tensor}

    def compare(self, expected: Tensors, actual: Tensors, sample: Sample, trace: Trace) -> Comparison:
        wanted, got = first(expected), first(actual)
        if got.shape != wanted.shape:
            return Comparison.misshapen(got, list(wanted.shape))
        levels = self._levels_apart(wanted, got)
        if levels > TOLERANCE_LEVELS and self.settings.antialias and self.settings.sampling == "cubic":
            levels = min(levels, *(self._levels_apart(other, got) for other in self._in_either_order(sample)))
        summary = f"off by up to {levels:.3g} grey levels" if np.isfinite(got).all() else "holds NaN or infinity"
        return Comparison(summary if levels > TOLERANCE_LEVELS else None, summary, levels, {"input": (wanted, got)})

    def _levels_apart(self, wanted: Array, got: Array) -> float:
        per_level = self.settings.divisor * np.array(self.settings.std, np.float32)
        spatial = (0, 2, 3) if self.settings.layout == "nchw" else (0, 1, 2)
        return float(np.nan_to_num((np.abs(got - wanted).max(spatial) * np.abs(per_level)).max(), nan=np.inf))

    def _in_either_order(self, sample: Sample) -> Iterator[Array]:
        """Pillow clips a cubic's overshoot between its passes, and on tall images it may take the vertical first."""
        whole = self.placement(sample.size)
        for size in ((whole.source[0], whole.resized[1]), (whole.resized[0], whole.source[1])):
            halfway = self.canvas(sample.image, Placement(whole.source, size, (0, 0), size))
            yield self.normalise(self.canvas(halfway, replace(whole, source=size)))
