"""Looking inside a target's network, and saying why it fails."""

from collections.abc import Sequence
from functools import partial

from parity.core.case import QUANTISED
from parity.core.errors import ParityError
from parity.core.results import Finding, Target
from parity.diagnose.checks.outputs import OutputsCheck
from parity.diagnose.dumper import Dumper
from parity.diagnose.engine.cached_scales import cache_findings
from parity.diagnose.engine.class_names import class_name_findings
from parity.diagnose.engine.export import export_finding, export_problem
from parity.diagnose.engine.shapes import ShapeCheck
from parity.diagnose.engine.slots import slot_findings
from parity.diagnose.layers.findings import added_findings, layer_findings
from parity.diagnose.layers.fused import fusion_notes
from parity.diagnose.layers.table import LayerTable, compare_layers, inspected_layers, layered, record_layers
from parity.execute.subject import RuntimeSubject
from parity.models.reference import Reference
from parity.verdict.evidence import StageEvidence
from parity.verdict.limits import FLOOR

_LAYER_INPUTS, _LAYER_INPUTS_IF_OFF = 1, 4
"""A wrong layer is wrong on any input that reaches it, and the input with the largest error is likeliest to."""


class EngineDiagnosis:
    """`stage` is what the outputs have shown. Only the screening of its scales can add a problem to it."""

    def __init__(
        self, reference: Reference, subject: RuntimeSubject, check: OutputsCheck, stage: StageEvidence, target: Target
    ) -> None:
        self.reference, self.subject, self.check, self.stage, self.target = reference, subject, check, stage, target
        self.engine = subject.engine

    def findings(self, dumper: Dumper, screening: bool, fix: str = "") -> list[Finding]:
        """Fills in the target's layers too. `fix` is for a problem that nothing explains."""
        reference, target, stage = self.reference, self.target, self.stage
        table, findings = (None, []) if reference.case.no_layers else self._layers()
        findings = cache_findings(reference, bool(stage.problem), target) + findings
        if self.subject.source.deployed or self.subject.source.native_file:
            named = {finding.cause for finding in findings}
            slots = [] if reference.case.shapes else slot_findings(reference, self.subject, target)
            findings += [finding for finding in slots if finding.cause not in named]
        explained = any(finding.cause == "batch-slot" for finding in findings)
        if not explained and not reference.case.no_layers:
            findings, explained = self._blame(findings, table, screening)
        if stage.problem and not explained:
            if own := self._runtime_findings():  # It accounts for the layers that nothing else does.
                findings = [*own, *(finding for finding in findings if finding.cause != "unknown")]
            if table and not findings and self.engine.precision not in QUANTISED:
                findings = added_findings(target.name, table, stage.problem)
            findings = findings or self._from_outputs(fix)
        if reference.case.shapes or reference.job.artifact:
            findings = ShapeCheck(reference, self.engine, stage.isolated, self.subject.adapter).add_to(target, findings)
        if table:
            record_layers(table, findings, target, dumper, more=bool(findings) or table.precision != "fp32")
        elif self.engine.graph is None:
            target.layers = inspected_layers(reference, self.engine)
        return findings + class_name_findings(reference, target)

    def _layers(self) -> tuple[LayerTable | None, list[Finding]]:
        reference, name = self.reference, self.target.name
        if self.engine.graph is None and not self.engine.layer_names():
            return None, []
        ours = self.subject.backend.runs_onnx and not reference.job.artifact and self.engine.graph is not None
        try:
            export = export_problem(reference)
        except ParityError as error:
            export = str(error)
        if export and ours:
            return None, [export_finding(reference, name, export)]
        if export:
            self.target.notes.append(
                f"layers were not compared, because the reference does not export faithfully: {export}"
            )
            return None, []
        count = _LAYER_INPUTS_IF_OFF if self.stage.problem else _LAYER_INPUTS
        chosen = (
            reference if reference.case.dump_layers else reference.variant(reference.samples.only(self._worst(count)))
        )
        compare = partial(compare_layers, chosen, layered(self.subject), adapter=self.subject.adapter)
        # Isolating needs PyTorch, and shows nothing where no error has accumulated.
        two_graphs = reference.weights.graph and reference.job.artifact
        exact = (self.engine.precision, self.engine.device) == ("fp32", "cpu") and not self.stage.problem
        table = compare(isolate=False) if two_graphs and exact else None
        if table is None or any(x.wrong or not x.error <= FLOOR["fp32"] / 2 for x in table.layers):
            table = compare()
        self.target.notes += fusion_notes(table)
        return table, layer_findings(name, table)

    def _worst(self, count: int) -> Sequence[str]:
        """By error, among the inputs that have results."""
        agreements = self.check.agreements
        return sorted(agreements, key=lambda name: (not agreements[name].weight, -self.check.error(name)))[:count]

    def _blame(self, findings: list[Finding], table: LayerTable | None, screening: bool) -> tuple[list[Finding], bool]:
        precision, stage = self.engine.precision, self.stage
        if precision not in QUANTISED and not (precision in ("fp16", "bf16") and (findings or stage.problem)):
            return findings, False
        from parity.diagnose.engine.blame import EngineBlame  # It brings in PyTorch.

        blame = EngineBlame(self.reference, self.subject, self.check, self.target)
        blame.note_form()
        if table and blame.graph and (corrected := table.shifts.corrections()):
            blame.graph = table.shifts.uncorrected(blame.graph)
            self.target.notes.append(f"{len(corrected)} of its biases have bias correction, which is no fault")
        stage.problem = stage.problem or (blame.screen(table) if screening else "")
        if not stage.problem and not findings:
            if screening:
                blame.note_costliest(table)
            return findings, False
        proven = [] if stage.problem else findings  # Then they, and not its drop, are why it fails.
        findings, explained = blame.explain(findings, table)
        return sorted(findings, key=lambda finding: finding not in proven), explained

    def _runtime_findings(self) -> list[Finding]:
        """A fault of the runtime's own, which neither its layers nor replay show."""
        first = self.reference.pipeline.before.name
        fault = self.engine.explain([self.subject.adapter.inputs([x.given[first]]) for x in self.check.inspected[:2]])
        return [Finding(target=self.target.name, stage="engine", **fault._asdict())] if fault else []

    def _from_outputs(self, fix: str) -> list[Finding]:
        if not fix and self.engine.graph is not None:
            coarse = self.engine.precision != "fp32"
            fix = (
                "Run `parity repair`, or deploy at a higher precision."
                if coarse
                else "Compare its dumps with `parity diff`, to find the first tensor that differs."
            )
        return self.check.findings(self.target.name, self.stage.problem, fix)
