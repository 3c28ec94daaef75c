"""Looking inside a target's network, and saying why it fails."""

from parity.backends.base import Engine
from parity.core.case import QUANTISED
from parity.core.results import Finding, StageResult, Target
from parity.diagnose.dumper import dump_layers
from parity.diagnose.engine.cached_scales import cache_findings
from parity.diagnose.engine.check import EngineCheck
from parity.diagnose.engine.shapes import ShapeCheck
from parity.diagnose.layers.findings import added_findings, layer_findings
from parity.diagnose.layers.table import LayerTable, compare_layers, inspected_layers
from parity.io.out import OutFolder
from parity.measure.evidence.layers import worst_others
from parity.models.binding import bind_inputs
from parity.models.reference import Reference
from parity.verdict.limits import export_problem

_DUMPED_LAYERS = 10


def examine_engine(
    reference: Reference, engine: Engine, check: EngineCheck, target: Target, out: OutFolder
) -> tuple[StageResult, list[Finding]]:
    """The engine stage's result and findings. Fills in `target`'s layers."""
    export = export_problem(reference)
    table = compare_layers(reference, engine) if engine.graph is not None and not export else None
    result = check.result(engine.precision)
    judged_as = table.precision if table else engine.precision
    if engine.loosest_precision != engine.precision and (judged_as == "tf32" or result.status == "fail"):
        result = check.result("tf32")
        if result.status == "pass":
            target.notes.append("its FP32 has the error of TF32, and was judged as TF32")
    findings = cache_findings(reference, result, target) + (layer_findings(target.name, table) if table else [])
    if export and (reference.job.artifact or target.backend == "torch"):
        target.notes.append(f"layers were not compared, because the reference does not export faithfully: {export}")
    elif export:
        findings.append(_export_finding(reference, target.name, export))
    explained = False
    if engine.precision in QUANTISED or (
        engine.precision in ("fp16", "bf16") and (findings or result.status == "fail")
    ):
        from parity.diagnose.engine.blame import EngineBlame  # It brings in PyTorch.

        blame = EngineBlame(reference, engine, check, target)
        if table and blame.graph and (corrected := table.shifts.corrections()):
            blame.graph = table.shifts.uncorrected(blame.graph)
            target.notes.append(f"other biases in {len(corrected)} of its layers were taken for bias correction")
        blame.screen(result)
        if result.status == "fail" or findings:
            proven = findings if result.status != "fail" else []  # Then they, and not its loss, are why it fails.
            findings, explained = blame.explain(findings, table)
            findings.sort(key=lambda finding: finding not in proven)
    if result.status == "fail" and not explained:
        findings += _runtime_findings(reference, engine, target)
        if table and not findings and engine.precision not in QUANTISED:
            findings = added_findings(target.name, table, result.summary)
        findings = findings or [Finding(target=target.name, stage="engine", message=result.summary)]
    if findings and result.status != "fail":
        result.status, result.summary = "fail", f"{findings[0].layer or 'the export'} is wrong; {result.summary}"
    if reference.case.shapes:
        findings = ShapeCheck(reference, engine, result).add_to(target, findings)
    if table:
        record_layers(reference, table, findings, target, out)
    elif engine.graph is None:
        target.layers = inspected_layers(reference, engine)
    return result, findings


def record_layers(
    reference: Reference, table: LayerTable, findings: list[Finding], target: Target, out: OutFolder, more: bool = True
) -> None:
    """Put the table in `target`, and dump the layers that the findings name; with `more`, the next worst too."""
    target.layers, target.coverage = table.layers, table.coverage
    named = {finding.layer for finding in findings}
    failing = [layer for layer in table.layers if layer.name in named] + [
        x for x in table.layers if x.wrong and x.name not in named
    ]
    suspects = failing[:_DUMPED_LAYERS]
    others = worst_others(table.layers, suspects) if more else []
    dump_layers(out, target.name, table, suspects, others, reference.case.dump_layers)
    for layer in table.layers:
        for stats in (layer.accumulated, layer.isolated):
            if stats and layer.name not in named:
                stats.channel_errors = []  # Most of a results file otherwise.


def _runtime_findings(reference: Reference, engine: Engine, target: Target) -> list[Finding]:
    """A fault of the runtime's own, which neither its layers nor replay show."""
    feeds = [bind_inputs(reference, engine.inputs, reference.feeds(sample)) for sample in reference.samples[:2]]
    own = engine.explain(feeds)
    return [Finding(target=target.name, stage="engine", message=own[0], fix=own[1])] if own else []


def _export_finding(reference: Reference, target: str, problem: str) -> Finding:
    module = next(iter(reference.module_pairs.unpaired), None)
    where = f"; the first module whose output it lacks is {module}" if module else ""
    return Finding(
        target=target,
        stage="engine",
        module=module,
        message=f"the exported graph already differs from PyTorch ({problem}){where}",
        fix="Look there for randomness, state or Python control flow, or try the other exporter or another opset.",
    )
