"""Checking a run's targets. One `Checker` lives in the worker, and holds what they share."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from parity.commands.gate_check import Gate
from parity.commands.nms_inside import check_with_nms
from parity.commands.refused import examine_refused
from parity.commands.runtime import RuntimeCheck, network_side
from parity.core.accuracy import STAGE as GATE
from parity.core.case import QUANTISED
from parity.core.devices import cores, gpu_missing
from parity.core.errors import ParityError
from parity.core.results import Finding, Target
from parity.core.tensors import bytes_of
from parity.core.threads import MOST_LANES
from parity.diagnose.dumper import Dumper
from parity.diagnose.engine.shapes import explain_refusal
from parity.diagnose.user_code.candidates import check_candidates
from parity.diagnose.user_code.dumps import check_dumps
from parity.execute.executor import CACHED_INPUTS
from parity.execute.plan import CANDIDATES, DUMPS, TargetPlan
from parity.execute.subject import RuntimeSubject, Subject
from parity.execute.user_code import DumpSubject, open_subject
from parity.graph.model import Graph
from parity.io.out import OutFolder
from parity.measure.collect import collect
from parity.measure.layers.reader import pair_with_reference
from parity.measure.records import Record, Recorder
from parity.models.reference import Reference
from parity.models.source import ModelSource
from parity.verdict.decide import decide
from parity.verdict.evidence import Evidence, StageEvidence
from parity.verdict.policy import Policy

_OPEN_BYTES = 1 << 30
"""Targets are open together only while this many bytes of the reference's weights, once for each, would hold them."""


@dataclass
class Outcome:
    target: Target
    findings: list[Finding]

    @classmethod
    def of(cls, evidence: Evidence, policy: Policy) -> "Outcome":
        return cls(decide(evidence, policy), evidence.findings)


@dataclass(frozen=True)
class Request:
    """What a command asks of each of its targets."""

    targets: int = 1
    gate: bool = False
    """The gate is asked for, whatever the case says."""
    gate_alone: bool = False
    """Stages and layers are checked only on the inputs that the gate picks."""
    updating: bool = False


