"""Why an engine that shows only its outputs has failed: the layer or the recipe that reproduces its error."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from parity.core.case import QUANTISED, Precision
from parity.core.errors import ParityError, one_line
from parity.core.progress import announce
from parity.core.results import Agreement, Finding
from parity.core.tensors import Tensors, all_finite, as_floats, to_numpy
from parity.core.words import plural
from parity.diagnose.infer import locate
from parity.diagnose.infer.network import Network, Patches, fitting
from parity.diagnose.infer.observed import Observed
from parity.diagnose.infer.overflow import nonfinite_overlap, overflow
from parity.diagnose.infer.precision import BY_CHANNEL, Rounding, precision_of
from parity.diagnose.infer.recipes import Recipes
from parity.diagnose.infer.rescaled import rescaled_outputs
from parity.diagnose.infer.trials import Suspect, Trials, explained
from parity.diagnose.stale import foreign_names
from parity.graph.convert import emulate_rounding, widen
from parity.graph.model import Graph
from parity.graph.replay.numbers import as_tensor
from parity.graph.session import Session
from parity.io.calibration_cache import CalibrationCache
from parity.models.reference import Reference

_LEAST_RECIPE = 0.5
_LEAST_GUESSED = 0.2
"""For ranges, which hang on the calibration inputs, where the engine is known to be quantised or is dead."""
_LEAST_HARM = 0.25
_LEAST_FILE = 0.5


@dataclass
class Explanation:
    precision: Precision | None = None
    """As declared, or else as far as the outputs show it."""
    findings: list[Finding] = field(default_factory=list)
    """Empty if nothing reproduces the error."""
    notes: list[str] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list, repr=False)
    """All that were confirmed, best first."""


def explain_outputs(
    reference: Reference,
    observations: Sequence[Observed],
    target: str,
    precision: Precision | None = None,
    graph: Graph | None = None,
    cache: CalibrationCache | None = None,
) -> Explanation:
    """`observations` come worst first; 4 to 8 are best. `graph` and `cache` are what the engine was built from."""
    told = Explanation(precision)
    try:
        announce("fitting faults to the engine's outputs")
        with fitting():
            _Inquiry(reference, observations, target, graph, cache, told).run()
    except ParityError as error:
        told.notes.append(f"no layer could be inferred from its outputs: {one_line(error)}")
    return told


@dataclass
class _Inquiry:
    reference: Reference
    observations: Sequence[Observed]
    target: str
    graph: Graph | None
    cache: CalibrationCache | None
    told: Explanation

    def run(self) -> None:
        told = self.told
        if self.cache and (stale := foreign_names(self.graph or self.reference.graph, self.cache, self.target)):
            if self.graph:
                told.findings.append(stale)
                return
            told.notes.append(f"{self.cache.path.name} names other tensors than the reference; give its file as --onnx")
            self.cache = None
        if self.cache or (self.graph and self.graph.precision in QUANTISED):
            told.precision = told.precision or ("int8" if self.cache or not self.graph else self.graph.precision)
        self.network = network = Network(
            self.graph if self.graph and self._is_twin(self.graph) else self.reference.graph
        )
        overflowing = None if told.precision in ("tf32", "bf16") else overflow(network, self.observations)
        if not all(all_finite(seen.outputs) for seen in self.observations):
            if overflowing and (share := nonfinite_overlap(network, self.observations, overflowing)) > 0.5:
                self._report(replace(overflowing, explained=share), overflowing.layers, "its NaN and infinite values")
            else:
                told.notes.append("no overflow in the reference's own values reproduces its NaN or infinite outputs")
        elif len(self.observations) < 2:
            told.notes.append("to infer the faulty layer from its outputs, give 2 inputs at least, and better 4")
        else:
            self._search(Trials(network, self.observations), overflowing)

    def _search(self, trials: Trials, overflowing: Suspect | None) -> None:
        told, recipes = self.told, Recipes(self.reference, trials)
        in_file = self._share_in_file(trials)
        rounding = self._rounding()
        quantised, found = told.precision in QUANTISED, []
        if told.precision in (None, "int8"):
            found = [trials.confirmed(suspect) for suspect in recipes.one_scale()]
        if quantised and rounding and rounding.by_channel:
            recipes.round_weights(rounding)
        if told.precision == "int8":
            recipes.allow_for_rounding()
        if told.precision in (None, "int8"):
            found += [trials.confirmed(trials.refined(suspect, 3)) for suspect in recipes.suspects(self.cache)]
        recipe = _best_recipe(found)
        rescaled = locate.by_promise(map(trials.confirmed, rescaled_outputs(trials)))[:1]
        known = [*rescaled, *([recipe] if recipe and recipe.kind != "cache" else [])]
        ranked = locate.rank_layers(trials, max((suspect.explained for suspect in known), default=0))
        ranked = locate.by_promise([*ranked, *([trials.confirmed(overflowing)] if overflowing else [])])
        told.suspects = locate.by_promise([*found, *ranked, *rescaled])
        located = locate.decide(self.network, [s for s in ranked if not self._is_dead or s.explained >= locate.CERTAIN])
        recipe = recipe if recipe and self._convinces(trials, recipe) else None
        if rescaled and self._is_after_the_layers(rescaled[0], located, recipe):
            self._report(rescaled[0], (), self._basis(trials, rescaled[0]))
        elif located and not (recipe and _outweighs(recipe, located.suspect)):
            self._report(located.suspect, located.span, self._basis(trials, located.suspect))
        elif recipe and (self._is_dead or not ranked or _outweighs(recipe, ranked[0])):
            told.precision = "int8"
            self._report(recipe, (), self._basis(trials, recipe), self._losses(trials, recipes.sound()))
        elif in_file >= _LEAST_FILE:
            fix = "Give the ONNX file in place of the engine: its layers can be compared one by one."
            suspect = Suspect("unknown", "file", (), lambda _: {}, lambda _: "its ONNX file is wrong too", fix)
            self._report(replace(suspect, explained=in_file), (), "its error")
        else:
            told.notes.append(self._nothing(trials, recipes))

    def _is_after_the_layers(self, rescaled: Suspect, located: locate.Located | None, recipe: Suspect | None) -> bool:
        """It wins a tie, unless the layer is the last one and so does the very same thing."""
        if rescaled.explained_there < _LEAST_RECIPE or (recipe and recipe.explained > rescaled.explained / 2):
            return False
        if located is None:
            return rescaled.explained_there >= locate.MOST
        last = self.network.depths[located.span[0]] == 0
        return rescaled.explained > located.suspect.explained + (0.002 if last else -0.05)

    def _convinces(self, trials: Trials, recipe: Suspect) -> bool:
        """It reproduces the error, and the harm too."""
        guessed = self._is_dead or (self.told.precision in QUANTISED and recipe.cause == "clipping")
        if recipe.explained < (_LEAST_GUESSED if guessed else _LEAST_RECIPE):
            return False
        loss, own = self._losses(trials, recipe.patches(recipe.value))
        return own >= _LEAST_HARM * loss

    @property
    def _is_dead(self) -> bool:
        """Its outputs are the same for all inputs. Any layer can be made to imitate a part of that."""
        first, *others = (seen.outputs.values() for seen in self.observations)
        return all(all(map(np.array_equal, first, other)) for other in others)

    def _is_twin(self, graph: Graph) -> bool:
        """Whether it is a float graph that computes what the reference does. Then its nodes are the ones to name."""
        if graph.precision in QUANTISED or not (outputs := self._file_outputs(graph, self.observations[:1], False)):
            return False
        wanted = self.reference.outputs(self.observations[0].feeds).values()
        limit = 1e-4 if graph.precision == "fp32" else 3e-3
        pairs = zip(wanted, outputs[0].values(), strict=True)
        return all(np.linalg.norm(got - exact) <= limit * np.linalg.norm(exact) for exact, got in pairs)

    def _file_outputs(self, graph: Graph, observations: Sequence[Observed], rounded: bool = True) -> list[Tensors]:
        """Empty unless it takes and gives what the reference does."""
        try:
            graph = emulate_rounding(graph) if rounded else widen(graph)
            session = Session(graph, literal=True)
            outputs = [as_floats(session.run(graph.named(seen.feeds))) for seen in observations]
        except ParityError:
            return []
        shapes = ([array.shape for array in side.values()] for side in (outputs[0], observations[0].outputs))
        return outputs if next(shapes) == next(shapes) else []

    def _share_in_file(self, trials: Trials) -> float:
        """How much of the engine's error its ONNX file has too."""
        if self.graph is None:
            return 0.0
        if not (outputs := self._file_outputs(self.graph, [trial.residual.observed for trial in trials.all])):
            self.told.notes.append("its ONNX file does not run on the reference's inputs, or has other outputs")
            return 0.0
        device = self.network.replay.device
        pairs = zip(trials.all, outputs, strict=True)
        vectors = [trial.residual.vector([as_tensor(x).to(device) for x in own.values()]) for trial, own in pairs]
        share = explained(trials.all, vectors)
        where = "the fault is in that file, not in the build" if share >= _LEAST_FILE else "the build adds the rest"
        self.told.notes.append(f"its ONNX file, run as written, reproduces {max(share, 0):.0%} of its error: {where}")
        return share

    def _rounding(self) -> Rounding | None:
        told = self.told
        if told.precision is None and (found := precision_of(self.network, self.observations[:2])):
            told.precision = found.precision
            told.notes.append(found.note)
            return found.rounding
        return BY_CHANNEL if told.precision == "int8" else None

    def _losses(self, trials: Trials, patches: Patches) -> tuple[float, float]:
        """How far the results are from the reference's: the engine's, and with `patches` instead."""
        pipeline, totals = self.reference.pipeline, [Agreement(), Agreement()]
        for trial in trials.all:
            seen = trial.residual.observed
            right = pipeline.trace(seen.sample, seen.feeds, self.reference.outputs(seen.feeds))
            emulated = dict(zip(seen.outputs, map(to_numpy, self.network.rerun(trial.tensors, patches)), strict=True))
            for side, outputs in enumerate((as_floats(seen.outputs), emulated)):
                totals[side] += pipeline.agreement(right, pipeline.trace(seen.sample, seen.feeds, outputs))
        return totals[0].loss, totals[1].loss

    def _basis(self, trials: Trials, suspect: Suspect) -> str:
        where = " in the outputs that this changes" if suspect.reach < 0.9 else ""
        return f"its error{where}, on {plural(len(trials.confirming), 'input')} that the fit did not use"

    def _nothing(self, trials: Trials, recipes: Recipes) -> str:
        note = "no single layer or recipe that was tried reproduces its error"
        if self.told.suspects and (best := self.told.suspects[0]).explained_there >= locate.LEAST_FITTED:
            return f"{note} clearly: faults in several places explain about {best.explained_there:.0%} of it"
        if self.told.precision != "int8":
            return note
        loss, sound = self._losses(trials, recipes.sound())
        return (
            f"{note}, and it shows no clipping by calibration; its {self.reference.pipeline.unit} differ by {loss:.1%} "
            f"on these inputs, and by {sound:.1%} in an emulation of min-max calibration"
        )

    def _report(
        self, suspect: Suspect, span: Sequence[str], basis: str, losses: tuple[float, float] | None = None
    ) -> None:
        graph, share = self.network.graph, min(suspect.explained_there, 1)
        layer = span[0] if span else None
        message = (
            f"{suspect.words(suspect.value)}. Made again in the reference, that reproduces {share:.0%} of {basis}."
        )
        if others := [name for name in span if name not in suspect.layers]:
            message += f" The outputs cannot tell it from {', '.join(others)}."
        evidence: dict[str, object] = {"explained": round(share, 4)}
        evidence |= {"span": list(span)} if span else {"recipe": suspect.kind}
        if losses:
            message += (
                f" On these inputs its {self.reference.pipeline.unit} differ by {losses[0]:.1%}; with min-max ranges, "
                f"weights by channel and a float head they would differ by {losses[1]:.1%} (emulated)."
            )
            evidence |= {"loss": losses[0], "loss_after_fix": losses[1]}
        own = layer is not None and self.network.source is self.reference.graph
        module = self.reference.module_pairs.owners.get(graph.by_name[layer].output[0]) if own and layer else None
        self.told.findings.append(
            Finding(
                target=self.target,
                stage="engine",
                layer=layer,
                module=module,
                cause=suspect.cause,
                message=message,
                fix=suspect.fix,
                inferred=True,
                evidence=evidence,
            )
        )


def _best_recipe(recipes: Sequence[Suspect]) -> Suspect | None:
    """The cache's own ranges reproduce any recipe that wrote them, and the recipe says more."""
    return max(recipes, key=lambda one: one.explained * (0.7 if one.kind == "cache" else 1), default=None)


def _outweighs(recipe: Suspect, fault: Suspect) -> bool:
    """A fit by channel takes up some of any recipe's error, and one range of the cache may be all that is wrong."""
    handicap = 0.75 if recipe.kind == "cache" else 1.25 if fault.kind == "channels" else 1
    return recipe.explained * handicap > fault.explained
