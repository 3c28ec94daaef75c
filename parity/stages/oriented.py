"""NMS for oriented boxes, as Ultralytics does it."""

from dataclasses import dataclass

import numpy as np

from parity.compare.overlaps import prob_iou
from parity.core.detections import CLASS
from parity.core.tensors import Array, Sample, ShapeRange, Tensors, Trace, first
from parity.stages.base import Execute, Program, ProgramInput
from parity.stages.nms import Nms, by_score

_BLOCK = 512


@dataclass(frozen=True)
class OrientedNms(Nms):
    """The overlap is ProbIoU, and a box is suppressed by any stronger one, kept or not. Greedy NMS is no fault."""

    def keep(self, rows: Array) -> Array:
        rows = by_score(rows)
        groups, alive = (
            np.zeros(len(rows)) if self.settings.class_agnostic else rows[:, CLASS],
            np.ones(len(rows), bool),
        )
        for start in range(0, len(rows) if self.settings.iou_threshold < 1 else 0, _BLOCK):
            for group in np.unique(groups[start : start + _BLOCK]):
                rivals = np.flatnonzero(groups[: start + _BLOCK] == group)
                own = rivals[rivals >= start]
                beaten = prob_iou(rows[own, None], rows[rivals]) > self.settings.iou_threshold
                alive[own] = ~(beaten & (rivals < own[:, None])).any(1)
            if alive[: start + _BLOCK].sum() >= self.settings.max_detections:
                break
        return rows[alive][: self.settings.max_detections]

    def suppressors(self, candidates: Array, kept: Array) -> Array:
        return candidates

    def program(self) -> Program:
        from parity.stages.programs import SuppressOriented

        columns = self.columns.width + 1
        block = ShapeRange((1, columns), (64, columns), (_BLOCK, columns))
        inputs = ProgramInput("rows", "float32", block), ProgramInput("rivals", "float32", block)
        return Program(SuppressOriented(self.settings), inputs, ("beaten",))

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        rows = by_score(first(trace["decode"])).astype(np.float32, copy=False)
        ranked = np.column_stack([rows[:, : self.columns.width], np.arange(len(rows), dtype=np.float32)])
        alive = np.ones(len(rows), bool)
        for start in range(0, len(rows), _BLOCK):
            for rivals in range(0, start + 1, _BLOCK):
                (beaten,) = execute(ranked[start : start + _BLOCK], ranked[rivals : rivals + _BLOCK])
                alive[start : start + _BLOCK] &= beaten == 0
            if alive[: start + _BLOCK].sum() >= self.settings.max_detections:
                break
        return {self.name: rows[alive][: self.settings.max_detections]}
