"""Blame within a run: when it is called, on which images, and how its findings join the others."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from parity.accuracy.estimate import Estimator
from parity.core import cache
from parity.core.case import QUANTISED
from parity.core.devices import best_device
from parity.core.errors import ParityError
from parity.core.results import Agreement, Finding, Target
from parity.diagnose.blame import Ablation, Blame, blame_on, survey
from parity.diagnose.blame.costliest import costliest
from parity.diagnose.blame.form import tensorrt_objections, wrong_axes
from parity.diagnose.blame.screen import screen
from parity.diagnose.blame.search import MATERIAL, USUAL
from parity.diagnose.blame.survey import impacts
from parity.diagnose.checks.outputs import OutputsCheck
from parity.diagnose.layers.findings import module_in_name
from parity.diagnose.layers.table import LayerTable
from parity.execute.subject import RuntimeSubject
from parity.graph.adapted import adapted
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.graph.replay.numbers import as_tensor
from parity.models.reference import Reference
from parity.stages.tasks import LabelPipeline
from parity.verdict.chance import far_worse

IMAGES = 8
"""Blame's time grows with its images, and more rarely change its answer."""


class EngineBlame:
    def __init__(self, reference: Reference, subject: RuntimeSubject, check: OutputsCheck, target: Target) -> None:
        self.reference, self.subject, self.check, self.target = reference, subject, check, target
        self.engine = subject.engine
        self._ablations: dict[tuple[str, ...], Ablation] = {}

    @cached_property
    def graph(self) -> Graph | None:
        """The target with its precision written out. Where the runtime chose it, a half type can still be emulated."""
        graph, precision = self.engine.graph, self.engine.precision
        if graph is not None and graph.precision != "fp32":
            return graph
        if precision == "fp16" or precision == "bf16":
            return to_float_type(graph or self.reference.graph, precision)
        return None

    def screen(self, table: LayerTable | None) -> str:
        """For a quantised target that is within its limits: a scale that provably does harm, if it has one."""
        if self.graph is None or self.graph.precision not in QUANTISED or self.check.agreement.loss < MATERIAL:
            return ""
        # The worst images would be the ones that calibration never saw the like of, and would make any model clip.
        chosen, reference = self._worst_first(self._with_results[:IMAGES]), self.reference
        inputs = reference.variant(reference.samples.only(chosen)).samples_key
        changed = bool(table and adapted(list(table.pairs.values())))
        key = self.graph.digest, inputs, changed, cache.code(type(reference.pipeline).__module__)
        try:
            problem, note = reference.remember(
                "screen", tuple[str | None, str | None], lambda: screen(self._ablation(chosen), changed), *key
            )
        except ParityError as error:
            self.target.notes.append(f"its scales were not checked: {error}")
            return ""
        self.target.notes += [note] if note else []
        if problem:
            self._chosen = chosen
        return problem or ""

    def note_costliest(self, table: LayerTable | None) -> None:
        """For a quantised model that changes labels or tokens, though not too many."""
        changed = isinstance(self.reference.pipeline, LabelPipeline) and self.check.agreement.counts.get("reclassified")
        if changed and self.graph is not None and self.graph.precision in QUANTISED:
            with suppress(ParityError):  # `screen` has said so.
                readings = survey(ablation := self._ablation(self._chosen))
                self.target.notes += (costliest(ablation, readings) or ())[1:]
                self._label(Blame([], impacts(readings), [], 0, 0), table)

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
                self.target.notes.append(
                    f"the runtime adds error of its own: emulated as written, the file differs by only {found.loss:.0%}"
                )
                ours += self._misread_scales()
        layers = {layer for finding in ours for layer in finding.evidence.get("layers", ())}
        overflow = any(finding.cause == "fp16-overflow" for finding in ours)
        others = [f for f in others if f.layer not in layers and not (overflow and f.cause == "fp16-overflow")]
        explained = reproduced and found.float_loss < found.loss / 2
        if self.graph.precision in QUANTISED and any(finding.evidence.get("symptom") for finding in ours):
            # Behind a wrong scale, a runtime's sound layers can be off too. A fault there shows after the fix.
            others = [finding for finding in others if finding.cause != "unknown"]
        stale = any(finding.cause == "stale-calibration" for finding in others)
        return ours + others if explained and not stale else others + ours, explained and bool(ours)

    def _reproduced(self, chosen: tuple[str, ...]) -> bool:
        """Whether the replay loses as much as the runtime did."""
        ablation, pipeline = self._ablation(chosen), self.reference.pipeline
        quantised = self.engine.precision in QUANTISED
        for _ in ablation.rounds():  # The worst inputs are enough to say yes.
            (replayed,) = ablation.evaluate([ablation.without()], with_drop=True)
            real = sum((self.check.agreements[name] for name in chosen[: ablation.used]), Agreement())
            if quantised and replayed.loss >= min(0.9 * real.loss, real.loss - 2 * MATERIAL):
                return True
        if not quantised:
            return real.loss > USUAL["int8"] and replayed.loss > real.loss / 2
        sides = ((t["engine"], self.subject.network.run([t[pipeline.before.name]])[0]) for _, t in ablation.cases)
        distortion = sum(float(pipeline.distortion(*([*map(as_tensor, x.values())] for x in pair))) for pair in sides)
        return not far_worse(distortion, replayed.distortion, replayed.images)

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
                finding.module = (
                    owners.get(twin or "") or (row.module if row else None) or module_in_name(finding.layer)
                )
        return found.findings

    def _misread_scales(self) -> list[Finding]:
        """Scales that mean one thing as written and another to an integer kernel."""
        assert self.graph is not None
        fix = "Quantise the weights again, with one scale for each output channel."
        return [
            Finding(target=self.target.name, stage="engine", layer=layer, cause="weights", message=text, fix=fix)
            for layer, text in list(wrong_axes(self.graph).items())[:3]
        ]

    def note_form(self) -> None:
        if (graph := self.graph) is None or graph.precision not in QUANTISED:
            return
        if axes := wrong_axes(graph):
            layer, text = next(iter(axes.items()))
            self.target.notes.append(f"{layer}: {text}" + (f" (and {len(axes) - 1} more)" if len(axes) > 1 else ""))
        artifact = self.reference.job.artifact
        in_play = "tensorrt" in (name.lower() for name in self.reference.case.backend)
        if in_play and artifact and artifact.graph and (objections := tensorrt_objections(artifact.graph)):
            self.target.notes.append(f"TensorRT would reject this file: {'; '.join(objections)}")

    @cached_property
    def _with_results(self) -> list[str]:
        return [name for name, agreement in self.check.agreements.items() if agreement.weight]

    @cached_property
    def _chosen(self) -> tuple[str, ...]:
        """The worst images, which show the fault, and then as many ordinary ones."""
        worst = self._worst_first(self.check.agreements)[: IMAGES // 2]
        return self._worst_first(list(dict.fromkeys([*worst, *self._with_results]))[:IMAGES])

    def _worst_first(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=lambda name: -self.check.agreements[name].cost))

    def _ablation(self, chosen: tuple[str, ...]) -> Ablation:
        if chosen not in self._ablations:
            reference, graph, adapter = self.reference, self.graph, self.subject.adapter
            assert graph is not None
            traces = ((sample, reference.trace(sample)) for sample in reference.samples.only(chosen))
            cases = [(sample, trace | {"engine": adapter.comparable(trace["engine"])}) for sample, trace in traces]
            self._ablations[chosen] = Ablation(
                reference.graph,
                graph,
                reference.pipeline,
                cases,
                best_device(),
                lambda feeds: adapter.inputs([feeds], graph.inputs),
                adapter.outputs,
                estimator=Estimator(reference),
            )
        return self._ablations[chosen]
