"""A gate from start to finish."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from parity.commands.gate.check import check_gate
from parity.commands.gate.data import GateData
from parity.commands.gate.shards import run_folder
from parity.commands.session import Run
from parity.commands.target import Outcome
from parity.core.accuracy import STAGE, BaselineComparison
from parity.core.errors import InputError
from parity.core.results import Results
from parity.execute.plan import TargetPlan, plan_with_own_code
from parity.models.job import Job
from parity.models.reference import Reference
from parity.verdict.baseline import read_baseline, write_baseline

DEMO_SCENES = 200


class GateRun(Run):
    def __init__(self, job: Job, guarded: bool = False, update_baseline: bool = False) -> None:
        case = job.case
        if case.images is None and case.weights is None and case.limit is None:
            job = replace(job, options=job.options | {"limit": DEMO_SCENES})
        super().__init__(job, partial(check_gate, updating=update_baseline), guarded)
        self.updating = update_baseline
        self._baseline = Path(case.baseline).expanduser() if case.baseline else None

    @cached_property
    def plans(self) -> list[TargetPlan]:
        """Made in the worker: looking for a GPU imports PyTorch, which this process can then do without."""
        return self.worker.run(_plans)

    def require_usable(self) -> None:
        if self.updating and not self._baseline:
            raise InputError("--update-baseline needs --baseline FILE")
        if self._baseline and (self._baseline.exists() or not self.updating):
            read_baseline(self._baseline)

    def everything(self) -> Results:
        self.require_usable()
        return super().everything()

    def describe(self) -> Results:
        results = super().describe()
        results.stages = self.worker.run(_order)
        results.notes += self.worker.run(label_notes)
        return results

    def finish(self, results: Results, outcomes: Iterable[Outcome]) -> Results:
        results = super().finish(results, outcomes)
        checked = {stage.name for target in results.targets if target.accuracy for stage in target.stages}
        results.stages = [name for name in results.stages if name in checked]
        return self.conclude(results)

    def conclude(self, results: Results) -> Results:
        """If the run is complete, nothing is left to resume, and its figures may become the baseline."""
        results.stages.append(STAGE)
        if complete := all(target.accuracy or target.status == "skip" for target in results.targets):
            shutil.rmtree(run_folder(self.job), ignore_errors=True)
        if not self.updating or self._baseline is None:
            return results
        measured = {target.name: target.accuracy for target in results.targets if target.accuracy}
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


def _order(reference: Reference) -> list[str]:
    return reference.pipeline.order


def label_notes(reference: Reference) -> list[str]:
    """Reads the labels, so that bad ones are refused before any target is built."""
    data = GateData.of(reference)
    if data.labels is None:
        return ["no labels: each drop is estimated from agreement with the reference"]
    return [*data.labels.notes, *data.metric.notes()]
