"""Instance masks: each kept box's coefficients times the prototypes, upsampled and cropped to the box."""

from dataclasses import dataclass

import cv2
import numpy as np

from parity.core.detections import BASIC_WIDTH, BOX, CLASS, EXTRAS, SCORE
from parity.core.tensors import Array, Sample, ShapeRange, Tensors, Trace, first
from parity.stages.base import Comparison, Execute, Program, ProgramInput, Stage
from parity.stages.boxes import HALF_STEP, pixel_tolerance
from parity.stages.heads import DecodedHead
from parity.stages.ranked_heads import RowsHead

_ROWS = 8
"""Masks that the program makes at a time."""


@dataclass(frozen=True)
class Masks(Stage):
    """`[K,H,W]` bytes of 0 or 1 in network pixels, one for each row of `nms`, in its order.

    A pixel is set if its logit is above 0, its column is in [x1, x2) and its row in [y1, y2). The logits are
    upsampled bilinearly, with half-pixel centres.
    """

    name = "masks"
    reads = ("engine", "nms")
    output = "masks"
    head: DecodedHead | RowsHead
    prototypes: tuple[int, ...]
    """The shape of the network's second output, `[1,E,h,w]`."""
    size: tuple[int, int]

    def arguments(self, sample: Sample, trace: Trace) -> tuple[Array, Array]:
        return self.operands(trace)

    def operands(self, trace: Trace) -> tuple[Array, Array]:
        """The kept rows, `[K,6+E]`, and the prototypes. Rows without coefficients get those of their anchor."""
        anchors, prototypes = (tensor.astype(np.float32, copy=False) for tensor in trace["engine"].values())
        rows = first(trace["nms"]).astype(np.float32, copy=False)
        if rows.shape[1] > BASIC_WIDTH:
            return rows, prototypes
        import torch

        corners, scores, coefficients = (part[0].numpy().T for part in self.head.dense([torch.tensor(anchors)]))
        labels = np.clip(np.nan_to_num(rows[:, CLASS]), 0, len(scores) - 1).astype(np.intp)
        # Neighbouring anchors can give nearly the same box; the score tells them apart.
        nearest = [
            (np.abs(corners - row[BOX, None]).max(0) + 100 * np.abs(scores[label] - row[SCORE])).argmin()
            for row, label in zip(rows, labels, strict=True)
        ]
        return np.column_stack([rows, coefficients.T[nearest]]), prototypes

    def reference(self, sample: Sample, trace: Trace) -> Tensors:
        rows, prototypes = self.operands(trace)
        masks = np.zeros((len(rows), *self.size), np.uint8)
        for row, mask in zip(rows, masks, strict=True):
            window = self.window(row[BOX])
            mask[window] = self.logits(row[EXTRAS], prototypes)[window] > 0
        return {self.name: masks}

    def logits(self, coefficients: Array, prototypes: Array) -> Array:
        return cv2.resize(np.tensordot(coefficients, prototypes[0], 1), self.size[::-1])

    def window(self, box: Array) -> tuple[slice, slice]:
        """The rows and columns that a box keeps."""
        x1, y1, x2, y2 = np.ceil(np.clip(np.nan_to_num(box), 0, max(self.size))).astype(int)
        return slice(y1, y2), slice(x1, x2)

    def program(self) -> Program:
        from parity.stages.dense_programs import PaintMasks

        columns = BASIC_WIDTH + self.head.extras
        rows = ProgramInput("rows", "float32", ShapeRange((1, columns), (_ROWS, columns), (_ROWS, columns)))
        prototypes = ProgramInput.fixed("prototypes", "float32", *self.prototypes)
        return Program(PaintMasks(self.prototypes, self.size), (rows, prototypes), (self.name,))

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        rows, prototypes = self.operands(trace)
        masks = np.empty((len(rows), *self.size), np.uint8)
        for start in range(0, len(rows), _ROWS):
            (masks[start : start + _ROWS],) = execute(np.ascontiguousarray(rows[start : start + _ROWS]), prototypes)
        return {self.name: masks}

    def compare(self, expected: Tensors, actual: Tensors, sample: Sample, trace: Trace) -> Comparison:
        wanted, got = first(expected), first(actual)
        if not len(wanted) and not got.size:
            return Comparison(None, "nothing on either side", empty=True)
        if got.shape != wanted.shape:
            return Comparison.misshapen(got, list(wanted.shape))
        got = binary(got)
        wrong = self._wrong_pixels(wanted, got, trace)
        if wrong.any():  # The rows of `nms` may come in any order, and the masks with them.
            reordered = got[_likeliest_order(wanted, got)]
            if not (other := self._wrong_pixels(wanted, reordered, trace)).any():
                got, wrong = reordered, other
        lowest = min(mask_iou(a, b) for a, b in zip(wanted, got, strict=True))
        summary = f"{len(wanted)} masks, the lowest IoU {lowest:.4f}"
        problem = f"{np.count_nonzero(wrong)} of {len(wanted)} masks differ, with an IoU down to {lowest:.3f}"
        return Comparison(problem if wrong.any() else None, summary, 1 - lowest, {"masks": (wanted, got)})

    def _wrong_pixels(self, wanted: Array, got: Array, trace: Trace) -> Array:
        """For each mask, the pixels that differ by more than rounding its logits and its box to FP16 explains."""
        rows, prototypes = self.operands(trace)
        wrong = np.zeros(len(rows), int)
        for index, (row, hair) in enumerate(zip(rows, pixel_tolerance(rows), strict=True)):
            if np.array_equal(wanted[index], got[index]):
                continue
            logits = self.logits(row[EXTRAS], prototypes)
            slack = 2 * HALF_STEP * self.logits(np.abs(row[EXTRAS]), np.abs(prototypes))
            grow = hair * np.array([-1, -1, 1, 1])
            may, must = np.zeros((2, *self.size), bool)
            outer, inner = self.window(row[BOX] + grow), self.window(row[BOX] - grow)
            may[outer], must[inner] = (logits > -slack)[outer], (logits > slack)[inner]
            wrong[index] = np.count_nonzero(np.where(got[index], ~may, must))
        return wrong


def binary(masks: Array) -> Array:
    """Bytes of 0 or 1, from booleans, 0 and 255, or probabilities."""
    return (masks > (0.5 if masks.dtype.kind == "f" else 0)).view(np.uint8)


def mask_iou(a: Array, b: Array) -> float:
    """1 where both are empty."""
    union = np.count_nonzero(a | b)
    return np.count_nonzero(a & b) / union if union else 1.0


def _likeliest_order(wanted: Array, got: Array) -> list[int]:
    """For each wanted mask, the unused one with the nearest outline."""
    outlines = [np.column_stack([m.sum(1, np.int32), m.sum(2, np.int32)]) for m in (wanted, got)]
    unused, order = list(range(len(got))), []
    for outline in outlines[0]:
        order.append(unused.pop(int(np.abs(outlines[1][unused] - outline).sum(1).argmin())))
    return order
