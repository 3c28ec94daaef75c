"""Judging a target's network by the outputs of the untouched model."""

from parity.compare.stats import CpuMeter
from parity.core.case import QUANTISED, Precision
from parity.core.results import Agreement, StageResult, Status
from parity.core.stats import Stats
from parity.core.tensors import Sample, Tensors, Trace
from parity.models.reference import Reference
from parity.verdict import limits


class EngineCheck:
    def __init__(self, reference: Reference, quantised: bool = False) -> None:
        self.reference, self.pipeline = reference, reference.pipeline
        self.agreement = Agreement()
        self.agreements: list[Agreement] = []
        self.distortions: list[float] = []
        """For each image, if the target is quantised."""
        self._quantised = quantised
        self.loss_limit = limits.MOST_LOSS
        self._meter = CpuMeter()

    def add(self, sample: Sample, right: Trace, outputs: Tensors) -> Trace:
        """`outputs` came from the same input as `right`'s. Returns them finished by the reference's later stages."""
        self.pipeline.measure(self._meter, right["engine"], outputs, sample.name)
        finished = self.pipeline.trace(sample, right[self.pipeline.before.name], outputs)
        self.agreements.append(self.pipeline.agreement(right, finished))
        self.agreement += self.agreements[-1]
        if self._quantised:
            self.distortions.append(limits.distortion(self.pipeline, right["engine"], outputs))
        return finished

    @property
    def parts(self) -> dict[str, Stats]:
        return self._meter.totals()

    def result(self, precision: Precision) -> StageResult:
        parts, healthy = self._meter.totals(), limits.expected_error(self.reference, precision)
        allowed, problem = limits.judge_parts(parts, healthy, precision)
        self.loss_limit = allowed["loss"] = limits.loss_limit(healthy, precision, self.agreements, self.distortions)
        loss, unit = self.agreement.loss, self.pipeline.unit
        summary = f"{unit} differ by {loss:.1%}"
        if precision in QUANTISED or loss > self.loss_limit:
            summary += f" (limit {self.loss_limit:.1%})"
        summary += f": {self.pipeline.describe(self.agreement)}"
        status: Status = "fail" if problem or loss > self.loss_limit else "pass"
        if status == "pass" and self.reference.known_failure:
            status, summary = "fail", self.reference.known_failure
        if status == "pass" and not self.agreement.weight:
            status, summary = "error", f"no {unit} on either side, so these images cannot show a fault"
        summary = f"{problem}; {summary}" if problem else summary
        return StageResult(
            name="engine", status=status, summary=summary, isolated=parts, limits=allowed, agreement=self.agreement
        )