class Checker:
    def __init__(self, reference: Reference) -> None:
        self.reference, self.out = reference, OutFolder(reference.job.out)
        self._subjects: dict[str, Subject] = {}
        self._opening: dict[str, Future[RuntimeSubject]] = {}
        self._probing: dict[str, Future[None]] = {}
        self._records: dict[str, dict[str, Record]] = {}
        self._sound_stages: dict[tuple[str, str], StageEvidence] = {}

    @cached_property
    def gate(self) -> Gate:
        return Gate(self.reference)

    def survey(self, plans: Sequence[TargetPlan]) -> None:
        """Build the targets in the background. For many inputs, run them in one pass, with the reference only once.

        It only saves time. Whatever goes wrong here goes wrong again in `check`, for the target that it belongs to.
        """
        reference, names = self.reference, self.reference.samples.names
        plans = [plan for plan in plans if not plan.unavailable and plan.backend not in (DUMPS, CANDIDATES)]
        if len(plans) < 2 or len(plans) * bytes_of(reference.graph.weights) > _OPEN_BYTES:
            return
        # On a GPU, these two run PyTorch as they open, and whether it may use TF32 is set for the whole process.
        apart = [x for x in plans if gpu_missing() or (x.backend != "torch" and x.precision not in QUANTISED)]
        pool = ThreadPoolExecutor(min(cores(), MOST_LANES))
        self._opening = {plan.name: pool.submit(self._open, plan) for plan in apart}
        if not reference.case.no_layers:
            built = [plan.name for plan in apart if plan.backend == "tensorrt"]
            self._probing = {name: pool.submit(_build_probe, self._opening[name]) for name in built}
        pool.shutdown(wait=False)
        if len(names) <= CACHED_INPUTS:
            return
        for plan in plans:
            with suppress(ParityError):
                self._subjects[plan.name] = self._subject(plan)
        subjects = [subject for subject in self._subjects.values() if isinstance(subject, RuntimeSubject)]
        wanted = dict.fromkeys(map(network_side, subjects), names)
        collected = collect(Recorder(reference, subjects, comparing=True), wanted, names)
        self._records = {side.target: records for side, records in collected.records.items()}

    def _open(self, plan: TargetPlan) -> RuntimeSubject:
        subject = RuntimeSubject.of_file(self.reference, plan)
        subject.start()
        return subject

    def _subject(self, plan: TargetPlan) -> Subject:
        if probing := self._probing.pop(plan.name, None):
            wait([probing])
        if opening := self._opening.pop(plan.name, None):
            return opening.result()
        return self._subjects.pop(plan.name, None) or open_subject(self.reference, plan)

    def check(self, plan: TargetPlan, request: Request) -> Outcome:
        reference = self.reference
        policy = Policy.of(reference.job, request.gate, not reference.samples.generated)
        if plan.backend not in (DUMPS, CANDIDATES):
            reference.weights.require_as_fine_as(ModelSource(reference).deployed)
        try:
            subject = self._subject(plan)
            if not policy.gate:
                return Outcome.of(self._examine(subject.reference, subject, policy, request), policy)
            return Outcome.of(self._gated(subject, policy, request), policy)
        except ParityError as error:
            runs_a_graph = plan.backend not in ("torch", DUMPS, CANDIDATES)
            if not runs_a_graph or (frozen := explain_refusal(reference, plan.name)) is None:
                examine = partial(self._examine, reference, policy=policy, request=request)
                if refused := examine_refused(reference, plan, error, examine):
                    return Outcome.of(refused, policy)
                raise
        target = Target(name=plan.name, status="error", backend=plan.backend, precision=plan.precision)
        return Outcome.of(Evidence(target=target, stages=[StageEvidence(name="engine")], findings=[frozen]), policy)

    def _examine(
        self, reference: Reference, subject: Subject, policy: Policy | None, request: Request, known: str = ""
    ) -> Evidence:
        dumper = Dumper(reference, self.out, request.targets)
        if isinstance(subject, DumpSubject):
            return check_dumps(reference, subject, policy, dumper)
        if not isinstance(subject, RuntimeSubject):
            return check_candidates(reference, subject, policy, dumper)
        if subject.adapter.stage != "engine":
            self._records.pop(subject.plan.name, None)
            examine = partial(self._examine, reference, policy=policy, request=request, known=known)
            return check_with_nms(reference, subject, policy, examine)
        stages = ("engine",) if request.gate_alone and reference.case.gate.engine_only else subject.stages
        check = RuntimeCheck(reference, subject, dumper, policy, stages, self._sound_stages)
        return check.evidence(self._records.pop(subject.plan.name, None), known)

    def _gated(self, subject: Subject, policy: Policy, request: Request) -> Evidence:
        """The gate's figures, and every check of a plain run, so that it fails whatever that would."""
        whole = subject.reference
        try:
            gated = (self.gate if whole is self.reference else Gate(whole)).measure(subject, policy, request.updating)
        except ParityError as error:
            if request.gate_alone:
                raise
            evidence = self._examine(whole, subject, policy, request)
            asked = policy.gate_must_decide  # Otherwise --max-drop alone implied it.
            evidence.stages.append(StageEvidence(name=GATE, summary=str(error), empty=asked, checked=asked))
            evidence.obstacles += [str(error)] * asked
            return evidence
        estimating = gated.accuracy.decision == "undecided" and not policy.gate_must_decide
        reference = whole.variant(whole.samples.only(gated.suspects)) if request.gate_alone else whole
        try:
            evidence = self._examine(reference, subject, policy if estimating else None, request, gated.engine_problem)
        except ParityError as error:
            if not request.gate_alone:
                raise
            evidence = Evidence(target=subject.describe(), obstacles=[f"its stages could not be checked: {error}"])
        return gated.added_to(evidence, narrowed=request.gate_alone)


def _build_probe(opening: Future[RuntimeSubject]) -> None:
    """TensorRT shows its layers through a second engine, which this leaves in the cache."""
    subject = opening.result()
    if graph := subject.engine.graph:
        pairs = pair_with_reference(subject.reference, graph, subject.adapter)
        subject.engine.stream([pair.tensor for pair in pairs if pair.reference])


def check_graph(reference: Reference, plan: TargetPlan, graph: Graph, out: OutFolder, policy: Policy) -> Outcome:
    """The checks of a plain run, on a graph that stands in for the job's own model."""
    check = RuntimeCheck(reference, RuntimeSubject(reference, plan, graph), Dumper(reference, out), policy, ("engine",))
    return Outcome.of(check.evidence(), policy)
