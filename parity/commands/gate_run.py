"""A run with the gate: `parity gate`, or a plain run whose case asks for it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from parity.commands.session import Run
from parity.commands.target import Checker, Outcome, Request
from parity.core.accuracy import STAGE, BaselineComparison
from parity.core.errors import InputError
from parity.core.results import Results
from parity.execute.plan import TargetPlan, plan_with_own_code
from parity.models.job import Job
from parity.models.reference import Reference
from parity.verdict.baseline import read_baseline, write_baseline
from parity.verdict.policy import Policy

DEMO_SCENES = 200


def plain_run(job: Job, guarded: bool = False, update_baseline: bool = False) -> Run:
    """`parity run` and pytest."""
    if update_baseline or Policy.of(job).gate:
        return GateRun(job, guarded, update_baseline, alone=False)
    return Run(job, guarded=guarded)


class GateRun(Run):
    def __init__(self, job: Job, guarded: bool = False, update_baseline: bool = False, alone: bool = True) -> None:
        case = job.case
        if alone and case.images is None and case.weights is None and case.limit is None:
            job = replace(job, options=job.options | {"limit": DEMO_SCENES})
        super().__init__(job, guarded=guarded)
        self._updating, self._alone = update_baseline, alone
        self._baseline = Path(case.baseline).expanduser() if case.baseline else None
        if update_baseline and not self._baseline:
            raise InputError("--update-baseline needs --baseline FILE")
        if self._baseline and (self._baseline.exists() or not update_baseline):
            read_baseline(self._baseline)

    @cached_property
    def plans(self) -> list[TargetPlan]:
        """Looking for a GPU imports PyTorch, which this process can do without if the worker does it."""
        return self.worker.run(_plans) if self._alone else plan_with_own_code(self.job)

    @property
    def request(self) -> Request:
        return replace(super().request, gate=self._alone, gate_alone=self._alone, updating=self._updating)

    def stages_of(self, plan: TargetPlan) -> tuple[str, ...]:
        return *plan.stages, STAGE

    def describe(self) -> Results:
        """Bad labels are refused before any target is built."""
        results = super().describe()
        results.notes += self.worker.run_on(Checker, _label_notes)
        return results

    def survey(self, plans: Sequence[TargetPlan]) -> None:
        if not self._alone:
            super().survey(plans)

    def share_reference(self) -> None:
        """For processes that share the targets out."""
        self.worker.run_on(Checker, _run_reference)

    def finish(self, results: Results, outcomes: Iterable[Outcome], obstacles: Sequence[str] = ()) -> Results:
        """If the run is complete, its figures may become the baseline."""
        results = super().finish(results, outcomes, obstacles)
        checked = {stage.name for target in results.targets if target.status != "skip" for stage in target.stages}
        results.stages = [*(name for name in results.stages if name in checked or not self._alone), STAGE]
        if not self._updating or self._baseline is None:
            return results
        measured = {target.name: target.accuracy for target in results.targets if target.accuracy}
        complete = all(target.accuracy or target.status == "skip" for target in results.targets)
        if results.verdict == "fail" or not complete or not measured:
            results.notes.append(f"{self._baseline} was not written, since a target failed or did not run")
            return results
        write_baseline(self._baseline, measured)
        for accuracy in measured.values():
            summary = f"wrote {self._baseline}"
            accuracy.baseline = BaselineComparison(path=str(self._baseline), status="updated", summary=summary)
        return results


def _plans(reference: Reference) -> list[TargetPlan]:
    return plan_with_own_code(reference.job)


def _label_notes(checker: Checker) -> list[str]:
    return checker.gate.data.notes()


def _run_reference(checker: Checker) -> None:
    checker.gate.run_reference()
