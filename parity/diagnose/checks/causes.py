"""Judging a stage, or a run of stages, and saying why it is wrong."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.core.results import Agreement, Finding
from parity.core.tensors import Sample, Tensors, Trace, first
from parity.diagnose.causes.base import Cause, Observation, stale_cause
from parity.diagnose.causes.diagnosers import explain
from parity.diagnose.causes.pool import COARSE, EXACT, Slack
from parity.diagnose.checks.findings import to_findings, unknown_cause
from parity.diagnose.checks.stage import StageCheck
from parity.measure.evidence.pictures import Worst
from parity.stages.base import Comparison, Pipeline
from parity.verdict.limits import COARSE_NOISE
from parity.verdict.policy import ruined_inputs

HELD = 16
"""The wrong images that are held for fitting."""


class CauseCheck(StageCheck):
    """`span` ends in the stage whose output is seen. `slack` allows for correct code that ran before it unseen."""

    def __init__(self, pipeline: Pipeline, span: Sequence[str], slack: Slack = EXACT) -> None:
        super().__init__(pipeline, pipeline.stages[span[-1]])
        self.span, self.slack = tuple(span), slack
        self.agreement = Agreement()
        """The final results if this span alone were the target's."""
        self.notes: list[str] = []
        self._wrong = Worst[Observation](HELD)
        self._last: tuple[Tensors, Tensors] | None = None
        """The image before: what was expected, and what came."""
        self._lagging: list[str] = []
        self._agreements: dict[str, Agreement] = {}

    def watch(self, seen: Observation) -> Comparison:
        """`seen.given` holds the reference's output for each stage of the span, and may go on to the end."""
        self.pipeline, self.stage = seen.pipeline, seen.pipeline.stages[self.stage.name]
        expected = seen.given[self.stage.name]
        with np.errstate(all="ignore"):
            comparison = self.add(seen.sample, seen.given, expected, seen.actual)
            right = self.pipeline.finish(seen.sample, seen.given)
            wrong = self._finished(seen) if comparison.problem or self.slack else right
            agreement = self.pipeline.agreement(right, wrong) if wrong else Agreement()
            # What passes for noise is not charged to a fault.
            self.agreement += (
                agreement if comparison.problem or not self.slack else self.pipeline.agreement(right, right)
            )
            self._agreements[seen.sample.name] = agreement
            if comparison.problem and self._last and first(seen.actual).size and self._repeats(self._last[0], seen):
                self._lagging.append(seen.sample.name)
            given = {name: tensors for name, tensors in seen.given.items() if name != self.pipeline.before.name}
            self._keep(replace(seen, given=given, previous=self._last and self._last[1]), comparison)
        self._last = expected, seen.actual
        return comparison

    def accepts(self, seen: Observation) -> bool:
        return not self.compare(seen.sample, seen.given, seen.given[self.stage.name], seen.actual).problem

    def compare(self, sample: Sample, given: Trace, expected: Tensors, actual: Tensors) -> Comparison:
        comparison = super().compare(sample, given, expected, actual)
        if not (
            comparison.problem and comparison.pairs and self._excuses(Observation(sample, self.pipeline, given, actual))
        ):
            return comparison
        return replace(
            comparison, problem=None, summary=f"the same but for rounding and near ties ({comparison.summary})"
        )

    def _excuses(self, seen: Observation) -> bool:
        """Whether correct code could differ so, on an image that the stage's own comparison fails."""
        return bool(self.slack) and loss_of(seen) <= self.slack.score * (1 if self.stage.output == "masks" else 3)

    def _finished(self, seen: Observation) -> Trace | None:
        """The reference's later stages, run on the target's output."""
        earlier = {name: seen.given[name] for name in self.pipeline.earlier(self.stage.name) if name in seen.given}
        return self.pipeline.finish(seen.sample, earlier | {self.stage.name: seen.actual})

    def _repeats(self, before: Tensors, seen: Observation) -> bool:
        """Whether the output is what was expected of the image before."""
        old, got = first(before), first(seen.actual)
        return old.shape == got.shape and np.allclose(old, got, 0, 0.03)

    def _keep(self, seen: Observation, comparison: Comparison) -> None:
        if comparison.problem:
            self._wrong.offer(comparison.severity, lambda: seen)

    def _explain(self) -> list[Cause] | None:
        return explain(self.stage, self._wrong.items)

    def _is_noise(self) -> bool:
        """Whether the failed images are no evidence. A quantised engine is judged by its results alone."""
        return self.slack is COARSE and self.agreement.loss <= COARSE_NOISE

    def _convinces(self, cause: Cause) -> bool:
        """Whether it explains too much for noise to have fitted it."""
        return cause.explains and len(self.failed) > 1

    def unknown(self, evidence: str) -> Cause:
        return unknown_cause(self.span, evidence)

    def _causes_of_failed(self) -> list[Cause]:
        """Clears `failed` if noise explains those images."""
        if not self.failed:
            return []
        if self._lagging and len(self._lagging) >= len(self.failed) - 1:
            return [stale_cause(self.stage.name)]
        causes = self._explain() or [self.unknown(self.result().summary)]
        if self._is_noise() and not any(map(self._convinces, causes)):
            self.failed = []
            return []
        return causes

    def causes(self) -> list[Cause]:
        if (causes := self._causes_of_failed()) or not self.slack or not (beyond := ruined_inputs(self._agreements)):
            return causes
        self.fail(*beyond)
        return [self.unknown(beyond[1])]

    def fail(self, images: list[str], problem: str) -> None:
        super().fail(images, problem)
        if self.slack:
            self.agreement = sum(self._agreements.values(), Agreement())

    def findings(self, target: str) -> list[Finding]:
        """Settles which images failed, so it comes before `result`."""
        causes = self.causes()
        return to_findings(target, causes, self.pipeline, self.agreement, self.failed, self.span)


def loss_of(seen: Observation) -> float:
    """Of the final results, where the target's output is that of the pipeline's last stage."""
    right = seen.pipeline.finish(seen.sample, seen.given)
    return seen.pipeline.agreement(right, right | {seen.pipeline.order[-1]: seen.actual}).loss
