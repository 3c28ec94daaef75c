"""From the network's outputs to candidate boxes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.compare.detections import match
from parity.core.case import DecodeSettings
from parity.core.detections import AFTER_BOX, BOX, CLASS, SCORE, Columns, Detections
from parity.core.tensors import Array, Sample, Tensors, Trace, first
from parity.stages.base import Comparison, Execute, Program, ProgramInput, Stage, eager
from parity.stages.boxes import SCORE_TOLERANCE, compare_rows
from parity.stages.heads import DecodedHead, Head


@dataclass(frozen=True)
class Decode(Stage):
    """Rows of x1, y1, x2, y2, score, class and the head's extras, in anchor order, for scores above the threshold."""

    name = "decode"
    reads = ("engine",)
    output = "detections"
    settings: DecodeSettings
    head: Head

    @property
    def columns(self) -> Columns:
        return self.head.columns

    def reference(self, sample: Sample, trace: Trace) -> Tensors:
        return self.run(self._in_numpy if type(self.head) is DecodedHead else self._eager, sample, trace)

    def _in_numpy(self, output: Array) -> list[Array]:
        """Such a head only needs slicing, and importing PyTorch for that would double a short run's time."""
        values, end = output[0], 4 + self.head.classes
        centre, half, scores = values[:2], values[2:4] / 2, values[4:end]
        with np.errstate(invalid="ignore", over="ignore"):
            rows = np.concatenate([centre - half, centre + half, values[end:]]).T
        return [rows, scores.T] if self.settings.multi_label else [rows, scores.max(0), scores.argmax(0)]

    @cached_property
    def _eager(self) -> Execute:
        return eager(self.program())

    def program(self) -> Program:
        from parity.stages.programs import Candidates

        inputs = tuple(ProgramInput.fixed(f"head{i}", "float32", *shape) for i, shape in enumerate(self.head.shapes))
        outputs = ("rows", "scores") if self.settings.multi_label else ("rows", "scores", "classes")
        return Program(Candidates(self.head.dense, not self.settings.multi_label), inputs, outputs)

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        outputs = list(trace["engine"].values())[: len(self.head.shapes)]
        rows, scores, *best = execute(*(tensor.astype(np.float32, copy=False) for tensor in outputs))
        chosen = np.nonzero(scores > np.float32(self.settings.score_threshold))
        classes = best[0][chosen] if best else chosen[1]
        rows = rows[chosen[0]]
        return {self.name: Detections.of(rows[:, BOX], scores[chosen], classes, rows[:, AFTER_BOX]).rows}

    def compare(self, expected: Tensors, actual: Tensors, sample: Sample, trace: Trace) -> Comparison:
        wanted, got, threshold = first(expected), first(actual), self.settings.score_threshold
        comparison = compare_rows(wanted, got, self.columns, threshold=threshold)
        if comparison.problem and comparison.pairs and not self.settings.multi_label:
            return compare_rows(self._break_ties_alike(wanted, got, trace), got, self.columns, threshold=threshold)
        return comparison

    def _break_ties_alike(self, wanted: Array, got: Array, trace: Trace) -> Array:
        """`wanted`, with the other side's class wherever two classes tie for the best score."""
        import torch

        _, scores, _ = self.head.dense([torch.tensor(tensor).float() for tensor in trace["engine"].values()])
        table = scores[0].numpy()
        table = table[table.max(1) > np.float32(self.settings.score_threshold)]
        matches = match(wanted, got, columns=self.columns)
        theirs = got[matches.right, CLASS]
        valid = np.isin(theirs, np.arange(table.shape[1]))
        rows, theirs = matches.left[valid], theirs[valid]
        tied = table[rows, theirs.astype(np.intp)] >= wanted[rows, SCORE] - SCORE_TOLERANCE
        wanted = wanted.copy()
        wanted[rows[tied], CLASS] = theirs[tied]
        return wanted
