"""What the targets that are the user's own program have in common: its dumps, or its code for some stages."""

from collections.abc import Sequence

from parity.core.case import Case, Precision
from parity.core.errors import InputError
from parity.core.results import Agreement, Finding, ImageResult, StageResult, Status, Target, worst
from parity.core.tensors import Sample, Trace
from parity.diagnose.checks.causes import CauseCheck
from parity.diagnose.checks.inputs import InputCheck
from parity.diagnose.checks.outputs import OutputsCheck
from parity.execute.plan import TargetPlan
from parity.measure.evidence.images import Gallery
from parity.stages.base import Pipeline

Check = CauseCheck | OutputsCheck


def declared_precision(case: Case) -> Precision | None:
    if len(set(case.precision)) > 1:
        raise InputError("your own program has one precision; give one, or none, with --precision")
    return next(iter(case.precision), None)


class Record:
    """Gathers such a target's results."""

    def __init__(self, plan: TargetPlan, pipeline: Pipeline, device: str) -> None:
        self.plan, self.pipeline, self._gallery = plan, pipeline, Gallery(pipeline)
        self.target = Target(name=plan.name, status="error", backend=plan.backend, device=device)
        self.results: dict[str, StageResult] = {}
        self.findings: list[Finding] = []

    def add_image(self, sample: Sample, right: Trace, chained: Trace) -> None:
        result = ImageResult(name=sample.name, agreement=self.pipeline.agreement(right, chained))
        self.target.images.append(result)
        self.target.agreement = (self.target.agreement or Agreement()) + result.agreement
        self._gallery.add(result, sample, right, chained)

    def add_check(self, check: Check, findings: Sequence[Finding]) -> None:
        """A span's other stages pass with it; if it fails, only those that a finding names are judged."""
        result, last = check.result(), check.span[-1]
        result.agreement = check.agreement
        for name in check.span[:-1]:
            sound = result.status == "pass" and not findings
            summary = f"not dumped; {'judged' if sound else 'seen only'} through {last}"
            self.results[name] = StageResult(name=name, status="pass" if sound else "skip", summary=summary)
        self.results[last] = result
        if findings and result.status == "fail" and all(finding.stage != last for finding in findings):
            result.status, result.summary = "skip", f"the fault lies in {findings[0].stage}; {result.summary}"
        self.charge(findings)
        self.target.notes += check.notes
        if isinstance(check, InputCheck) and check.hidden:
            hidden = "; ".join(check.hidden)
            self.target.notes.append(f"these images cannot reveal {hidden}. `parity probes` writes some that can")
        if isinstance(check, OutputsCheck):
            self.target.precision = check.precision

    def charge(self, findings: Sequence[Finding]) -> None:
        self.findings += findings
        for finding in findings:
            if (result := self.results[finding.stage]).status != "fail":
                result.status, result.summary = "fail", finding.message

    def close(self, absent: str, problems: Sequence[str] = ()) -> tuple[Target, list[Finding]]:
        """`absent` is said of the stages that were not judged. Any of `problems` rules out a pass."""
        target, order = self.target, self.pipeline.order
        target.stages = [
            self.results.get(name) or StageResult(name=name, status="skip", summary=absent) for name in self.plan.stages
        ]
        for stage in target.stages:
            if stage.status == "error" and self.findings:  # The fault left it nothing to work on.
                stage.status = "skip"
        if problems and (judged := next((stage for stage in target.stages if stage.status == "pass"), None)):
            judged.status, judged.summary = "error", problems[0]
        statuses: list[Status] = [stage.status for stage in target.stages]
        target.status = worst([*statuses, "error"] if problems else statuses)
        target.reason = "; ".join(problems) or next((s.summary for s in target.stages if s.status == "error"), "")
        self._gallery.attach(target)
        return target, sorted(self.findings, key=lambda finding: order.index(finding.stage))
