"""From network pixels back to the source image."""

from dataclasses import dataclass

import numpy as np

from parity.core.detections import BOX, PLAIN, Columns, Detections
from parity.core.tensors import Array, Sample, ShapeRange, Tensors, Trace, first
from parity.stages.base import Comparison, Execute, Program, ProgramInput, Stage
from parity.stages.boxes import compare_rows
from parity.stages.geometry import Placement
from parity.stages.preprocess import Preprocess

TOLERANCE_NETWORK_PIXELS = 0.76
"""Correct inverses differ in whether they round the resized side (a quarter pixel) and the pad (a half)."""

_POINTS = 8192
_FAR = 1e30


def unwarp(rows: Array, placement: Placement, columns: Columns = PLAIN) -> Array:
    """`rows` with their corners and key points in source pixels, clipped to the image. An oriented box is not."""
    offset, gain, least, limit = _by_axis(placement, columns)
    restored, index = rows.astype(np.float32), _points(columns)
    restored[:, index] = np.clip((restored[:, index] - offset) / gain, least, limit)
    return restored


def by_corner(placement: Placement) -> Array:
    """Offset, gain and limit, each as x, y, x, y."""
    pairs = np.array([placement.offset, placement.gain, placement.source], np.float32)
    return np.tile(pairs[:, ::-1], 2)


def _by_axis(placement: Placement, columns: Columns) -> Array:
    """Offset, gain, and the least and the largest value, each as x, y."""
    offset, gain, limit = by_corner(placement)[:, :2]
    return np.array([offset, gain, *([[-_FAR] * 2, [_FAR] * 2] if columns.angle else [[0, 0], limit])], np.float32)


def _points(columns: Columns) -> Array:
    """`[N,2]`: the columns of each corner's and each key point's x and y."""
    numbers = Detections(np.arange(columns.width), columns)
    return np.concatenate([numbers.boxes.reshape(2, 2), numbers.keypoints[:, :2]])


@dataclass(frozen=True)
class Restore(Stage):
    name = "restore"
    reads = ("nms",)
    output = "detections"
    preprocess: Preprocess
    columns: Columns = PLAIN
    must_clip: bool = True
    """Otherwise the model's own code leaves boxes past the image's edge, and a deployment may do either."""

    def arguments(self, sample: Sample, trace: Trace) -> tuple[Array, tuple[int, int]]:
        return Detections(first(trace["nms"]), self.columns).final, sample.size

    def reference(self, sample: Sample, trace: Trace) -> Tensors:
        rows, size = self.arguments(sample, trace)
        return {self.name: unwarp(rows, self.preprocess.placement(size), self.columns)}

    def program(self) -> Program:
        from parity.stages.programs import Unwarp

        points = ProgramInput("points", "float32", ShapeRange((1, 2), (32, 2), (_POINTS, 2)))
        geometry = (ProgramInput.fixed(name, "float32", 2) for name in ("offset", "gain", "least", "limit"))
        return Program(Unwarp(), (points, *geometry), (self.name,))

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        rows, index = self.arguments(sample, trace)[0].astype(np.float32), _points(self.columns)
        geometry = _by_axis(self.preprocess.placement(sample.size), self.columns)
        points = np.ascontiguousarray(rows[:, index].reshape(-1, 2))
        for start in range(0, len(points), _POINTS):
            (points[start : start + _POINTS],) = execute(points[start : start + _POINTS], *geometry)
        rows[:, index] = points.reshape(len(rows), *index.shape)
        return {self.name: rows}

    def clipped(self, rows: Array, size: tuple[int, int]) -> Array:
        """A deployment's rows, with what it need not clip to the image clipped."""
        if rows.ndim != 2 or rows.shape[1] < self.columns.width or (self.must_clip and not self.columns.keypoints):
            return rows
        inside = unwarp(rows, Placement(size, size, (0, 0), size), self.columns)
        if self.must_clip:
            inside[:, BOX] = rows[:, BOX]
        return inside

    def compare(self, expected: Tensors, actual: Tensors, sample: Sample, trace: Trace) -> Comparison:
        pixels = TOLERANCE_NETWORK_PIXELS / min(self.preprocess.placement(sample.size).gain)
        return compare_rows(first(expected), self.clipped(first(actual), sample.size), self.columns, pixels=pixels)
