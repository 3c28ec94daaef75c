"""Checking a network by its outputs: a runtime's, a dump of them or those of the user's code."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from parity.compare.mixups import sample_positions
from parity.compare.stats_sums import Sums, to_stats
from parity.core.case import QUANTISED, Precision
from parity.core.errors import ParityError
from parity.core.results import Agreement, Finding
from parity.core.stats import Stats
from parity.core.tensors import Array, Sample, Tensors, all_finite, as_floats, first, to_numpy
from parity.diagnose.causes.base import Cause, Observation, distinct, stale_cause
from parity.diagnose.causes.drift import Drift
from parity.diagnose.causes.engine import altered_modules, undo_mixups
from parity.diagnose.causes.pool import slack_of
from parity.diagnose.checks.findings import to_findings, unknown_cause
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.infer.observed import Observed
from parity.execute.plan import CANDIDATES, DUMPS
from parity.measure.dead import constant_run
from parity.measure.evidence.pictures import Worst
from parity.measure.records import output_errors
from parity.models.artifact import ONNX, built_from
from parity.stages.base import Pipeline
from parity.verdict import limits
from parity.verdict.evidence import StageEvidence
from parity.verdict.outputs import Judgement, is_dead, judge_outputs
from parity.verdict.policy import ruined_inputs

_SAME = 0.02
"""The relative error under which two outputs are of one image."""
_REPRODUCED = 10
_HELD = 10
_OF_ONE_LAYER = ("resize-mode", "fp16-overflow")
"""Causes whose layer can be inferred too."""


def error_of(pipeline: Pipeline, wanted: Tensors, got: Tensors) -> float:
    """Relative, and summed over the parts."""
    if [a.shape for a in wanted.values()] != [a.shape for a in got.values()]:
        return np.inf
    return sum(to_stats(sums).relative_error for sums in output_errors(pipeline, wanted, as_floats(got), "").values())


class OutputsCheck:
    """Every input's error is `add`ed, and a few inputs are looked at closely by `inspect`. `watch` does both."""

    def __init__(
        self, network: ReferenceNetwork, span: Sequence[str], precision: Precision | None, tf32: bool = True
    ) -> None:
        """`span` includes preprocess if the engine's input was not seen, which then may be off by a grey level.

        `precision` is `None` where nothing states it. With `tf32`, what is called FP32 may be TF32.
        """
        self.network, self.span, self.declared, self._tf32 = network, tuple(span), precision, tf32
        self.pipeline, self.notes = network.reference.pipeline, list[str]()
        self.precision: Precision = precision or "fp32"
        """What it was judged as."""
        self.failed: list[str] = []
        self.errors: dict[str, dict[str, Stats]] = {}
        self.agreements: dict[str, Agreement] = {}
        self.mended: Tensors | None = None
        """The latest input's outputs with a mix-up undone, if they have one."""
        self.rerun: Callable[[Sample, Tensors], Tensors] | None = None
        """Runs the engine on other feeds, where that can be done."""
        self._totals: dict[str, Sums] = {}
        self._held = Worst[Observation](_HELD)
        self._prints: dict[str, tuple[Array, Array]] = {}
        self._mixups: list[Cause] = []
        self._dead = ""
        self._watched = False

    @property
    def agreement(self) -> Agreement:
        return sum(self.agreements.values(), Agreement())

    @property
    def inspected(self) -> list[Observation]:
        """Largest error first."""
        return self._held.items

    def error(self, name: str) -> float:
        return sum(stats.relative_error for stats in self.errors[name].values())

    def add(self, name: str, errors: dict[str, Sums], agreement: Agreement) -> None:
        self.agreements[name], self.errors[name] = agreement, {part: to_stats(x) for part, x in errors.items()}
        for part, sums in errors.items():
            self._totals.setdefault(part, Sums()).merge(copy.copy(sums))
            self.errors[name][part].channel_errors = []
        if self.error(name) > limits.FLOOR["fp32"]:
            self.failed.append(name)

    def inspect(self, seen: Observation) -> None:
        name, wanted, got, self.mended = seen.sample.name, seen.given["engine"], as_floats(seen.actual), None
        self._held.offer(error := self.error(name), lambda: seen)
        got = seen.pipeline.aligned(wanted, got)
        positions = sample_positions(first(wanted).size)
        self._prints[name] = first(wanted).flat[positions], first(got).flat[positions]
        if error <= _SAME:
            return
        for mended, causes in undo_mixups("engine", wanted, seen.actual):
            if error_of(seen.pipeline, wanted, mended) < min(error / 3, 1):
                self.mended, self._mixups = as_floats(mended), distinct([*self._mixups, *causes])
                return
        self._dead = self._dead or _dead_stretch(seen.pipeline, wanted, got, name)

    def watch(self, seen: Observation) -> None:
        sample, pipeline, got, self._watched = seen.sample, seen.pipeline, as_floats(seen.actual), True
        with np.errstate(all="ignore"):
            expected = pipeline.finish(sample, seen.given)
            own = pipeline.trace(sample, expected[pipeline.before.name], got)
            errors = output_errors(pipeline, expected["engine"], got, sample.name)
            self.add(sample.name, errors, pipeline.agreement(expected, own))
            if "nms" in own and (len(self.span) > 1 or self.declared in (None, *QUANTISED)):
                self._drift.add(replace(seen, given=expected, actual=own["nms"]))
            self.inspect(seen)

    @cached_property
    def _drift(self) -> Drift:
        return Drift("nms", slack_of(self.declared))

    def result(self) -> StageEvidence:
        judgement, agreement, unit = self._judgement, self.agreement, self.pipeline.unit
        problem = judgement.problem or self._dead or self._of_results()
        if self._mixups or self._lags:
            problem = problem or (self._lags or self._mixups[0].message)
        empty = not agreement.weight
        summary = f"{unit}: {self.pipeline.describe(agreement)}"
        return StageEvidence(
            name="engine",
            summary=f"no {unit} on either side, so these images cannot show a fault" if empty else summary,
            problem=problem,
            empty=empty,
            isolated={part: to_stats(sums) for part, sums in self._totals.items()},
            limits=dict(judgement.limits),
            agreement=agreement,
        )

    def _tiers(self) -> Iterator[tuple[Precision, bool]]:
        """The narrowest first, each with whether its input may be a grey level off."""
        jitter = len(self.span) > 1
        if self.declared not in QUANTISED:
            yield "fp32", False
            if jitter:
                yield "fp32", True
            if self._mixups or self._lags or (self.declared == "fp32" and not self._tf32):
                return
        # FP16 and TF32 keep the same 10 bits, and FP16 rounds in more places.
        yield "fp16" if self.declared is None else "tf32" if self.declared == "fp32" else self.declared, jitter

    def _judge(self, precision: Precision, jitter: bool) -> Judgement:
        exact = precision in QUANTISED or (precision == "fp32" and not jitter)
        return judge_outputs(self.errors, precision, None if exact else partial(self._emulate, precision, jitter))

    def _emulate(self, precision: Precision, jitter: bool, name: str) -> dict[str, Stats]:
        """On the very tensor that went in, where that is still at hand."""
        reference = self.network.reference
        feeds = next((x.given[self.pipeline.before.name] for x in self.inspected if x.sample.name == name), None)
        if feeds is None or not self.network.is_usual(feeds):
            feeds = reference.feeds(reference.samples.named(name))
        return self.network.sound_error(feeds, precision, jitter)

    @cached_property
    def _judgement(self) -> Judgement:
        for precision, jitter in self._tiers():
            if not (judgement := self._judge(precision, jitter)).problem:
                self._note(precision, jitter)
                return judgement
        if self.declared or self._mixups or self._lags or not all(all_finite(x.actual) for x in self.inspected):
            return judgement
        from parity.diagnose.infer.precision import MOST_INPUTS, infer_precision  # It brings in PyTorch.

        usual = [x for x in self._observed[::-1] if self.network.is_usual(x.feeds)][:MOST_INPUTS]
        if not usual or (found := infer_precision(self.network.reference, usual, self.rerun)) is None:
            return judgement
        self.precision = found.precision
        self.notes.append(found.note)
        return self._judge(found.precision, len(self.span) > 1)

    @property
    def _observed(self) -> list[Observed]:
        first = self.pipeline.before.name
        return [
            Observed(x.sample, x.given[first], x.pipeline.aligned(x.given["engine"], as_floats(x.actual)))
            for x in self.inspected
        ]

    def _note(self, precision: Precision, jitter: bool) -> None:
        if precision in QUANTISED:
            return
        if jitter:
            self.notes.append(
                "its engine's small error is no fault: TF32 rounding, or one grey level in the input, gives as much"
            )
        elif precision not in ("fp32", self.declared):
            halves = all(np.array_equal(a, a.astype(np.float16)) for a in self.inspected[0].actual.values())
            kind = "TF32" if precision == "tf32" else "FP16" if halves else "TF32 or FP16"
            self.precision = precision
            self.notes.append(f"its engine's error is typical of {kind}, so it was judged as {kind}")

    def _of_results(self) -> str:
        """Where a program's limits are wide, what its inputs show together has to be looked at as well."""
        if not self._watched or not (self.precision in QUANTISED or len(self.span) > 1):
            return ""
        found = ruined_inputs(self.agreements)
        if "nms" in self.pipeline.stages:
            self._drift.slack = slack_of(self.precision)
            found = found or self._drift.of_values() or self._drift.of_objects()
        if found:
            self.failed, self.notes = found[0], []
        return found[1] if found else ""

    @cached_property
    def _lags(self) -> str | None:
        """An image whose outputs are another's."""
        for name in (name for name in self.failed if name in self._prints):
            own, got = self._prints[name]
            for other, (wanted, _) in self._prints.items():
                if wanted.shape == got.shape and np.abs(got - wanted).sum() * _REPRODUCED < np.abs(got - own).sum():
                    return f"the output for {name} is that of {other}"
        return None

    def causes(self) -> list[Cause]:
        if self._mixups:
            return self._mixups
        if self._lags:
            return [stale_cause("engine", self._lags)]
        seen, reference = self.inspected[0], self.network.reference
        feeds, error = seen.given[self.pipeline.before.name], error_of(seen.pipeline, seen.given["engine"], seen.actual)
        if not all_finite(seen.actual):
            from parity.graph.replay import Replay

            usual = self.network.is_usual(feeds)
            halved = Replay(reference.graph, rounding="fp16").run(reference.graph_feeds(feeds)) if usual else {}
            if all(tensor.isfinite().all() for tensor in halved.values()):
                return []
            message = "its outputs are NaN or infinite, as are the reference's in FP16, where a value passes 65,504"
            return [
                Cause(
                    "engine",
                    "fp16-overflow",
                    message,
                    "Run with --precision fp16 to find the layer, and keep it in FP32.",
                )
            ]
        for module, cause in altered_modules(reference.module) if reference.module is not None else ():
            from parity.backends.torch import Forward

            try:
                outputs = dict(zip(seen.actual, map(to_numpy, Forward(module)(feeds)), strict=False))
            except (ValueError, RuntimeError, ParityError):  # A batch norm cannot train on one value.
                continue
            if error_of(seen.pipeline, outputs, seen.actual) * _REPRODUCED < error:
                return [cause]
        return []

    def findings(self, target: str, problem: str, fix: str = "") -> list[Finding]:
        """Why it has this problem, as far as its outputs tell."""
        unknown = unknown_cause(self.span, problem)
        if len(self.span) == 1:
            fix = fix or "Check the ONNX file that it was built from too, whose layers can be compared."
            unknown = Cause("engine", "unknown", problem, fix)
        causes = self.causes()
        if all(cause.name in _OF_ONE_LAYER for cause in causes) and (inferred := self._inferred(target)):
            return inferred
        return to_findings(target, causes or [unknown], self.pipeline, self.agreement, self.failed, self.span)

    def _inferred(self, target: str) -> list[Finding]:
        """For an engine that shows no layers. Were its input unseen, a wrong preprocess would pass for a layer."""
        reference, job = self.network.reference, self.network.reference.job
        closed = target in (DUMPS, CANDIDATES) or (job.artifact is not None and job.artifact.format != ONNX)
        usual = [seen for seen in self._observed if self.network.is_usual(seen.feeds)]
        if not closed or not usual or len(self.span) > 1 or reference.case.no_layers:
            return []
        from parity.diagnose.infer.explain import explain_outputs  # It brings in PyTorch.

        known = self.declared or (self.precision if self.precision in ("bf16", *QUANTISED) else None)
        told = explain_outputs(reference, usual, target, known, *built_from(job.case))
        self.notes += told.notes
        self.precision = told.precision or self.precision
        for finding in told.findings:
            finding.evidence |= {"images": self.failed[:20], "changes": self.agreement.counts}
        return told.findings


def _dead_stretch(pipeline: Pipeline, wanted: Tensors, got: Tensors, name: str) -> str:
    for (part, expected), actual in zip(pipeline.parts(wanted).items(), pipeline.parts(got).values(), strict=True):
        if actual.dtype.kind == "f" and (run := constant_run(expected, actual)) and is_dead(run):
            place = f"from {run.start} to {run.stop - 1}" if run.stop - run.start > 1 else f"at {run.start}"
            return (
                f"its {part} are all {run.value:g} {place} along axis {run.axis}, where on {name} the reference has "
                f"{run.missed:,} values that are clearly not"
            )
    return ""
