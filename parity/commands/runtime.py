"""Checking a runtime: its network's outputs on every input, and its stages and layers on a few."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from parity.core.progress import track
from parity.core.results import Finding
from parity.core.tensors import Sample, Trace
from parity.diagnose.causes.base import Observation
from parity.diagnose.checks.by_stage import check_for
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.checks.outputs import OutputsCheck
from parity.diagnose.checks.results import ResultsProblem, check_results, list_inputs
from parity.diagnose.dumper import Dumper
from parity.diagnose.engine.findings import EngineDiagnosis
from parity.diagnose.repair.cost import note_run_in_float
from parity.execute.chain import Route
from parity.execute.executor import Executor, Work
from parity.execute.subject import RuntimeSubject
from parity.measure.collect import collect
from parity.measure.evidence.images import MOST_PHOTOS, PASSING_PHOTOS, Gallery
from parity.measure.records import Record, Recorder, Side
from parity.models.reference import Reference
from parity.verdict.evidence import Evidence, StageEvidence
from parity.verdict.policy import Policy, ruined_inputs

_STAGE_INPUTS = 8


def network_side(subject: RuntimeSubject) -> Side:
    """Its network between the reference's stages."""
    return Side(subject.plan.name, ("engine",))


def outputs_check(reference: Reference, subject: RuntimeSubject) -> OutputsCheck:
    engine = subject.engine
    stated = engine.precision if engine.precision_stated else None
    check = OutputsCheck(ReferenceNetwork(reference), ["engine"], stated, engine.loosest_precision == "tf32")
    check.rerun = lambda _, feeds: subject.network.run([feeds])[0]
    return check


