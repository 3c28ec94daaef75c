"""Checking a file with NMS inside: its network as any other, and the detections that it keeps as decode and nms."""

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from parity.core.progress import track
from parity.diagnose.causes.base import Observation
from parity.diagnose.causes.pool import EXACT, FLOAT, Slack, slack_of
from parity.diagnose.checks.by_stage import check_for
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.user_code.program import ProgramEvidence
from parity.execute.chain import Route
from parity.execute.executor import Executor, Work
from parity.execute.subject import RuntimeSubject
from parity.graph.convert import HALVES, widen
from parity.graph.model import QUANTISERS
from parity.measure.records import Side
from parity.models.reference import Reference
from parity.verdict.evidence import Evidence
from parity.verdict.policy import Policy

_WIDEN = "Keep the nodes that add each class's offset to its boxes in FP32."


def check_with_nms(
    reference: Reference, subject: RuntimeSubject, policy: Policy | None, examine: Callable[[RuntimeSubject], Evidence]
) -> Evidence:
    """`examine` checks a network that ends before its NMS."""
    body = subject.before_nms()
    kept = _check_detections(reference, subject, body, None if body else policy)
    if body is None:
        kept.target.notes.append("only its final detections can be seen, in which a slight fault may pass for noise")
        return kept
    if kept.findings and _is_rounding(reference, subject):
        cost = kept.findings[0].message.rpartition("; ")[2]
        kept = _check_detections(reference, subject, body, policy, judged=False)
        kept.target.notes.append(f"its NMS rounds the boxes to {subject.engine.precision}: {cost}. {_WIDEN}")
        for finding in kept.findings:
            finding.cause, finding.fix = "class-offset", _WIDEN
    network = examine(body)
    target, own = network.target, body.adapter.description
    target.notes = list(dict.fromkeys([*kept.target.notes, *(note for note in target.notes if note != own)]))
    target.latency_ms = kept.target.latency_ms
    if (kept.findings or kept.target.drop) and not network.findings:
        target.drop = kept.target.drop or target.drop
        target.images, target.agreement = kept.target.images, kept.target.agreement
    return replace(network, stages=network.stages + kept.stages, findings=network.findings + kept.findings)


def _check_detections(
    reference: Reference,
    subject: RuntimeSubject,
    body: RuntimeSubject | None,
    policy: Policy | None,
    judged: bool = True,
) -> Evidence:
    """Against the reference's decode and NMS of what `body` gives; without one, of what the reference gives.

    Unless each input is `judged`, only their accuracy counts.
    """
    pipeline, names, last = reference.pipeline, reference.samples.names, subject.adapter.stage
    span = [*pipeline.earlier(last)[2 if body else 1 :], last]
    check = check_for(ReferenceNetwork(reference), span, _slack(subject, body))
    program, plain = ProgramEvidence(reference, subject, shows_outputs=False), Route(pipeline)
    routes = plain, body.route(pipeline, ["engine"]) if body else plain, subject.route(pipeline, ["engine"])
    traces = Executor(reference).run((Work(name, routes) for name in names), routes, lambda *both: both)
    for _, (sample, (expected, given, actual)) in zip(track("detections", names), traces, strict=True):
        check.watch(Observation(sample, pipeline, given, (actual if judged else given)[last]))
        program.add_image(sample, expected, actual)
    findings = check.findings(subject.plan.name)
    check.notes.clear()  # They advise dumping more stages.
    program.add_check(check, findings)
    if not judged:
        program.stages[last].summary, program.stages[last].isolated = "judged by its accuracy alone", {}
    evidence = program.close(policy, "", views=Side(subject.plan.name, ("engine",)))
    for stage in (program.stages[name] for name in span[:-1]):
        stage.summary = "inside the file; judged by the detections that it keeps"
    for finding in (finding for finding in evidence.findings if finding.cause == "unknown"):
        finding.fix = "Check the nodes that choose boxes." if body else "Check the ONNX file that it was built from."
    evidence.target.latency_ms = subject.network.latency_ms(reference.example)
    return replace(evidence, stages=[program.stages[name] for name in span])


def _is_rounding(reference: Reference, subject: RuntimeSubject) -> bool:
    """Whether the same nodes are right in FP32. Then the loss is that of its precision, and is judged as such."""
    if subject.engine.precision not in HALVES or subject.source.deployed is None:
        return False
    wide = RuntimeSubject(
        reference, dataclasses.replace(subject.plan, precision="fp32"), widen(subject.source.deployed)
    )
    return not _check_detections(reference, wide, wide.before_nms(), None).findings


def _slack(subject: RuntimeSubject, body: RuntimeSubject | None) -> Slack:
    """On a CPU, the whole file computes the same values as its first part does alone."""
    whole, part = subject.source.deployed, body and body.source.deployed
    if not whole or not part or subject.engine.device != "cpu":
        return slack_of(subject.engine.precision)
    if any(node.op_type in QUANTISERS for node in whole.nodes if node.name not in part.by_name):
        return slack_of(subject.engine.precision)
    return FLOAT if subject.engine.precision in HALVES else EXACT
