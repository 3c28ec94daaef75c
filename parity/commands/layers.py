"""`parity layers`: the layer table with no other stage, and with no PyTorch unless it is needed."""

from dataclasses import replace
from functools import partial

from parity.commands.runtime import network_side, outputs_check
from parity.commands.session import Run
from parity.commands.target import Outcome
from parity.core.errors import InputError, UnsupportedError
from parity.core.results import Finding, Results
from parity.core.tensors import Tensors
from parity.diagnose.causes.base import Observation
from parity.diagnose.checks.results import check_results
from parity.diagnose.dumper import Dumper
from parity.diagnose.layers.findings import layer_findings
from parity.diagnose.layers.table import compare_layers, layered, record_layers
from parity.execute.plan import TargetPlan
from parity.execute.subject import RuntimeSubject
from parity.io.out import OutFolder
from parity.measure.records import Record, Recorder, output_errors
from parity.models.job import Job
from parity.models.reference import Reference
from parity.models.source import ModelSource
from parity.verdict.evidence import Evidence
from parity.verdict.policy import Policy

_INSPECTED = 3


class LayersRun(Run):
    def __init__(self, job: Job, isolate: bool = True, guarded: bool = False) -> None:
        if not job.case.backend and not job.artifact:
            job = replace(job, options=job.options | {"backend": "onnxruntime"})
        super().__init__(job, partial(check_layers, isolate=isolate), guarded)

    def describe(self) -> Results:
        """A pass must not seem to cover what was never looked at. A case file may serve other commands too."""
        case = self.job.case
        if "dumps" in self.job.options:
            raise InputError("`parity layers` reads no --dumps; use `parity run` or `parity diff`")
        results = super().describe()
        if unused := [key for key in ("dumps", "candidates", "labels", "baseline") if getattr(case, key)]:
            results.notes.append(f"not used: {', '.join(unused)}; `parity run` checks those")
        return results


def check_layers(reference: Reference, plan: TargetPlan, out: OutFolder, isolate: bool) -> Outcome:
    """Its outputs are judged as in a plain run, but come from the pass that reads its layers."""
    reference.weights.require_as_fine_as(ModelSource(reference).deployed)
    subject, notes = RuntimeSubject.of_file(reference, plan), []
    policy = Policy.of(reference.job, real_inputs=not reference.samples.generated)
    if subject.adapter.stage != "engine" or subject.unsupported:
        notes.append("the NMS inside it was not checked; `parity run` does that")
    if subject.adapter.stage != "engine":
        if (body := subject.before_nms()) is None:
            raise UnsupportedError("only its final detections can be read")
        subject = body
    if subject.engine.graph is None and not subject.engine.layer_names():
        raise UnsupportedError("its layers cannot be read")
    pipeline, check = reference.pipeline, outputs_check(reference, subject)
    recorder, records = Recorder(reference, [subject], comparing=True), dict[str, Record]()

    def watch(name: str, feeds: Tensors, expected: Tensors, actual: Tensors) -> None:
        sample = reference.samples.named(name)
        record = records[name] = recorder.of_outputs(sample, feeds, expected, actual)
        check.add(name, output_errors(pipeline, expected, actual, name), record.agreement)
        if len(records) <= _INSPECTED:
            check.inspect(Observation(sample, pipeline, {pipeline.before.name: feeds, "engine": expected}, actual))

    table = compare_layers(reference, layered(subject), isolate, subject.adapter, watch)
    target, stage, findings = subject.describe(), check.result(), layer_findings(plan.name, table)
    side = None if findings or stage.problem else network_side(subject)
    wrong = check_results(target, recorder, records, policy, side)
    stage.problem = stage.problem or wrong.message
    stage.empty = False  # Its layers were compared, even on inputs that give no results.
    if stage.problem and not findings:
        findings = [
            Finding(target=plan.name, stage="engine", message=stage.problem, fix="`parity run` looks for the cause.")
        ]
    target.agreement, target.notes = check.agreement, [*target.notes, *notes, *check.notes]
    record_layers(table, findings, target, Dumper(reference, out), more=bool(findings))
    obstacles = [] if table.layers else ["no layer could be paired with the reference's"]
    return Outcome.of(Evidence(target=target, stages=[stage], findings=findings, obstacles=obstacles), policy)
