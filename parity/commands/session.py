"""A run from start to finish: the output folder, each target in turn, and the results."""

import time
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

import parity
from parity.commands.target import Outcome, check_target
from parity.compare.kernel import compile_ahead
from parity.core import cache
from parity.core.case import QUANTISED
from parity.core.devices import gpu_name
from parity.core.errors import InputError, ParityError, UnsupportedError
from parity.core.progress import track
from parity.core.results import Provenance, Results, StageResult, Status, Target, worst
from parity.diagnose.dumper import FOLDER, dump_trace
from parity.execute.plan import CANDIDATES, DUMPS, TargetPlan, plan_targets, plan_with_own_code
from parity.execute.worker import ChildWorker, Worker
from parity.io.calibration_cache import is_cache
from parity.io.out import OutFolder
from parity.models.inputs import headline
from parity.models.job import Job
from parity.models.reference import Reference

Check: TypeAlias = Callable[[Reference, TargetPlan, OutFolder], Outcome]

CALIBRATION = ("calibration", "calibrator")
_LIBRARIES = ("torch", "onnx", "onnxruntime", "onnxruntime-gpu", "numpy", "ultralytics")


class Run:
    """`describe`, `check` for each plan, then `finish`. Several processes may share the `check` calls."""

    def __init__(self, job: Job, check: Check = check_target, guarded: bool = False) -> None:
        self.job, self._check = job, check
        self.worker = ChildWorker(job) if guarded else Worker(job)
        self.started = time.time()

    @cached_property
    def plans(self) -> list[TargetPlan]:
        return plan_with_own_code(self.job) if self._check is check_target else plan_targets(self.job)

    def clear(self) -> None:
        """Remove the last run's dumps."""
        out, dumps = OutFolder(self.job.out), self.job.case.dumps
        if dumps and out.holds(FOLDER, Path(dumps)):
            raise InputError(f"this run would replace the dumps in {dumps}; choose another --out")
        out.clear(FOLDER)

    def describe(self) -> Results:
        """Open the reference and dump its stages. The results hold no target yet, and so no pass."""
        if isinstance(self.worker, ChildWorker):
            compile_ahead()
        return self.worker.run(partial(_describe, dump=self._check is check_target))

    def check(self, plan: TargetPlan) -> Outcome:
        """Never raises `ParityError`: a target that cannot be checked has that as its result."""
        try:
            if plan.unavailable:
                raise UnsupportedError(plan.unavailable)
            return self.worker.run(partial(_check_in, check=self._check, plan=plan))
        except ParityError as error:
            status: Status = "skip" if isinstance(error, UnsupportedError) and not plan.required else "error"
            stages = [StageResult(name=name, status=status, summary=str(error)) for name in plan.stages]
            precision = "" if plan.unavailable else plan.precision
            target = Target(
                name=plan.name,
                status=status,
                reason=str(error),
                backend=plan.backend,
                precision=precision,
                stages=stages,
            )
            return Outcome(target, [])

    def finish(self, results: Results, outcomes: Iterable[Outcome]) -> Results:
        outcomes = list(outcomes)
        results.targets = [outcome.target for outcome in outcomes]
        # The target that loses most comes first; within one, findings keep the order of the pipeline.
        outcomes.sort(key=lambda outcome: -(outcome.target.agreement.loss if outcome.target.agreement else 0))
        results.findings = [finding for outcome in outcomes for finding in outcome.findings]
        problems = [f"{target.name}: {target.reason}" for target in results.targets if target.status == "error"]
        for precision in self.job.case.precision:
            tried = [target for target in results.targets if target.precision == precision]
            if tried and all(target.status == "skip" for target in tried):
                problems.append(f"{precision} cannot run here: {tried[0].reason}")
        statuses: list[Status] = [target.status for target in results.targets]
        results.verdict = worst([*statuses, "error"] if problems else statuses)
        results.reason = next(iter(problems), "nothing was compared") if results.verdict == "error" else ""
        used = self.calibration_used(results.targets)
        if unused := [f"--{key}" for key in CALIBRATION if key in self.job.options and key not in used]:
            results.notes.append(f"not used: {' and '.join(unused)}, since no target was calibrated that way")
        results.provenance.started = datetime.fromtimestamp(self.started, timezone.utc).isoformat(timespec="seconds")
        results.provenance.seconds = round(time.time() - self.started, 2)
        return results

    def calibration_used(self, targets: list[Target]) -> set[str]:
        """Which of `CALIBRATION` had a part in these results."""
        case, ran = self.job.case, [target for target in targets if target.status != "skip"]
        quantised = {target.backend for target in ran if target.precision in QUANTISED}
        own_file = self.job.artifact or is_cache(case.calibration)
        if quantised - {DUMPS, CANDIDATES} and not own_file:
            return set(CALIBRATION)
        # The images also set the limits of the user's own INT8, and a gate leaves them out for any of their targets.
        gated = any(target.accuracy and (own_file or target.backend in (DUMPS, CANDIDATES)) for target in ran)
        return {"calibration"} if quantised or gated else set()

    def close(self) -> None:
        self.worker.close()
        if cache.grew_since(self.started):
            cache.prune(keep_since=self.started - 3600)

    def everything(self) -> Results:
        try:
            plans = self.plans
            self.clear()
            return self.finish(self.describe(), map(self.check, plans))
        finally:
            self.close()


def library_versions() -> dict[str, str]:
    return {"parity": parity.__version__} | {name: found for name in _LIBRARIES if (found := cache.version(name))}


def _check_in(reference: Reference, check: Check, plan: TargetPlan) -> Outcome:
    return check(reference, plan, OutFolder(reference.job.out))


def _describe(reference: Reference, dump: bool) -> Results:
    case, order = reference.case, reference.pipeline.order
    if dump:
        out = OutFolder(reference.job.out)
        for sample in track("reference", reference.samples):
            dump_trace(out, "reference", sample.name, reference.trace(sample))
    hashes = {"weights": reference.weights.content, "images and conventions": reference.samples_key}
    if artifact := reference.job.artifact:
        hashes[artifact.format] = artifact.digest
    return Results(
        verdict="error",
        case=case.name,
        deployed=str(artifact.path) if artifact else case.dumps or "",
        headline=headline(case, reference.samples),
        stages=order if dump else ["engine"],
        class_names=list(case.names),
        provenance=Provenance(
            command=reference.job.command,
            hashes={name: value for name, value in hashes.items() if value},
            versions=library_versions(),
            gpu=gpu_name(),
        ),
    )
