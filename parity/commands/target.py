"""Checking one target: each stage isolated, then all of them chained."""

from dataclasses import dataclass

import numpy as np

from parity.backends import BACKENDS
from parity.backends.base import Backend, Engine
from parity.core.case import QUANTISED
from parity.core.errors import ParityError, UnsupportedError
from parity.core.progress import announce, track
from parity.core.results import Agreement, Finding, ImageResult, StageResult, Target, worst
from parity.core.tensors import Sample, StageFunction, Tensors, Trace
from parity.diagnose.causes.base import Observation
from parity.diagnose.checks.by_stage import check_for
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.dumper import dump_stage, dump_trace
from parity.diagnose.engine.check import EngineCheck
from parity.diagnose.engine.findings import examine_engine
from parity.diagnose.engine.shapes import explain_refusal
from parity.diagnose.user_code.candidates import check_candidates
from parity.diagnose.user_code.dumps import check_dumps
from parity.execute.plan import CANDIDATES, DUMPS, TargetPlan
from parity.graph.model import Graph
from parity.io.out import OutFolder
from parity.measure.evidence.images import Gallery
from parity.models.binding import bind_inputs, bind_outputs, require_like_slots
from parity.models.reference import Reference
from parity.models.source import ModelSource
from parity.verdict.limits import CHAIN_ALLOWANCE


@dataclass
class Outcome:
    target: Target
    findings: list[Finding]


def open_target(reference: Reference, plan: TargetPlan, graph: Graph | None = None) -> tuple[Backend, Engine, Target]:
    """The engine, and a result that describes it but holds no checks yet."""
    announce(f"building {plan.name}")
    backend: Backend = BACKENDS.load(plan.backend)(reference.case)
    reference.pipeline  # noqa: B018 - a model of another family is refused before anything is built
    engine = backend.engine(ModelSource(reference, graph), plan.precision)
    target = Target(
        name=plan.name,
        status="error",
        backend=plan.backend,
        precision=engine.precision,
        device=backend.describe(),
        emulated=engine.emulated,
    )
    return backend, engine, target


class Deployment:
    """A target's whole pipeline. A stage that is not the target's own is the reference's."""

    def __init__(self, reference: Reference, backend: Backend, engine: Engine, stages: tuple[str, ...]) -> None:
        self.reference, self.engine = reference, engine
        self.own: dict[str, StageFunction] = {}
        self.unsupported: dict[str, str] = {}
        for name, stage in reference.pipeline.stages.items():
            try:
                if name in stages:
                    self.own[name] = backend.stage(stage)
            except UnsupportedError as error:
                self.unsupported[name] = str(error)

    def run_engine(self, feeds: Tensors) -> Tensors:
        inputs = bind_inputs(self.reference, self.engine.inputs, feeds)
        outputs = self.engine.run(inputs)
        artifact = self.reference.job.artifact
        what = str(artifact.path) if artifact else "the deployment"
        require_like_slots(self.reference, inputs, outputs, what, exact=self.engine.precision not in QUANTISED)
        return bind_outputs(self.reference, outputs, what)

    def run_stage(self, name: str, sample: Sample, trace: Trace) -> Tensors:
        pipeline = self.reference.pipeline
        if name == "engine":
            return self.run_engine(trace[pipeline.before.name])
        return self.own.get(name, pipeline.stages[name].reference)(sample, trace)


def check_target(reference: Reference, plan: TargetPlan, out: OutFolder) -> Outcome:
    if plan.backend == DUMPS:
        return Outcome(*check_dumps(reference, plan))
    if plan.backend == CANDIDATES:
        return Outcome(*check_candidates(reference, plan, out))
    reference.weights.require_as_fine_as(ModelSource(reference).deployed)
    try:
        return _check_stages(reference, plan, out)
    except ParityError:
        if plan.backend == "torch" or (frozen := explain_refusal(reference, plan.name)) is None:
            raise
    stages = [StageResult(name="engine", status="fail", summary=frozen.message)]
    return Outcome(
        Target(name=plan.name, status="fail", backend=plan.backend, precision=plan.precision, stages=stages), [frozen]
    )


def _check_stages(reference: Reference, plan: TargetPlan, out: OutFolder) -> Outcome:
    backend, engine, target = open_target(reference, plan)
    pipeline, deployment = reference.pipeline, Deployment(reference, backend, engine, plan.stages)
    isolated = {name: check_for(ReferenceNetwork(reference), [name]) for name in deployment.own}
    engine_check = EngineCheck(reference, engine.precision in QUANTISED)
    drift: dict[str, tuple[float, str]] = {}
    target.agreement, gallery = Agreement(), Gallery(pipeline)
    for sample in track(plan.name, reference.samples):
        right = reference.trace(sample)
        alone = {name: deployment.run_stage(name, sample, right) for name in (*isolated, "engine")}
        engine_check.add(sample, right, alone["engine"])
        for name, check in isolated.items():
            if check.watch(Observation(sample, pipeline, right, alone[name])).problem:
                dump_stage(out, f"{plan.name}.isolated", sample.name, name, alone[name])
        chained: Trace = {}
        for name in pipeline.order:
            same_inputs = name in alone and all(_equal(tensors, right[stage]) for stage, tensors in chained.items())
            chained[name] = alone[name] if same_inputs else deployment.run_stage(name, sample, chained)
            if name in isolated:
                difference = pipeline.stages[name].compare(right[name], chained[name], sample, right)
                drift[name] = max(drift.get(name, (-1.0, "")), (difference.severity, difference.summary))
        dump_trace(out, plan.name, sample.name, chained)
        target.images.append(ImageResult(name=sample.name, agreement=pipeline.agreement(right, chained)))
        target.agreement += target.images[-1].agreement
        gallery.add(target.images[-1], sample, right, chained)

    results = {name: StageResult(name=name, status="skip", summary=why) for name, why in deployment.unsupported.items()}
    findings = {name: check.findings(plan.name) for name, check in isolated.items()}
    for name, check in isolated.items():
        results[name] = check.result()
        results[name].chained = drift[name][1]
    results["engine"], findings["engine"] = examine_engine(reference, engine, engine_check, target, out)
    results["engine"].chained = f"{pipeline.unit} differ by {target.agreement.loss:.1%}"
    if not any(findings.values()) and target.agreement.loss > engine_check.loss_limit + CHAIN_ALLOWANCE:
        message = (
            f"every stage passes alone, but chained, {results['engine'].chained}: {pipeline.describe(target.agreement)}"
        )
        results["engine"].status, results["engine"].summary = "fail", message
        findings["engine"] = [Finding(target=plan.name, stage="engine", message=message)]
    target.notes[:0] = engine.notes
    target.stages = [results[name] for name in pipeline.order if name in results]
    target.status = worst([stage.status for stage in target.stages])
    target.reason = next((stage.summary for stage in target.stages if stage.status == "error"), "")
    gallery.attach(target)
    return Outcome(target, [finding for name in pipeline.order for finding in findings.get(name, ())])


def _equal(a: Tensors, b: Tensors) -> bool:
    return all(np.array_equal(x, y) for x, y in zip(a.values(), b.values(), strict=True))
