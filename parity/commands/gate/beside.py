"""The gate as one more check of each target in a plain run."""

from collections.abc import Iterable
from functools import cached_property, partial

from parity.commands.gate.check import check_gate
from parity.commands.gate.data import GateData
from parity.commands.gate.measure import REFERENCE, Measurer
from parity.commands.gate.run import GateRun, label_notes
from parity.commands.gate.shards import collect
from parity.commands.session import Run
from parity.commands.target import Outcome
from parity.core.accuracy import STAGE
from parity.core.errors import ParityError, one_line
from parity.core.results import Results, StageResult, Status, worst
from parity.execute.plan import TargetPlan
from parity.models.reference import Reference


class RunWithGate(Run):
    """A plain run, and the gate too where it is asked for."""

    @cached_property
    def _gate(self) -> "GateBeside | None":
        return gate_beside(self, update_baseline=False)

    def describe(self) -> Results:
        results = super().describe()
        results.notes += self.worker.run(label_notes) if self._gate else []
        return results

    def check(self, plan: TargetPlan) -> Outcome:
        checked = super().check(plan)
        return self._gate.check_after(plan, checked, "") if self._gate else checked

    def finish(self, results: Results, outcomes: Iterable[Outcome]) -> Results:
        results = super().finish(results, outcomes)
        return self._gate.conclude(results) if self._gate else results


class GateBeside(GateRun):
    """Works in the run's own worker, on its images."""

    def __init__(self, run: Run, update_baseline: bool) -> None:
        super().__init__(run.job, update_baseline=update_baseline)
        self.job, self.worker = run.job, run.worker
        self.require_usable()

    def open(self, shared: bool) -> Results:
        """The labels' notes, or why there can be no gate. Processes that share the targets share the reference."""
        try:
            notes = self.worker.run(label_notes)
            if shared:
                self.worker.run(_run_reference)
        except ParityError as error:
            return Results(verdict="error", reason=one_line(error))
        return Results(verdict="pass", notes=notes)

    def check_after(self, plan: TargetPlan, checked: Outcome, obstacle: str) -> Outcome:
        """`checked`, with the gate's result added. Blame is not run again where it has spoken."""
        target = checked.target
        if target.status == "skip" or obstacle:
            status: Status = "skip" if target.status == "skip" else "error"
            result = StageResult(name=STAGE, status=status, summary=target.reason if status == "skip" else obstacle)
        else:
            self._check = partial(check_gate, updating=self.updating, blame=not checked.findings)
            gated = self.check(plan)
            summary = gated.target.reason or gated.target.stages[-1].summary
            result = StageResult(name=STAGE, status=gated.target.status, summary=summary)
            target.accuracy, target.layers = gated.target.accuracy, gated.target.layers or target.layers
            target.notes += [note for note in gated.target.notes if note not in target.notes]
            checked.findings += gated.findings
        target.stages.append(result)
        if target.status != "skip":
            target.status = worst([target.status, result.status])
            target.reason = target.reason or (result.summary if result.status == "error" else "")
        return checked


def gate_beside(run: Run, update_baseline: bool) -> GateBeside | None:
    """Only where it is asked for: a data set YAML as `--images` is not enough."""
    case = run.job.case
    asked = case.labels or case.baseline or update_baseline or "max_drop" in run.job.options
    return GateBeside(run, update_baseline) if asked else None


def _run_reference(reference: Reference) -> None:
    data = GateData.of(reference)
    collect(Measurer(data, None), [REFERENCE], data.samples.names)