@dataclass
class RuntimeCheck:
    reference: Reference
    subject: RuntimeSubject
    dumper: Dumper
    policy: Policy | None
    """`None` where a gate has judged the results."""
    stages: tuple[str, ...]
    sound_stages: dict[tuple[str, str], StageEvidence] = field(default_factory=dict)
    """By backend and stage, which is the same at every precision."""

    def __post_init__(self) -> None:
        self._executor, self._pipeline = Executor(self.reference), self.reference.pipeline
        self._recorder = Recorder(self.reference, [self.subject], comparing=True)
        self._check, self._gallery = outputs_check(self.reference, self.subject), Gallery(self._pipeline)
        self._inspected: list[str] = []

    def evidence(self, records: Mapping[str, Record] | None = None, known: str = "") -> Evidence:
        """`records` are those of its `network_side`, if they are made. `known` is a problem that the gate has found."""
        subject, check, side = self.subject, self._check, network_side(self.subject)
        records = records or self._records(side)
        for name, record in records.items():
            check.add(name, record.errors, record.agreement)
        stages, findings = self._own_stages(records)
        self._inspect(PASSING_PHOTOS)
        engine, target = check.result(), subject.describe()
        target.precision = target.precision if subject.engine.precision_stated else check.precision

        final = self._records(Side(side.target, self.stages)) if findings else records
        list_inputs(target, self._recorder, {name: record.agreement for name, record in final.items()})
        wrong = ResultsProblem(known)
        if self.policy:
            wrong = check_results(
                target, self._recorder, final, self.policy, None if findings or engine.problem else side
            )
        engine.problem = engine.problem or ("" if findings else wrong.message)
        if engine.problem or findings:
            self._inspect(MOST_PHOTOS)
        screening = self.policy is None or self.policy.trusts_drop(target.precision)
        diagnosis = EngineDiagnosis(self.reference, subject, check, engine, target)
        findings += diagnosis.findings(self.dumper, screening, wrong.fix)
        stages["engine"] = engine
        if not subject.engine.precision_stated:  # Diagnosis may have inferred another.
            target.precision = check.precision
        findings += self._chain(stages, failing=bool(findings))

        notes = *subject.describe().notes, *note_run_in_float(subject.engine), *check.notes, *target.notes
        target.notes = list(dict.fromkeys(notes))
        target.latency_ms = subject.network.latency_ms(self.reference.example)
        self._gallery.attach(target, failing=bool(findings))
        order = self._pipeline.order
        findings.sort(key=lambda finding: order.index(finding.stage))
        return Evidence(target=target, stages=[stages[name] for name in order if name in stages], findings=findings)

    def _records(self, side: Side) -> dict[str, Record]:
        names = self.reference.samples.names
        return collect(self._recorder, {side: names}, names).records[side]

    def _traces(self, names: Sequence[str], routes: Sequence[Route], task: str) -> Iterator[tuple[Sample, list[Trace]]]:
        traces = self._executor.run((Work(name, routes) for name in names), routes, lambda *both: both)
        return (both for _, both in zip(track(task, names), traces, strict=True))

    def _inspect(self, count: int) -> None:
        """Look closely at the input with the largest error, and at those whose results changed most."""
        check, pipeline = self._check, self._pipeline
        changed = sorted(check.agreements, key=lambda x: (-check.agreements[x].cost, -check.agreements[x].weight))
        worst = list(dict.fromkeys([*changed[: count - 1], max(check.errors, key=check.error), *changed]))
        names = [name for name in worst[: count + (count > PASSING_PHOTOS)] if name not in self._inspected]
        routes = Route(pipeline), self.subject.baseline(pipeline), self.subject.route(pipeline, ["engine"])
        for sample, (whole, expected, actual) in self._traces(names, routes, "looking at the worst inputs"):
            expected["engine"] = self.subject.comparable(whole["engine"], actual["engine"])
            check.inspect(Observation(sample, pipeline, expected, actual["engine"]))
            self._gallery.add(check.agreements[sample.name], sample, expected, actual)
        self._inspected += names

    def _own_stages(self, records: Mapping[str, Record]) -> tuple[dict[str, StageEvidence], list[Finding]]:
        """Each on the reference's input for it."""
        subject, pipeline, backend = self.subject, self._pipeline, self.subject.plan.backend
        own = subject.route(pipeline, [name for name in self.stages if name != "engine"]).own
        found = {x: StageEvidence(name=x, summary=why, checked=False) for x, why in subject.unsupported.items()}
        found |= {x: replace(self.sound_stages[backend, x]) for x in own if (backend, x) in self.sound_stages}
        checks = {name: check_for(self._check.network, [name]) for name in own if name not in found}
        for sample, (expected,) in self._traces(_varied(records) if checks else [], [Route(pipeline)], "stages"):
            for name, check in checks.items():
                actual = own[name](sample, {stage: expected[stage] for stage in pipeline.earlier(name)})
                if check.watch(Observation(sample, pipeline, expected, actual)).problem:
                    self.dumper.stage(f"{subject.plan.name}.isolated", sample.name, name, actual)
                    self.dumper.trace("reference", sample.name, expected, whole=True)
        findings = [finding for check in checks.values() for finding in check.findings(subject.plan.name)]
        found |= {name: check.result() for name, check in checks.items()}
        self.sound_stages |= {(backend, name): replace(found[name]) for name in checks if not found[name].problem}
        return found, findings

    def _chain(self, stages: dict[str, StageEvidence], failing: bool) -> list[Finding]:
        """All its stages, each fed the one before, on the inputs that are dumped."""
        subject, pipeline, name = self.subject, self._pipeline, self.subject.plan.name
        worst = self._inspected if failing else []
        routes = subject.baseline(pipeline), subject.route(pipeline, self.stages)
        drift: dict[str, tuple[float, str]] = {}
        agreements = {}
        names = list(dict.fromkeys([*self.dumper.sample(), *worst]))
        for sample, (expected, chained) in self._traces(names, routes, "dumping"):
            for side, trace in (("reference", expected), (name, chained)):
                self.dumper.trace(side, sample.name, trace, whole=sample.name in worst)
            for stage in routes[1].own.keys() & stages.keys() - {"engine"}:
                difference = pipeline.stages[stage].compare(expected[stage], chained[stage], sample, expected)
                drift[stage] = max(drift.get(stage, (-1.0, "")), (difference.severity, difference.summary))
            if not ruined_inputs({sample.name: self._check.agreements[sample.name]}):
                agreements[sample.name] = pipeline.agreement(expected, chained)
        for stage, (_, summary) in drift.items():
            stages[stage].chained = summary
        if failing or not drift or not (ruined := ruined_inputs(agreements)):
            return []
        return [Finding(target=name, stage="engine", message=f"every stage passes alone, but chained, {ruined[1]}")]


def _varied(records: Mapping[str, Record]) -> list[str]:
    """A stage's faults hang on the image's size and shape, or need many results."""
    sizes = {name: record.predictions.size for name, record in records.items()}
    by_shape = sorted(sizes, key=lambda name: sizes[name][0] / max(sizes[name][1], 1))
    by_area = sorted(sizes, key=lambda name: sizes[name][0] * sizes[name][1])
    busiest = sorted(records, key=lambda name: -records[name].agreement.weight)
    chosen = set(list(dict.fromkeys([by_shape[0], by_shape[-1], by_area[0], by_area[-1], *busiest]))[:_STAGE_INPUTS])
    return [name for name in records if name in chosen]
