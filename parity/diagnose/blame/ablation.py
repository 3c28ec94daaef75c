"""Interventions: the target replayed with chosen sites switched off, and what that does to the final results."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from parity.core.progress import track
from parity.core.results import Agreement
from parity.core.tensors import Sample, Tensors, Trace, to_numpy
from parity.diagnose.blame.sites import Hook, Mode, Site, State, activation_sites, rounding_sites
from parity.diagnose.blame.weights import misfit, weight_sites
from parity.graph.convert import widen
from parity.graph.lower import to_qdq
from parity.graph.model import Graph
from parity.graph.quantisers import quantisers, without_activation_quantisers
from parity.graph.replay import Function, Replay, Visit
from parity.graph.replay.numbers import as_tensor
from parity.stages.base import Pipeline


@dataclass
class Score:
    """How far one state's results are from the reference's."""

    images: list[Agreement] = field(default_factory=list)
    distortion: float = 0.0

    @property
    def agreement(self) -> Agreement:
        return sum(self.images, Agreement())

    @property
    def loss(self) -> float:
        return self.agreement.loss


class Ablation:
    """The target as a float graph plus `sites`. Switching them all on gives the target again."""

    def __init__(
        self,
        reference: Graph,
        target: Graph,
        pipeline: Pipeline,
        cases: Sequence[tuple[Sample, Trace]],
        device: str = "cpu",
        bind_inputs: Callable[[Tensors], Tensors] | None = None,
        bind_outputs: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
    ) -> None:
        """Inputs and outputs go by position, unless the target lays them out in its own way and is given bindings."""
        self.bind_outputs = bind_outputs
        self.graph, self.pipeline = to_qdq(target), pipeline
        self.cases = [(sample, pipeline.finish(sample, trace)) for sample, trace in cases]
        self.replay = replay = Replay(widen(without_activation_quantisers(self.graph, reference)), device)
        weights, self.unpaired = weight_sites(self.graph, replay, to_qdq(reference))
        # Codes that no Q node makes, such as rows of a stored embedding table, stay as they are too.
        self.unpaired += [q.codes for q in quantisers(replay.graph) if q.activation]
        sites = [*activation_sites(self.graph, replay.device), *rounding_sites(self.graph)]
        order = {name: index for index, name in enumerate(self.graph.by_name)}
        sites = [site for site in sites if all(name in replay.graph.producer for name in site.hooks)]
        self.sites = sorted([*weights, *sites], key=lambda site: order.get(site.layer, 0))
        names = [spec.name for spec in replay.graph.inputs]
        bind = bind_inputs or (lambda feeds: dict(zip(names, feeds.values(), strict=True)))
        self.feeds = [replay.inputs(bind(trace[pipeline.before.name])) for _, trace in self.cases]
        if replay.device.type == "cpu":  # Its convolutions and pooling are faster with channels last.
            self.feeds = [{name: _channels_last(x) for name, x in feeds.items()} for feeds in self.feeds]
        self.expected = [[as_tensor(a).to(device) for a in t["engine"].values()] for _, t in self.cases]
        self._scores: dict[frozenset[Any], Score] = {}
        self._keep_rescaled_weights()

    def _keep_rescaled_weights(self) -> None:
        """Weights far from the reference's may be meant: equalisation moves a factor from one layer to the next."""
        if moved := {site for site in self.sites if site.weights and misfit(site)}:
            undone, kept = self.evaluate([{}, dict.fromkeys(moved, "both")])
            if kept.distortion < undone.distortion:
                self.sites = [site for site in self.sites if site not in moved]
                self.unpaired += [site.layer for site in moved]
                self._scores.clear()

    def without(self, sites: Iterable[Site] = ()) -> State:
        """The target with these sites undone."""
        undone = set(sites)
        return {site: "both" for site in self.sites if site not in undone}

    def evaluate(self, states: Sequence[State]) -> list[Score]:
        """Score each state. The others restart from the first one's activations, so put the common one first."""
        fresh = {key: state for state in states if (key := frozenset(state.items())) not in self._scores}
        if fresh:
            base = states[0] if len(fresh) > 1 else next(iter(fresh.values()))
            plans = [self.replay.plan(self._changed(base, state)) for state in fresh.values()]
            whole = self.replay.plan(keep={name for plan in plans for name in plan.needs})
            switches = [self.switches(state) for state in (base, *fresh.values())]
            scores = [Score() for _ in fresh]
            with torch.no_grad():
                for index in track("Testing suspects", range(len(self.cases))):
                    values = self.replay.execute(whole, self.feeds[index], *switches[0])
                    for score, plan, switch in zip(scores, plans, switches[1:], strict=True):
                        outputs = self.replay.outputs(self.replay.execute(plan, values, *switch))
                        self.add(score, index, list(self.bind_outputs(outputs).values()))
            self._scores.update(zip(fresh, scores, strict=True))
        return [self._scores[frozenset(state.items())] for state in states]

    def alone(self, sites: Iterable[Site]) -> list[Score]:
        """Each site switched on by itself."""
        states: list[State] = [{site: "both"} for site in sites]
        return self.evaluate([{}, *states])[1:]

    def remember(self, state: State, score: Score) -> None:
        self._scores[frozenset(state.items())] = score

    def add(self, score: Score, index: int, outputs: Sequence[Tensor]) -> None:
        """Count one case's outputs in `score`."""
        sample, trace = self.cases[index]
        engine = dict(zip(trace["engine"], map(to_numpy, outputs), strict=True))
        finished = self.pipeline.trace(sample, trace[self.pipeline.before.name], engine)
        score.images.append(self.pipeline.agreement(trace, finished))
        distortion = float(self.pipeline.distortion(self.expected[index], [output.detach() for output in outputs]))
        score.distortion += math.inf if math.isnan(distortion) else distortion

    def switches(self, state: State) -> tuple[Visit, dict[str, Function]]:
        """What makes the replay compute `state`."""
        hooks = {name: (hook, mode) for site, mode in state.items() for name, hook in site.hooks.items()}

        def visit(name: str, value: Tensor) -> Tensor | None:
            found = hooks.get(name)
            return None if found is None else _apply(value, *found)

        patches = {}
        for site in self.sites:
            if site.weights and (mode := state.get(site)) != "both":
                values = {i: _apply(value, hook, mode) for i, (value, hook) in site.weights.items()}
                patches[site.layer] = with_arguments(self.replay.steps[site.layer].function, values)
        return visit, patches

    def _changed(self, base: State, state: State) -> set[str]:
        producer = self.replay.graph.producer
        changed: set[str] = set()
        for site in {*base, *state}:
            if base.get(site) != state.get(site):
                changed.update([site.layer] if site.weights else (producer[name].name for name in site.hooks))
        return changed


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _apply(value: Tensor, hook: Hook, mode: Mode | float | None) -> Tensor:
    if mode is None:
        return value
    return hook(value, mode) if isinstance(mode, str) else hook(value / mode, "both").mul_(mode)


def with_arguments(function: Function, values: dict[int, Tensor]) -> Callable[..., Any]:
    return lambda *arguments: function(*(values.get(index, given) for index, given in enumerate(arguments)))
