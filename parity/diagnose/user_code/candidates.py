"""The target `candidates`: the user's own code for some stages, each fed the reference's input."""

from functools import partial

import numpy as np

from parity.backends.cuda.candidate import KernelCandidate
from parity.core.errors import ParityError
from parity.core.progress import track
from parity.core.results import Finding
from parity.core.tensors import Sample, Tensors, Trace, as_floats
from parity.diagnose.causes.base import Observation
from parity.diagnose.checks.by_stage import check_for
from parity.diagnose.checks.inputs import InputCheck
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.checks.outputs import OutputsCheck, error_of
from parity.diagnose.dumper import MOST_SAMPLED, Dumper
from parity.diagnose.user_code.program import Check, ProgramEvidence, declared_precision, findings_of
from parity.execute.chain import Chain, Route
from parity.execute.subject import Subject
from parity.execute.user_code import PythonCandidate, load_candidate
from parity.execute.user_tensors import shaped
from parity.measure.records import Side
from parity.models.reference import Reference
from parity.stages.base import Pipeline
from parity.verdict.evidence import Evidence
from parity.verdict.policy import Policy

_REVISITED = 4
_REPEATABLE = 1e-2
"""An engine may sum in another order each time."""


class _Candidate:
    def __init__(self, network: ReferenceNetwork, name: str) -> None:
        self.reference, self.name = network.reference, name
        self.function = load_candidate(self.reference, self.reference.pipeline, name)
        precision = declared_precision(self.reference.case)
        self.check: Check = OutputsCheck(network, [name], precision) if name == "engine" else check_for(network, [name])
        if isinstance(self.check, OutputsCheck):
            self.check.rerun = self._rerun
        self._early: list[tuple[Sample, Trace, Tensors]] = []
        self._unsteady: dict[str, str] = {}

    def __call__(self, sample: Sample, trace: Trace, pipeline: Pipeline) -> Tensors:
        """`trace` reaches this stage, whose right output gives the shapes."""
        label = f"{self.reference.case.candidates[self.name]} on {sample.path}"
        return shaped(pipeline.stages.get(self.name), trace[self.name], self.function(sample, trace), label)

    def _rerun(self, sample: Sample, feeds: Tensors) -> Tensors:
        pipeline = self.reference.pipeline
        return as_floats(
            self(sample, {pipeline.before.name: feeds, "engine": self.reference.example_outputs}, pipeline)
        )

    def watch(self, sample: Sample, expected: Trace, pipeline: Pipeline) -> Tensors:
        actual = self(sample, expected, pipeline)
        self.check.watch(Observation(sample, pipeline, expected, actual))
        if isinstance(self.function, PythonCandidate):  # A kernel is tried on dirty buffers by its own guards.
            self._repeat(sample, expected, actual, "when it is called twice")
            self._early += [(sample, expected, actual)][: _REVISITED - len(self._early)]
        return actual

    def _repeat(self, sample: Sample, expected: Trace, before: Tensors, when: str) -> None:
        pipeline = self.reference.pipeline
        again = self(sample, expected, pipeline)
        if all(np.array_equal(a, b, equal_nan=True) for a, b in zip(before.values(), again.values(), strict=True)):
            return
        if self.name == "engine":
            differs = not error_of(pipeline, as_floats(before), again) <= _REPEATABLE
        else:
            differs = bool(pipeline.stages[self.name].compare(as_floats(before), again, sample, expected).problem)
        if differs:
            self._unsteady.setdefault(sample.name, when)

    def findings(self, target: str) -> list[Finding]:
        for sample, expected, actual in (*self._early[::-1], *self._early[-1:]):
            self._repeat(sample, expected, actual, "after other images")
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
        return [finding for finding in findings_of(self.check, target) if finding.cause not in needless] + own


def check_candidates(reference: Reference, subject: Subject, policy: Policy | None, dumper: Dumper) -> Evidence:
    network, usual, plan = ReferenceNetwork(reference), reference.pipeline, subject.plan
    candidates = {name: _Candidate(network, name) for name in plan.stages}
    program, sampled = ProgramEvidence(reference, subject, "engine" in candidates), dumper.sample()
    for sample in track(plan.name, reference.samples):
        chain, pipeline, alone = Chain(sample, network), usual, {}
        expected = chain.trace(Route(usual))
        for name, candidate in candidates.items():
            # Only a stage that undoes the geometry may follow that of the user's preprocess.
            follows = name == "restore"
            with np.errstate(all="ignore"):
                alone[name] = candidate.watch(sample, expected, pipeline if follows else usual)
            check = candidate.check
            if sample.name in check.failed[-1:] and len(check.failed) <= MOST_SAMPLED:
                dumper.stage(f"{plan.name}.isolated", sample.name, name, alone[name])
                dumper.trace("reference", sample.name, expected, whole=True)
            if isinstance(check, InputCheck):
                alone[name] = check.feeds(alone[name])
                pipeline = network.pipeline(check.placement, alone[name])
        if sample.name in sampled:
            dumper.trace("reference", sample.name, expected)
        if chained := _chained(chain, network, candidates, pipeline, expected, alone):
            program.add_image(sample, expected, chained)
    for candidate in candidates.values():
        program.add_check(candidate.check, candidate.findings(plan.name))
    return program.close(policy, "", views=Side(plan.name, ("engine",)) if "engine" in candidates else None)


def _chained(
    chain: Chain,
    network: ReferenceNetwork,
    candidates: dict[str, _Candidate],
    pipeline: Pipeline,
    expected: Trace,
    alone: Trace,
) -> Trace | None:
    """The results with each stage fed the one before. `None` if a wrong stage leaves the next nothing it can take."""
    before = pipeline.before.name
    if before in alone and not network.is_usual(alone[before]) and pipeline is network.reference.pipeline:
        return None

    def run(name: str, sample: Sample, trace: Trace) -> Tensors:
        if all(tensors is expected[stage] for stage, tensors in trace.items()):
            return as_floats(alone[name])
        shapes = network(trace[before]) if name == "engine" else pipeline.stages[name].reference(sample, trace)
        return as_floats(candidates[name](sample, trace | {name: shapes}, pipeline))

    try:
        return chain.trace(Route(pipeline, {name: partial(run, name) for name in candidates}))
    except ParityError:
        return None
