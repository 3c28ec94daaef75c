"""From network pixels back to the source image."""

from dataclasses import dataclass

import numpy as np

from parity.core.detections import BASIC, BOX, PLAIN, Columns, Detections
from parity.core.tensors import Array, Sample, ShapeRange, Tensors, Trace, first
from parity.stages.base import Comparison, Execute, Program, ProgramInput, Stage
from parity.stages.boxes import compare_rows
from parity.stages.geometry import Placement
from parity.stages.preprocess import Preprocess

TOLERANCE_NETWORK_PIXELS = 0.76
"""Correct inverses differ in whether they round the resized side (a quarter pixel) and the pad (a half)."""

_ROWS = 1024


def unwarp(rows: Array, placement: Placement) -> Array:
    """`rows` with their corners in source pixels, clipped to the image."""
    offset, gain, limit = by_corner(placement)
    restored = rows.astype(np.float32)
    restored[:, BOX] = np.clip((restored[:, BOX] - offset) / gain, 0, limit)
    return restored


def by_corner(placement: Placement) -> Array:
    """Offset, gain and limit, each as x, y, x, y."""
    pairs = np.array([placement.offset, placement.gain, placement.source], np.float32)
    return np.tile(pairs[:, ::-1], 2)


@dataclass(frozen=True)
class Restore(Stage):
    name = "restore"
    reads = ("nms",)
    output = "detections"
    preprocess: Preprocess
    columns: Columns = PLAIN

    def arguments(self, sample: Sample, trace: Trace) -> tuple[Array, tuple[int, int]]:
        return Detections(first(trace["nms"]), self.columns).final, sample.size

    def reference(self, sample: Sample, trace: Trace) -> Tensors:
        return {self.name: unwarp(first(trace["nms"])[:, BASIC], self.preprocess.placement(sample.size))}

    def program(self) -> Program:
        from parity.stages.programs import Unwarp

        boxes = ProgramInput("boxes", "float32", ShapeRange((1, 4), (16, 4), (_ROWS, 4)))
        geometry = (ProgramInput.fixed(name, "float32", 4) for name in ("offset", "gain", "limit"))
        return Program(Unwarp(), (boxes, *geometry), (self.name,))

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        rows = first(trace["nms"])[:, BASIC].astype(np.float32)
        geometry = by_corner(self.preprocess.placement(sample.size))
        for start in range(0, len(rows), _ROWS):
            boxes = rows[start : start + _ROWS, BOX]
            (boxes[:],) = execute(np.ascontiguousarray(boxes), *geometry)
        return {self.name: rows}

    def compare(self, expected: Tensors, actual: Tensors, sample: Sample, trace: Trace) -> Comparison:
        gain = min(self.preprocess.placement(sample.size).gain)
        return compare_rows(first(expected), first(actual), pixels=TOLERANCE_NETWORK_PIXELS / gain)
