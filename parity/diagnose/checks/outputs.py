"""Judging an engine of which only the outputs can be seen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from parity.compare.mixups import sample_positions
from parity.compare.stats import CpuMeter
from parity.core.case import QUANTISED, Precision
from parity.core.errors import ParityError
from parity.core.results import Agreement, Finding, StageResult
from parity.core.stats import Stats
from parity.core.tensors import Array, Tensors, all_finite, as_floats, first, to_numpy
from parity.diagnose.causes.base import Cause, Observation, distinct, stale_cause
from parity.diagnose.causes.drift import Drift
from parity.diagnose.causes.engine import altered_modules, undo_mixups
from parity.diagnose.causes.pool import slack_of
from parity.diagnose.checks.findings import to_findings, unknown_cause
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.checks.overall import beyond_chance
from parity.diagnose.engine.check import EngineCheck
from parity.measure.evidence.pictures import Worst
from parity.stages.base import Pipeline
from parity.stages.nms import Nms
from parity.verdict import limits

_SAME = 0.02
"""The relative error under which two outputs are of one image."""
_REPRODUCED = 10


def measure(pipeline: Pipeline, pairs: Sequence[tuple[Tensors, Tensors]]) -> dict[str, Stats]:
    meter = CpuMeter()
    for wanted, got in pairs:
        pipeline.measure(meter, wanted, as_floats(got), "")
    return meter.totals()


def error_of(pipeline: Pipeline, wanted: Tensors, got: Tensors) -> float:
    """Relative, and summed over the parts."""
    if [a.shape for a in wanted.values()] != [a.shape for a in got.values()]:
        return np.inf
    return sum(stats.relative_error for stats in measure(pipeline, [(wanted, got)]).values())


class OutputsCheck:
    """`span` includes preprocess if the engine's input was not seen, which then may be off by a grey level."""

    def __init__(self, network: ReferenceNetwork, span: Sequence[str], precision: Precision | None) -> None:
        self.network, self.span, self.declared = network, tuple(span), precision
        self.pipeline, self.notes = network.reference.pipeline, list[str]()
        self.precision: Precision = precision or "fp32"
        """What it was judged as."""
        self.failed: list[str] = []
        self._check = EngineCheck(network.reference, precision in QUANTISED)
        self._by_error, self._by_peak = Worst[Observation](2), Worst[Observation](1)
        self._prints: dict[str, tuple[Array, Array]] = {}
        self._mixups: list[Cause] = []
        self._loose = precision in QUANTISED or len(span) > 1
        """Its limits are so wide that what the images show together has to be looked at as well."""
        self._drift = Drift(Nms.name, slack_of(precision)) if Nms.name in self.pipeline.stages else None
        self.mended: Tensors | None = None
        """The latest image's outputs with a mix-up undone, if they have one."""

    @property
    def agreement(self) -> Agreement:
        return self._check.agreement

    def watch(self, seen: Observation) -> None:
        wanted, got, self.mended = seen.given["engine"], as_floats(seen.actual), None
        self._check.pipeline = seen.pipeline
        with np.errstate(all="ignore"):
            own = self._check.add(seen.sample, right := seen.pipeline.finish(seen.sample, seen.given), got)
            if self._loose and self._drift:
                self._drift.add(replace(seen, given=right, actual=own[Nms.name]))
        parts = measure(seen.pipeline, [(wanted, got)]).values()
        error = sum(stats.relative_error for stats in parts)
        if error > limits.FLOOR["fp32"]:
            self.failed.append(seen.sample.name)
        self._by_error.offer(error, lambda: seen)
        self._by_peak.offer(max(stats.max_error / max(stats.reference_peak, 1e-30) for stats in parts), lambda: seen)
        positions = sample_positions(first(wanted).size)
        self._prints[seen.sample.name] = first(wanted).flat[positions], first(got).flat[positions]
        for mended, causes in undo_mixups("engine", wanted, seen.actual) if error > _SAME else ():
            if error_of(seen.pipeline, wanted, mended) < min(error / 3, 1):
                self.mended, self._mixups = as_floats(mended), distinct([*self._mixups, *causes])
                break

    @cached_property
    def _worst(self) -> list[Observation]:
        return list({seen.sample.name: seen for seen in (*self._by_error.items, *self._by_peak.items)}.values())

    def _problem(self, precision: Precision, jitter: bool) -> tuple[dict[str, float], str | None]:
        """On the worst images, against what this precision does to their very inputs."""
        healthy = []
        for seen in self._worst if jitter or precision != "fp32" else ():
            feeds = seen.given[self.pipeline.before.name]
            feeds = feeds if self.network.is_usual(feeds) else self.network.reference.feeds(seen.sample)
            healthy.append((self.network(feeds), self.network.healthy(feeds, precision, jitter)))
        healthy_error = limits.ExpectedError(measure(self.pipeline, healthy))
        judged = [
            limits.judge_parts(measure(seen.pipeline, [(seen.given["engine"], seen.actual)]), healthy_error, precision)
            for seen in self._worst
        ]
        return next((verdict for verdict in judged if verdict[1]), judged[0])

    def _tiers(self) -> Iterator[tuple[Precision, bool]]:
        """The cheap ones first: rounding is emulated only if nothing less explains the error."""
        jitter = len(self.span) > 1
        yield "fp32", False
        if jitter:
            yield "fp32", True
        if not self._mixups and not self._lags:
            # FP16 and TF32 keep the same 10 bits, and FP16 rounds in more places.
            yield {None: "fp16", "fp32": "tf32"}.get(self.declared, self.declared), jitter  # type: ignore[misc]

    @cached_property
    def _result(self) -> StageResult:
        result = self._within_limits()
        if result.status == "pass" and self._loose:
            found = beyond_chance(dict(zip(self._prints, self._check.agreements, strict=True)))
            if self._drift:
                found = found or self._drift.of_values() or self._drift.of_objects()
            if found:
                self.failed, self.notes = found[0], []
                result.status, result.summary = "fail", f"{found[1]}; {result.summary}"
        return result

    def _within_limits(self) -> StageResult:
        if self.declared in QUANTISED:
            result = self._check.result(self.declared)
            result.status = "fail" if self._mixups or self._lags else result.status
            return result
        for precision, jitter in self._tiers():
            allowed, problem = self._problem(precision, jitter)
            if not problem:
                self._note(precision, jitter)
                break
        loss = self.agreement.loss
        summary = f"{self.pipeline.unit} differ by {loss:.1%}: {self.pipeline.describe(self.agreement)}"
        return StageResult(
            name="engine",
            status="fail" if problem else "pass",
            summary=f"{problem}; {summary}" if problem else summary,
            isolated=self._check.parts,
            limits=allowed,
            agreement=self.agreement,
        )

    def _note(self, precision: Precision, jitter: bool) -> None:
        if jitter:
            self.notes.append(
                "its engine's error is no more than a grey level in the input or 10-bit mantissas explain"
            )
        elif precision != "fp32" and precision != self.declared:
            halves = all(np.array_equal(a, a.astype(np.float16)) for a in self._worst[0].actual.values())
            kind = "TF32" if precision == "tf32" else "FP16" if halves else "TF32 or FP16"
            self.precision = precision
            self.notes.append(f"its engine has the error of {kind}, and was judged as that")

    def result(self) -> StageResult:
        return self._result

    @cached_property
    def _lags(self) -> str | None:
        """An image whose outputs are another's."""
        for name in self.failed:
            own, got = self._prints[name]
            for other, (wanted, _) in self._prints.items():
                if wanted.shape == got.shape and np.abs(got - wanted).sum() * _REPRODUCED < np.abs(got - own).sum():
                    return f"the output for {name} is that of {other}"
        return None

    def _causes(self) -> list[Cause]:
        if self._mixups:
            return self._mixups
        if self._lags:
            return [stale_cause("engine", self._lags)]
        seen, reference = self._worst[0], self.network.reference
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

    def findings(self, target: str) -> list[Finding]:
        if self._result.status != "fail":
            return []
        unknown = unknown_cause(
            self.span, self._result.summary.rpartition(f"; {self.pipeline.unit} differ")[0] or self._result.summary
        )
        if len(self.span) == 1:
            fix = "Give the model that it was built from as --onnx, or the engine as --engine, to look inside it."
            fix += "" if self.declared else " If it is INT8, FP8 or BF16, say so with --precision."
            unknown = Cause("engine", "unknown", unknown.message, fix)
        return to_findings(target, self._causes() or [unknown], self.pipeline, self.agreement, self.failed, self.span)
