"""Blame within a run: when it is called, on which images, and how its findings join the others."""

from functools import cached_property, partial

from parity.backends.base import Engine
from parity.core import cache
from parity.core.case import QUANTISED
from parity.core.devices import best_device
from parity.core.errors import ParityError
from parity.core.results import Agreement, Finding, StageResult, Target
from parity.diagnose.blame import Ablation, Blame, blame_on
from parity.diagnose.blame.form import tensorrt_objections, wrong_axes
from parity.diagnose.blame.screen import screen
from parity.diagnose.blame.search import MATERIAL
from parity.diagnose.engine.check import EngineCheck
from parity.diagnose.layers.table import LayerTable
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.models.binding import bind_inputs, bind_outputs
from parity.models.reference import Reference
from parity.verdict.chance import far_worse
from parity.verdict.limits import expected_error

IMAGES = 8
"""Blame's time grows with its images, and more rarely change its answer."""


class EngineBlame:
    def __init__(self, reference: Reference, engine: Engine, check: EngineCheck, target: Target) -> None:
        self.reference, self.engine, self.check, self.target = reference, engine, check, target
        self._ablations: dict[tuple[int, ...], Ablation] = {}

    @cached_property
    def graph(self) -> Graph | None:
        """The target with its precision written out. Where the runtime chose it, a half type can still be emulated."""
        graph, precision = self.engine.graph, self.engine.precision
        if graph is not None and graph.precision != "fp32":
            return graph
        if precision == "fp16" or precision == "bf16":
            return to_float_type(graph or self.reference.graph, precision)
        return None

    def screen(self, result: StageResult) -> None:
        """Fail a quantised target that is within its limits but has a scale that provably does harm."""
        if self.graph is None or self.graph.precision not in QUANTISED:
            return
        self._note_form(self.graph)
        if result.status != "pass" or self.check.agreement.loss < MATERIAL:
            return
        # The worst images would be the ones that calibration never saw the like of, and would make any model clip.
        chosen = tuple(self._with_results[:IMAGES])
        code = cache.code(type(self.reference.pipeline).__module__)
        key = self.graph.digest, self.reference.samples_key, chosen, code
        try:
            problem, note = self.reference.remember(
                "screen", tuple[str | None, str | None], lambda: screen(self._ablation(chosen)), *key
            )
            self.target.notes += [note] if note else []
            healthy = expected_error(self.reference, self.graph.precision).agreement.loss
            if not problem and self.check.agreement.loss > healthy + 2 * MATERIAL and not self._reproduced(chosen):
                problem = "the runtime does far worse than its graph replayed"
        except ParityError as error:
            self.target.notes.append(f"its scales were not checked: {error}")
            return
        if problem:
            result.status, result.summary = "fail", f"{problem}; {result.summary}"
            self._chosen = chosen

    def explain(self, others: list[Finding], table: LayerTable | None) -> tuple[list[Finding], bool]:
        """`others` with blame's findings among them, and whether the precision accounts for the whole failure."""
        overflow = any(finding.cause == "fp16-overflow" for finding in others)
        if self.graph is None or (others and self.graph.precision not in QUANTISED and not overflow):
            return others, False
        try:
            reproduced = self._reproduced(self._chosen)
            found = blame_on(self._ablation(self._chosen), failed=reproduced and not others)
        except ParityError as error:
            self.target.notes.append(f"blame could not run: {error}")
            return others, False
        self.target.notes += found.notes
        ours = self._label(found, table)
        if not reproduced:  # Then a layer that is merely sensitive is not why it failed.
            ours = [finding for finding in ours if finding.layer and finding.evidence["symptom"]]
            if self.graph.precision in QUANTISED:
                self.target.notes.append(f"replayed as written it loses {found.loss:.0%}, and the runtime does worse")
                ours += self._misread_scales()
        layers = {layer for finding in ours for layer in finding.evidence.get("layers", ())}
        overflow = any(finding.cause == "fp16-overflow" for finding in ours)
        others = [f for f in others if f.layer not in layers and not (overflow and f.cause == "fp16-overflow")]
        explained = reproduced and found.float_loss < found.loss / 2
        stale = any(finding.cause == "stale-calibration" for finding in others)
        return ours + others if explained and not stale else others + ours, explained and bool(ours)

    def _reproduced(self, chosen: tuple[int, ...]) -> bool:
        """Whether the replay loses as much as the runtime did."""
        ablation = self._ablation(chosen)
        (replayed,) = ablation.evaluate([ablation.without()])
        real = sum((self.check.agreements[index] for index in chosen), Agreement())
        if not self.check.distortions:
            return real.loss > self.check.loss_limit and replayed.loss > real.loss / 2
        distortion = sum(self.check.distortions[index] for index in chosen)
        close = replayed.loss >= min(0.9 * real.loss, real.loss - 2 * MATERIAL)
        return close or not far_worse(distortion, replayed.distortion, replayed.images)

    def _label(self, found: Blame, table: LayerTable | None) -> list[Finding]:
        layers = {layer.name: layer for layer in reversed(table.layers)} if table else {}
        for name, layer in layers.items():
            layer.impact = found.impact.get(name)
        owners = self.reference.module_pairs.owners
        for finding in found.findings:
            finding.target = self.target.name
            if finding.layer:
                pairs = table.pairs.values() if table else ()
                twin = next((pair.reference for pair in pairs if pair.node == finding.layer), finding.layer)
                row = layers.get(finding.layer)
                finding.module = owners.get(twin or "") or (row.module if row else None)
        return found.findings

    def _misread_scales(self) -> list[Finding]:
        """Scales that mean one thing as written and another to an integer kernel."""
        assert self.graph is not None
        fix = "Quantise the weights again, with one scale for each output channel."
        return [
            Finding(target=self.target.name, stage="engine", layer=layer, cause="weights", message=text, fix=fix)
            for layer, text in list(wrong_axes(self.graph).items())[:3]
        ]

    def _note_form(self, graph: Graph) -> None:
        if axes := wrong_axes(graph):
            layer, text = next(iter(axes.items()))
            self.target.notes.append(f"{layer}: {text}" + (f" (and {len(axes) - 1} more)" if len(axes) > 1 else ""))
        artifact = self.reference.job.artifact
        if artifact and artifact.graph and (objections := tensorrt_objections(artifact.graph)):
            self.target.notes.append(f"TensorRT would reject this file: {'; '.join(objections)}")

    @cached_property
    def _with_results(self) -> list[int]:
        return [index for index, agreement in enumerate(self.check.agreements) if agreement.weight]

    @cached_property
    def _chosen(self) -> tuple[int, ...]:
        """The worst images, which show the fault, and as many ordinary ones."""
        images = self.check.agreements
        worst = sorted(range(len(images)), key=lambda index: -images[index].cost)[: IMAGES // 2]
        return tuple(sorted(list(dict.fromkeys([*worst, *self._with_results]))[:IMAGES]))

    def _ablation(self, chosen: tuple[int, ...]) -> Ablation:
        if chosen not in self._ablations:
            reference, graph = self.reference, self.graph
            assert graph is not None
            cases = [(sample, reference.trace(sample)) for sample in (reference.samples[index] for index in chosen)]
            binding = partial(bind_inputs, reference, graph.inputs), partial(bind_outputs, reference)
            self._ablations[chosen] = Ablation(
                reference.graph, graph, reference.pipeline, cases, best_device(), *binding
            )
        return self._ablations[chosen]
