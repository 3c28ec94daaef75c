"""An ONNX file that TensorRT rejects. What else is wrong with it can still be found, by running it as it is written."""

from collections.abc import Callable
from dataclasses import replace

from parity.core.case import QUANTISED
from parity.core.errors import ParityError, UnsupportedError
from parity.execute.plan import TargetPlan
from parity.execute.subject import RuntimeSubject
from parity.models.reference import Reference
from parity.verdict.evidence import Evidence


def examine_refused(
    reference: Reference, plan: TargetPlan, error: ParityError, examine: Callable[[RuntimeSubject], Evidence]
) -> Evidence | None:
    """Evidence that can fail and can never pass; `None` if `error` is no such refusal."""
    graph = reference.job.artifact.graph if reference.job.artifact else None
    if plan.backend != "tensorrt" or graph is None or not isinstance(error, UnsupportedError):
        return None
    from parity.diagnose.blame.form import tensorrt_objections

    try:
        evidence = examine(RuntimeSubject(reference, replace(plan, backend="onnxruntime")))
    except ParityError:
        return None
    objections = tensorrt_objections(graph) if graph.precision in QUANTISED else []
    evidence.obstacles.insert(0, str(error) + (f". The file has {'; '.join(objections)}" if objections else ""))
    target = evidence.target
    target.backend, target.emulated, target.latency_ms = plan.backend, True, None
    target.notes.append("emulated: TensorRT does not build this file, so ONNX Runtime ran it instead")
    for finding in evidence.findings:
        finding.emulated = True
    return evidence
