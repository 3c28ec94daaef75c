"""`parity layers`: the layer table with no other stage, and with no PyTorch unless it is needed."""

from dataclasses import replace
from functools import partial

from parity.commands.session import Run
from parity.commands.target import Outcome, open_target
from parity.core.case import Precision
from parity.core.errors import InputError, UnsupportedError
from parity.core.results import Finding, Results, StageResult
from parity.core.stats import Stats
from parity.diagnose.engine.findings import record_layers
from parity.diagnose.layers.findings import layer_findings
from parity.diagnose.layers.table import compare_layers
from parity.execute.plan import TargetPlan
from parity.io.out import OutFolder
from parity.models.job import Job
from parity.models.reference import Reference
from parity.models.source import ModelSource
from parity.verdict.limits import MARGIN, expected_error, finite_error

GROSS_ERROR: dict[Precision, float] = {"fp32": 1e-3, "tf32": 0.05, "fp16": 0.05, "bf16": 0.2, "int8": 0.4, "fp8": 0.4}
"""No results are compared here, so an output fails only past a relative error that no healthy model has."""


class LayersRun(Run):
    def __init__(self, job: Job, isolate: bool = True, guarded: bool = False) -> None:
        if not job.case.backend and not job.artifact:
            job = replace(job, options=job.options | {"backend": "onnxruntime"})
        super().__init__(job, partial(check_layers, isolate=isolate), guarded)

    def describe(self) -> Results:
        """A pass must not seem to cover what was never looked at. A case file may serve other commands too."""
        case = self.job.case
        if "dumps" in self.job.options:
            raise InputError("`parity layers` reads no --dumps; use `parity run` or `parity diff`")
        results = super().describe()
        if unused := [key for key in ("dumps", "candidates", "labels", "baseline") if getattr(case, key)]:
            results.notes.append(f"not used: {', '.join(unused)}; `parity run` checks those")
        return results


def check_layers(reference: Reference, plan: TargetPlan, out: OutFolder, isolate: bool) -> Outcome:
    reference.weights.require_as_fine_as(ModelSource(reference).deployed)
    _, engine, target = open_target(reference, plan)
    if engine.graph is None:
        raise UnsupportedError("its layers cannot be read")
    table = compare_layers(reference, engine, isolate)
    findings = layer_findings(plan.name, table)
    limits = _limits(reference, table.parts, engine.loosest_precision, explained=bool(findings))
    part, stats = max(table.parts.items(), key=lambda entry: entry[1].relative_error / limits[entry[0]])
    limit = limits[part]
    summary = f"error in {part} is {stats.relative_error:.2g} of the signal (limit {limit:.2g})"
    if not findings and stats.relative_error > limit:
        findings = [Finding(target=plan.name, stage="engine", message=summary, fix="`parity run` looks for the cause.")]
    target.status = "fail" if findings else "pass" if table.layers else "error"
    target.reason = "" if table.layers else "no layer could be paired with the reference's"
    target.stages = [
        StageResult(name="engine", status=target.status, summary=summary, isolated=table.parts, limits=limits)
    ]
    target.notes += [*engine.notes, f"only tensors were compared; `parity run` judges the {reference.pipeline.unit}"]
    record_layers(reference, table, findings, target, out, more=bool(findings))
    return Outcome(target, findings)


def _limits(reference: Reference, parts: dict[str, Stats], precision: Precision, explained: bool) -> dict[str, float]:
    """Some networks amplify any rounding. Emulating it takes a while, so that is done only before a bare failure."""
    gross, most = GROSS_ERROR[precision], max(GROSS_ERROR.values())
    if explained or not gross < max(stats.relative_error for stats in parts.values()) <= most:
        return dict.fromkeys(parts, gross)
    healthy = expected_error(reference, precision).parts
    return {name: min(max(gross, MARGIN * finite_error(healthy.get(name))), most) for name in parts}
