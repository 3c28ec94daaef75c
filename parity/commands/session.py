"""A run from start to finish: the output folder, each target in turn, and the results."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

from parity.commands.target import Checker, Outcome, Request
from parity.compare.kernel import compile_ahead
from parity.core import cache
from parity.core.case import QUANTISED
from parity.core.devices import gpu_name
from parity.core.errors import InputError, ParityError, UnsupportedError
from parity.core.progress import track
from parity.core.results import Provenance, Results, Target
from parity.core.versions import library_versions
from parity.diagnose.dumper import FOLDER, Dumper
from parity.execute.plan import CANDIDATES, DUMPS, TargetPlan, plan_targets, plan_with_own_code
from parity.execute.worker import ChildWorker, Worker
from parity.io.calibration_cache import is_cache
from parity.io.out import OutFolder
from parity.measure.collect import forget_unfinished
from parity.models.inputs import headline, input_notes
from parity.models.job import Job
from parity.models.reference import Reference
from parity.verdict.decide import conclude
from parity.verdict.evidence import Evidence, StageEvidence
from parity.verdict.policy import Policy

Check: TypeAlias = Callable[[Reference, TargetPlan, OutFolder], Outcome]

CALIBRATION = ("calibration", "calibrator")


class Run:
    """`describe`, `survey`, `check` for each plan, then `finish`. Several processes may share the `check` calls.

    A command with a `check` of its own looks at the network alone.
    """

    def __init__(self, job: Job, check: Check | None = None, guarded: bool = False) -> None:
        self.job, self._check = job, check
        self.worker = ChildWorker(job) if guarded else Worker(job)
        self.started = time.time()

    @cached_property
    def plans(self) -> list[TargetPlan]:
        return plan_targets(self.job) if self._check else plan_with_own_code(self.job)

    @property
    def request(self) -> Request:
        return Request(targets=sum(not plan.unavailable for plan in self.plans))

    def clear(self) -> None:
        """Remove the last run's dumps."""
        out, dumps = OutFolder(self.job.out), self.job.case.dumps
        if dumps and out.holds(FOLDER, Path(dumps)):
            raise InputError(f"this run would replace the dumps in {dumps}; choose another --out")
        out.clear(FOLDER)

    def describe(self) -> Results:
        """Open the reference. The results hold no target yet, and so no pass."""
        if isinstance(self.worker, ChildWorker) and not self.job.case.no_layers:
            compile_ahead()
        return self.worker.run(partial(_describe, targets=0 if self._check else self.request.targets))

    def survey(self, plans: Sequence[TargetPlan]) -> None:
        """Do at once what these targets share. If that fails, each target does its own part, and has its own error."""
        if not self._check:
            with suppress(ParityError):
                self.worker.run_on(Checker, partial(Checker.survey, plans=plans))

    def check(self, plan: TargetPlan) -> Outcome:
        """Never raises `ParityError`: a target that cannot be checked has that as its result."""
        try:
            if plan.unavailable:
                raise UnsupportedError(plan.unavailable)
            if self._check:
                return self.worker.run(partial(_check_in, check=self._check, plan=plan))
            return self.worker.run_on(Checker, partial(Checker.check, plan=plan, request=self.request))
        except ParityError as error:
            precision = "" if plan.unavailable else plan.precision
            evidence = Evidence(
                target=Target(name=plan.name, status="error", backend=plan.backend, precision=precision),
                stages=[StageEvidence(name=name, checked=False) for name in self.stages_of(plan)],
            )
            if isinstance(error, UnsupportedError) and not plan.required:
                evidence.unsupported = str(error)
            else:
                evidence.obstacles = [str(error)]
            return Outcome.of(evidence, Policy())

    def stages_of(self, plan: TargetPlan) -> tuple[str, ...]:
        return plan.stages

    def finish(self, results: Results, outcomes: Iterable[Outcome], obstacles: Sequence[str] = ()) -> Results:
        outcomes = list(outcomes)
        results.targets = [outcome.target for outcome in outcomes]
        # The target that loses most comes first; within one, findings keep the order of the pipeline.
        outcomes.sort(key=lambda outcome: -(outcome.target.drop.value if outcome.target.drop else 0))
        results.findings = [finding for outcome in outcomes for finding in outcome.findings]
        results = conclude(results, self.job.case.precision, obstacles)
        if all(target.status != "error" or target.undecided for target in results.targets) and not obstacles:
            forget_unfinished(self.job)
        used = self.calibration_used(results.targets)
        if unused := [f"--{key}" for key in CALIBRATION if key in self.job.options and key not in used]:
            results.notes.append(f"not used: {' and '.join(unused)}, because Parity calibrated no target that way")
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
            results = self.describe()
            self.survey(plans)
            return self.finish(results, map(self.check, plans))
        finally:
            self.close()


def _check_in(reference: Reference, check: Check, plan: TargetPlan) -> Outcome:
    return check(reference, plan, OutFolder(reference.job.out))


def _describe(reference: Reference, targets: int) -> Results:
    """`targets` is how many will dump their stages."""
    case, order = reference.case, reference.pipeline.order
    if targets:
        dumper = Dumper(reference, OutFolder(reference.job.out), targets)
        for sample in track("reference", reference.samples.only(dumper.sample())):
            dumper.trace("reference", sample.name, reference.trace(sample))
    hashes = {"weights": reference.weights.content, "images and conventions": reference.samples_key}
    if artifact := reference.job.artifact:
        hashes[artifact.format] = artifact.digest
    return Results(
        verdict="error",
        case=case.name,
        deployed=str(artifact.path) if artifact else case.dumps or "",
        headline=headline(case, reference.samples),
        notes=[*reference.pipeline.notes, *input_notes(reference.samples, reference.feeds)],
        stages=order if targets else ["engine"],
        class_names=list(case.names),
        provenance=Provenance(
            command=reference.job.command,
            hashes={name: value for name, value in hashes.items() if value},
            versions=library_versions(),
            gpu=gpu_name(),
        ),
    )
