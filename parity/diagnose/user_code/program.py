"""What the targets that are the user's own program have in common: its dumps, or its code for some stages."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from parity.core.case import Case, Precision
from parity.core.errors import InputError
from parity.core.results import Agreement, Finding
from parity.core.tensors import Sample, Trace, first, specs_of
from parity.diagnose.checks.causes import CauseCheck
from parity.diagnose.checks.findings import to_findings, unknown_cause
from parity.diagnose.checks.inputs import InputCheck
from parity.diagnose.checks.outputs import OutputsCheck
from parity.diagnose.checks.results import ResultsProblem, check_results, list_inputs
from parity.execute.subject import Subject
from parity.measure.evidence.images import Gallery
from parity.measure.records import Record, Recorder, Side
from parity.measure.whole_pixels import are_whole, unrounded
from parity.models.reference import Reference
from parity.verdict.evidence import Evidence, StageEvidence
from parity.verdict.policy import Policy

Check = CauseCheck | OutputsCheck

_WHOLE = "its boxes are whole pixels; its drop leaves out what that rounding costs"


def declared_precision(case: Case) -> Precision | None:
    if len(set(case.precision)) > 1:
        raise InputError("your own program has one precision; give one, or none, with --precision")
    return next(iter(case.precision), None)


class ProgramEvidence:
    """Gathers what such a target shows."""

    def __init__(self, reference: Reference, subject: Subject, shows_outputs: bool) -> None:
        self.plan, self.pipeline, self.target = subject.plan, reference.pipeline, subject.describe()
        self.stages: dict[str, StageEvidence] = {}
        self.findings: list[Finding] = []
        self._checks: list[Check] = []
        self._gallery, self._agreements = Gallery(self.pipeline), dict[str, Agreement]()
        self._final: tuple[Recorder, dict[str, Record]] = Recorder(reference, [], comparing=True), {}
        # A network's outputs can be decoded at any threshold, and a low one gives a far steadier estimate.
        open_ended = reference.variant(case=replace(reference.case, dumps=None, candidates={}))
        self._outputs = (Recorder(open_ended, [subject], True), dict[str, Record]()) if shows_outputs else None

    def add_image(self, sample: Sample, expected: Trace, chained: Trace) -> None:
        agreement = self._agreements[sample.name] = self.pipeline.agreement(expected, chained)
        self._gallery.add(agreement, sample, expected, chained)
        scored = chained
        if self.pipeline.output("restore") == "detections" and are_whole(rows := first(chained["restore"])):
            scored = chained | {"restore": {"restore": unrounded(first(expected["restore"]), rows)}}
            self.target.notes += [_WHOLE] * (_WHOLE not in self.target.notes)
        with suppress(IndexError, ValueError):  # Results of the wrong shape have no score; their stage's check fails.
            self._final[1][sample.name] = self._final[0].compare(sample, expected, scored, agreement)
        if self._outputs and specs_of(chained["engine"]) == specs_of(expected["engine"]):
            sides = expected[self.pipeline.before.name], expected["engine"], chained["engine"]
            self._outputs[1][sample.name] = self._outputs[0].of_outputs(sample, *sides)

    def add_check(self, check: Check, findings: Sequence[Finding]) -> None:
        """A span's other stages pass with it; if it fails, only those that a finding names are judged."""
        result, last = check.result(), check.span[-1]
        result.agreement = check.agreement
        sound = not (result.problem or result.empty or findings)
        for name in check.span[:-1]:
            summary = f"not dumped; {'judged' if sound else 'seen only'} through {last}"
            self.stages[name] = StageEvidence(name=name, summary=summary, checked=sound)
        if findings and all(finding.stage != last for finding in findings):
            result.blamed_on = findings[0].stage
        self.stages[last] = result
        self._checks.append(check)
        self.findings += findings
        self.target.notes += check.notes
        if isinstance(check, InputCheck) and check.hidden:
            hidden = "; ".join(check.hidden)
            self.target.notes.append(f"these images cannot show {hidden}. `parity probes` writes images that can")
        if isinstance(check, OutputsCheck):
            self.target.precision = check.precision

    def close(
        self, policy: Policy | None, absent: str, obstacles: Sequence[str] = (), views: Side | None = None
    ) -> Evidence:
        """`absent` is said of the stages that were not judged. Without a `policy`, a gate has judged the results."""
        order, target = self.pipeline.order, self.target
        list_inputs(target, self._final[0], self._agreements)
        elsewhere = any(finding.stage != "engine" for finding in self.findings)
        recorder, records = self._outputs if self._outputs and self._outputs[1] and not elsewhere else self._final
        if policy:
            problem = check_results(target, recorder, records, policy, None if self.findings else views)
            if problem.message and not self.findings and self._checks:
                self._charge(problem)
        self._gallery.attach(target, failing=bool(self.findings))
        stages = [self.stages.get(x) or StageEvidence(name=x, summary=absent, checked=False) for x in self.plan.stages]
        findings = sorted(self.findings, key=lambda finding: order.index(finding.stage))
        return Evidence(target=target, stages=stages, findings=findings, obstacles=list(obstacles))

    def _charge(self, problem: ResultsProblem) -> None:
        """Results that are wrong though every stage is within its limits are the doing of the network."""
        check = next((check for check in self._checks if "engine" in check.span), self._checks[0])
        if isinstance(check, OutputsCheck):
            self.findings += check.findings(self.plan.name, *problem)
            self.target.notes = list(dict.fromkeys([*self.target.notes, *check.notes]))
            self.target.precision = check.precision
            return
        cause = unknown_cause(check.span, problem.message, "engine" if "engine" in check.span else None)
        agreement = self.target.agreement or Agreement()
        self.findings += to_findings(self.plan.name, [cause], self.pipeline, agreement, [], check.span)


def findings_of(check: Check, target: str) -> list[Finding]:
    if not isinstance(check, OutputsCheck):
        return check.findings(target)
    return check.findings(target, problem) if (problem := check.result().problem) else []
