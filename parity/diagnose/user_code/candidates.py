"""The target `candidates`: the user's own code for some stages, each fed the reference's input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.backends.cuda.candidate import KernelCandidate, is_kernel
from parity.core.errors import InputError, ParityError, UnsupportedError, one_line
from parity.core.progress import track
from parity.core.results import Finding, Target
from parity.core.tensors import Sample, StageFunction, Tensors, Trace, as_floats, first, to_numpy
from parity.diagnose.causes.base import Observation
from parity.diagnose.checks.by_stage import check_for
from parity.diagnose.checks.inputs import InputCheck
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.checks.outputs import OutputsCheck, error_of
from parity.diagnose.dumper import dump_stage
from parity.diagnose.user_code.record import Check, Record, declared_precision
from parity.execute.plan import TargetPlan
from parity.execute.user_tensors import shaped
from parity.io.code import load_object
from parity.io.out import OutFolder
from parity.models.reference import Reference
from parity.stages.base import Pipeline
from parity.stages.masks import Masks
from parity.stages.restore import Restore

_REVISITED = 4
_REPEATABLE = 1e-2
"""An engine may sum in another order each time."""


@dataclass(frozen=True)
class _Python:
    """Calls a function with the arguments that docs/cpp-port.md lists. It gets copies, and its result is copied."""

    label: str
    function: Callable[..., Any]
    pipeline: Pipeline
    name: str

    def arguments(self, sample: Sample, trace: Trace) -> list[Any]:
        stage, place = self.pipeline.stages.get(self.name), self.pipeline.order.index(self.name)
        if isinstance(stage, Masks):
            return [array.copy() for array in stage.inputs(trace)]
        if isinstance(stage, Restore):
            return [first(trace["nms"])[:, :6].copy(), sample.size]
        return [a.copy() for a in trace[self.pipeline.order[place - 1]].values()] if place else [sample.image.copy()]

    def __call__(self, sample: Sample, trace: Trace) -> Tensors:
        try:
            result = self.function(*self.arguments(sample, trace))
        except (Exception, SystemExit) as error:  # The user's code.
            raise ParityError(f"{self.label} raised {one_line(error)} on {sample.path}") from error
        if not isinstance(result, Mapping):
            several = self.name == "engine" and isinstance(result, tuple | list)
            result = dict(enumerate(result)) if several else {self.name: result}
        try:
            return {str(key): np.array(to_numpy(x) if hasattr(x, "detach") else x) for key, x in result.items()}
        except ValueError as error:
            raise InputError(f"{self.label}: what it returned for {sample.path} is no array") from error


def load_candidate(reference: Reference, name: str) -> StageFunction:
    spec, pipeline = reference.case.candidates[name], reference.pipeline
    if name not in reference.job.functions and is_kernel(spec):
        if name == "engine":
            raise InputError(f"{spec}: a kernel can stand for any stage but the engine")
        return KernelCandidate(spec, pipeline.stages[name])
    if not callable(function := reference.job.functions.get(name) or load_object(spec)):
        raise InputError(f"{spec} is not a function")
    return _Python(spec, function, pipeline, name)


class _Candidate:
    def __init__(self, network: ReferenceNetwork, name: str) -> None:
        self.reference, self.name = network.reference, name
        self.function = load_candidate(self.reference, name)
        precision = declared_precision(self.reference.case)
        self.check: Check = OutputsCheck(network, [name], precision) if name == "engine" else check_for(network, [name])
        self._early: list[tuple[Sample, Trace, Tensors]] = []
        self._unsteady: dict[str, str] = {}

    def __call__(self, sample: Sample, trace: Trace, pipeline: Pipeline) -> Tensors:
        """`trace` reaches this stage, whose right output gives the shapes."""
        label = f"{self.reference.case.candidates[self.name]} on {sample.path}"
        return shaped(pipeline.stages.get(self.name), trace[self.name], self.function(sample, trace), label)

    def watch(self, sample: Sample, right: Trace, pipeline: Pipeline) -> Tensors:
        actual = self(sample, right, pipeline)
        self.check.watch(Observation(sample, pipeline, right, actual))
        if isinstance(self.function, _Python):  # A kernel is tried on dirty buffers by its own guards.
            self._repeat(sample, right, actual, "when it is called twice")
            self._early += [(sample, right, actual)][: _REVISITED - len(self._early)]
        return actual

    def _repeat(self, sample: Sample, right: Trace, before: Tensors, when: str) -> None:
        pipeline = self.reference.pipeline
        again = self(sample, right, pipeline)
        if all(np.array_equal(a, b, equal_nan=True) for a, b in zip(before.values(), again.values(), strict=True)):
            return
        if self.name == "engine":
            differs = not error_of(pipeline, as_floats(before), again) <= _REPEATABLE
        else:
            differs = bool(pipeline.stages[self.name].compare(as_floats(before), again, sample, right).problem)
        if differs:
            self._unsteady.setdefault(sample.name, when)

    def findings(self, target: str) -> list[Finding]:
        for sample, right, actual in (*self._early[::-1], *self._early[-1:]):
            self._repeat(sample, right, actual, "after other images")
        own = self.function.findings(target) if isinstance(self.function, KernelCandidate) else []
        for image, when in list(self._unsteady.items())[:1]:
            own.append(
                Finding(
                    target=target,
                    stage=self.name,
                    cause="nondeterminism",
                    message=f"its output for {image} changes {when}",
                    fix="Write every element of a buffer that is used again, and keep no state between calls.",
                    evidence={"images": list(self._unsteady)[:20]},
                )
            )
        named = {finding.cause for finding in own}
        # Output that changes from call to call needs no further explanation.
        needless = {"unknown", "nondeterminism"} if "nondeterminism" in named else set()
        return [finding for finding in self.check.findings(target) if finding.cause not in needless] + own


def check_candidates(reference: Reference, plan: TargetPlan, out: OutFolder) -> tuple[Target, list[Finding]]:
    network, usual = ReferenceNetwork(reference), reference.pipeline
    candidates = {name: _Candidate(network, name) for name in plan.stages}
    record = Record(plan, usual, "your code")
    for sample in track(plan.name, reference.samples):
        right, pipeline, alone = reference.trace(sample), usual, {}
        for name, candidate in candidates.items():
            # Only restore may follow the geometry of the user's preprocess: the others get the reference's tensors.
            follows = isinstance(usual.stages.get(name), Restore)
            with np.errstate(all="ignore"):
                alone[name] = candidate.watch(sample, right, pipeline if follows else usual)
            if sample.name in candidate.check.failed[-1:]:
                dump_stage(out, f"{plan.name}.isolated", sample.name, name, alone[name])
            if isinstance(check := candidate.check, InputCheck):
                alone[name] = check.feeds(alone[name])
                pipeline = network.pipeline(check.placement, alone[name])
        if chained := _chain(network, candidates, sample, pipeline, right, alone):
            record.add_image(sample, right, chained)
    for candidate in candidates.values():
        record.add_check(candidate.check, candidate.findings(plan.name))
    return record.close("")


def _chain(
    network: ReferenceNetwork,
    candidates: dict[str, _Candidate],
    sample: Sample,
    pipeline: Pipeline,
    right: Trace,
    alone: Trace,
) -> Trace | None:
    """The results with each stage fed the one before. `None` if a wrong stage leaves the next nothing it can take."""
    before, trace = pipeline.before.name, dict(right)
    differs = before in alone and not np.array_equal(first(alone[before]), first(right[before]))
    try:
        with np.errstate(all="ignore"):
            if differs:
                if not network.is_usual(alone[before]) and pipeline is network.reference.pipeline:
                    raise UnsupportedError("its input has another size")
                trace = pipeline.trace(sample, alone[before], network(alone[before]))
            for name in (name for name in candidates if name != before):
                own = candidates[name](sample, trace, pipeline) if differs else alone[name]
                earlier = {stage: trace[stage] for stage in pipeline.earlier(name)}
                trace, differs = pipeline.finish(sample, earlier | {name: as_floats(own)}), True
    except ParityError:
        return None
    return trace
