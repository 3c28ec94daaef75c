"""The pipeline of an image classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from parity.core.case import Case
from parity.core.results import Agreement
from parity.core.tensors import Array, DeviceArray, Sample, Tensors, Trace, first
from parity.stages.base import Comparison, Execute, Pipeline, Program, ProgramInput, Stage
from parity.stages.boxes import HALF_STEP
from parity.stages.distributions import distribution, moved_probability
from parity.stages.preprocess import Preprocess

if TYPE_CHECKING:
    from torch import Tensor

TOP = 5

_LEAST = 1e-30
_SAFE_LEAD = 5.0
"""In logits. A change in a smaller lead is measured against this one, since it shows in the probabilities anyway."""


@dataclass(frozen=True)
class TopFive(Stage):
    """`[5,2]`: class and probability, best first. Fewer rows if there are fewer classes; a lone score is class 1's."""

    name = "decode"
    reads = ("engine",)
    output = "top classes"
    shape: tuple[int, ...]
    """Of the network's output."""
    probabilities: bool = False

    @property
    def classes(self) -> int:
        return max(int(np.prod(self.shape)), 2)

    def shares(self, trace: Trace) -> Array:
        """Every class's probability."""
        return distribution(first(trace["engine"]).ravel(), 0, self.probabilities)

    def reference(self, sample: Sample, trace: Trace) -> Tensors:
        shares = self.shares(trace)
        best = np.argsort(-shares, kind="stable")[:TOP]
        return {self.name: np.column_stack([best, shares[best]]).astype(np.float32)}

    def program(self) -> Program:
        from parity.stages.dense_programs import TopClasses

        scores = ProgramInput.fixed("scores", "float32", *self.shape)
        module = TopClasses(min(TOP, self.classes), self.probabilities, lone=max(self.shape) == 1)
        return Program(module, (scores,), (self.name,))

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        (rows,) = execute(np.ascontiguousarray(first(trace["engine"]), np.float32))
        return {self.name: rows}

    def compare(self, expected: Tensors, actual: Tensors, sample: Sample, trace: Trace) -> Comparison:
        wanted, got = first(expected), first(actual)
        if not self.well_formed(got):
            return Comparison.misshapen(got, f"up to {len(wanted)} rows of class and probability")
        wanted, deserved = wanted[: len(got)], self.shares(trace)[got[:, 0].astype(np.intp)]
        off = float(np.nan_to_num(np.abs(got[:, 1] - wanted[:, 1]), nan=np.inf).max())
        summary = f"probabilities off by up to {off:.2g}"
        problem = summary if off > 2 * HALF_STEP else None
        # Classes that tie may come in either order.
        if len(set(got[:, 0])) < len(got) or not np.allclose(deserved, wanted[:, 1], 8 * HALF_STEP, 1e-7):
            problem = f"the classes are {got[:, 0].astype(int).tolist()}, expected {wanted[:, 0].astype(int).tolist()}"
        return Comparison(problem, summary, off, {"probabilities": (wanted[:, 1], got[:, 1])})

    def well_formed(self, rows: Array) -> bool:
        shaped = rows.ndim == 2 and rows.shape[1] == 2 and 0 < len(rows) <= min(TOP, self.classes)
        return shaped and bool(np.isin(rows[:, 0], np.arange(self.classes)).all())


class ClassPipeline(Pipeline):
    unit = "predictions"
    before: Preprocess

    def __init__(self, case: Case, size: tuple[int, int], shape: tuple[int, ...]) -> None:
        self.before = Preprocess(case.preprocess, size)
        self.decode = TopFive(shape, case.decode.probabilities)
        self.after = (self.decode,)

    def parts(self, outputs: dict[str, DeviceArray]) -> dict[str, DeviceArray]:
        return {"scores": first(outputs)}

    def agreement(self, reference: Trace, target: Trace) -> Agreement:
        """The probability that moves between classes, or the change in the best class's lead if that is more.

        A tie costs nothing. On easy images only the lead shows harm, which harder images would show as errors.
        """
        wanted, got = first(reference["decode"]), first(target["decode"])
        before, after = (self.decode.shares(side if "engine" in side else reference) for side in (reference, target))
        named, reported = np.array([-1]), np.zeros_like(after)
        if self.decode.well_formed(got):  # What the target reports overrules what its network gave.
            named, values = got[:, 0].astype(np.intp), np.clip(np.nan_to_num(got[:, 1]), 0, 1)
            reported = np.minimum(after, values.min())
            reported[named] = values
        moved = max(np.maximum(before - reported, 0).sum(), np.maximum(reported - before, 0).sum())
        logs, best = np.log(np.stack([before, after]) + _LEAST), wanted[:, 0].astype(np.intp)
        lead, new_lead = logs[:, best[:1]] - logs[:, best[1:]]
        eroded = (np.abs(new_lead - lead) / np.maximum(lead, _SAFE_LEAD)).mean()
        if self.decode.probabilities:  # A narrow type rounds small probabilities to zero, which says nothing of a lead.
            eroded = 0
        same = bool(named[0] == best[0])
        parts = {
            "top-1": Agreement(cost=float(not same), weight=1),
            "top-5": Agreement(cost=len(np.setdiff1d(named, best)), weight=len(named)),
            "KL": Agreement(cost=max(float(before @ (logs[0] - logs[1])), 0), weight=1),
        }
        counts = {"kept" if same else "reclassified": 1}
        return Agreement(cost=min(float(max(moved, eroded)), 1), weight=1, counts=counts, parts=parts)

    def describe(self, agreement: Agreement) -> str:
        if not agreement.parts:
            return super().describe(agreement)
        top1, top5, divergence = (agreement.parts[name].loss for name in ("top-1", "top-5", "KL"))
        return f"top-1 agreement {1 - top1:.1%}, top-5 {1 - top5:.1%}, KL {divergence:.2g}"

    def distortion(self, reference: Sequence["Tensor"], outputs: Sequence["Tensor"]) -> "Tensor":
        before, after = reference[0].flatten(1), outputs[0].flatten(1)
        moved = moved_probability(before, after, 1, self.decode.probabilities)
        if self.decode.probabilities or before.shape[1] == 1:
            return moved
        best = before.topk(min(TOP, before.shape[1]), 1).indices
        lead, new_lead = (top[:, :1] - top[:, 1:] for top in (before.gather(1, best), after.gather(1, best)))
        return moved + ((new_lead - lead).abs() / lead.clamp(min=_SAFE_LEAD)).mean(1).sum()
