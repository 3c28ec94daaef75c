"""Greedy non-maximum suppression."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from parity.compare.detections import match
from parity.compare.overlaps import iou, overlap
from parity.core.case import NmsSettings
from parity.core.detections import BASIC, CLASS, PLAIN, SCORE, Columns
from parity.core.tensors import Array, Sample, ShapeRange, Tensors, Trace, first
from parity.stages.base import Comparison, Execute, Program, ProgramInput, Stage
from parity.stages.boxes import SCORE_TOLERANCE, compare_rows

IOU_TOLERANCE = 2e-3
"""A pair this close to the threshold may fall on either side of it."""

_FRESH_ROWS = 512
"""Candidates that the program takes at a time, beside those kept so far; it holds their whole IoU matrix."""


def by_score(rows: Array) -> Array:
    """Best first; ties keep their order."""
    return rows[np.argsort(-rows[:, SCORE], kind="stable")]


def greedy(rows: Array, settings: NmsSettings, measure: Callable[[Array, Array], Array] = iou) -> Array:
    """The kept rows, best first. A box is suppressed by an overlap above the threshold, not by one equal to it."""
    rows = by_score(rows)
    if settings.iou_threshold >= 1:
        return rows[: settings.max_detections]
    groups = np.zeros(len(rows)) if settings.class_agnostic else rows[:, CLASS]
    alive = np.ones(len(rows), bool)
    kept: list[int] = []
    best = 0
    while len(kept) < settings.max_detections and alive[best:].any():
        best += int(alive[best:].argmax())
        kept.append(best)
        alive[best] = False
        rivals = best + np.flatnonzero(alive[best:] & (groups[best:] == groups[best]))
        if len(rivals):
            alive[rivals[measure(rows[best], rows[rivals]) > settings.iou_threshold]] = False
    return rows[kept]


@dataclass(frozen=True)
class Nms(Stage):
    name = "nms"
    reads = ("decode",)
    output = "detections"
    settings: NmsSettings
    columns: Columns = PLAIN

    def reference(self, sample: Sample, trace: Trace) -> Tensors:
        return {self.name: self.keep(first(trace["decode"]))}

    def keep(self, rows: Array) -> Array:
        return greedy(rows, self.settings)

    def suppressors(self, candidates: Array, kept: Array) -> Array:
        """The rows that may suppress weaker ones."""
        return kept

    def program(self) -> Program:
        from parity.stages.programs import Suppress

        most = self.settings.max_detections + _FRESH_ROWS
        column = ShapeRange((1,), (64,), (most,))
        inputs = (
            ProgramInput("rows", "float32", ShapeRange((1, 6), (64, 6), (most, 6))),
            ProgramInput("rank", "float32", column),
            ProgramInput("alive", "float32", column),
        )
        return Program(Suppress(self.settings), inputs, ("kept", "before"))

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        rows = by_score(first(trace["decode"])).astype(np.float32, copy=False)
        kept = rows[:0]
        for start in range(0, len(rows), _FRESH_ROWS):
            window = np.concatenate([kept, rows[start : start + _FRESH_ROWS]])
            boxes, rank = np.ascontiguousarray(window[:, BASIC]), np.arange(len(window), dtype=np.float32)
            alive = np.ones_like(rank)
            for _ in window:  # Each round settles at least one more box.
                alive, before = execute(boxes, rank, alive)
                if np.array_equal(alive, before):
                    break
            kept = window[alive > 0][: self.settings.max_detections]
            if len(kept) == self.settings.max_detections:
                break
        return {self.name: kept}

    def compare(self, expected: Tensors, actual: Tensors, sample: Sample, trace: Trace) -> Comparison:
        comparison = compare_rows(first(expected), first(actual), self.columns)
        if comparison.problem and comparison.pairs and self.could_keep(first(trace["decode"]), first(actual)):
            return replace(comparison, problem=None, summary="the same but for ties", severity=0.5)
        return comparison

    def could_keep(self, candidates: Array, kept: Array) -> bool:
        """Whether greedy NMS gives `kept` for some order among ties and some reading of overlaps at the threshold."""
        matches = match(candidates, kept, columns=self.columns)
        if len(kept) > self.settings.max_detections or compare_rows(matches.pairs[0], kept, self.columns).problem:
            return False
        kept, dropped = matches.pairs[0], matches.lost
        among_kept = self._overlaps(kept, kept)
        np.fill_diagonal(among_kept, 0)
        if (among_kept > self.settings.iou_threshold + IOU_TOLERANCE).any():
            return False
        rivals, threshold = self.suppressors(candidates, kept), self.settings.iou_threshold - IOU_TOLERANCE
        stronger = rivals[:, SCORE] >= dropped[:, None, SCORE] - SCORE_TOLERANCE
        if rivals is not kept:  # No row suppresses itself.
            stronger &= (rivals[:, BASIC] != dropped[:, None, BASIC]).any(2)
        excused = (stronger & (self._overlaps(dropped, rivals) > threshold)).any(1)
        if len(kept) == self.settings.max_detections:
            excused |= dropped[:, SCORE] - SCORE_TOLERANCE <= kept[:, SCORE].min()
        return bool(excused.all())

    def _overlaps(self, a: Array, b: Array) -> Array:
        rivals = self.settings.class_agnostic | (a[:, None, CLASS] == b[:, CLASS])
        return np.where(rivals, overlap(a[:, None], b, self.columns), -1)
