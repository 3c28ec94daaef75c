"""Interventions: the target replayed with chosen sites switched off, and what that does to the final results."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity.accuracy.estimate import Estimator
from parity.core.progress import track
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Tensors, Trace, to_numpy
from parity.diagnose.blame.sites import Hook, Mode, Site, State, activation_sites, rounding_sites
from parity.diagnose.blame.weights import has_other_weights, misfit, weight_sites
from parity.graph.convert import widen
from parity.graph.lower import to_qdq
from parity.graph.model import Graph
from parity.graph.quantisers import quantisers, without_activation_quantisers
from parity.graph.replay import Function, Replay, Visit
from parity.graph.replay.numbers import as_tensor
from parity.stages.base import Pipeline

FEW = 2
"""Blame starts on this many cases, and takes the others only if its answer is unclear."""


class Outcome(NamedTuple):
    """One state on one case."""

    agreement: Agreement
    distortion: float
    drop_terms: Array | None = None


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
    """The target as a float graph plus `sites`. Switching them all on gives the target again.

    Scores are taken on the first `used` cases, so those that show the fault best should come first.
    """

    def __init__(
        self,
        reference: Graph,
        target: Graph,
        pipeline: Pipeline,
        cases: Sequence[tuple[Sample, Trace]],
        device: str = "cpu",
        bind_inputs: Callable[[Tensors], Tensors] | None = None,
        bind_outputs: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
        estimator: Estimator | None = None,
    ) -> None:
        """Inputs and outputs go by position, unless the target lays them out in its own way and is given bindings."""
        self.bind_outputs, self._reference = bind_outputs, to_qdq(reference)
        self.estimator = estimator
        """Without one, the change in the results stands for the drop."""
        self.graph, self.pipeline = to_qdq(target), pipeline
        self.cases = [(sample, pipeline.finish(sample, trace)) for sample, trace in cases]
        self.replay = replay = Replay(widen(without_activation_quantisers(self.graph, reference)), device)
        weights, self.unpaired = weight_sites(self.graph, replay, self._reference)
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
        self._outcomes: dict[frozenset[Any], dict[int, Outcome]] = {}
        self.surveyed: dict[tuple[int, bool], Any] = {}
        """What `survey` has read of each case."""
        self.used = min(FEW, len(self.cases))
        self._keep_rescaled_weights()
        self.used = len(self.cases)

    def _keep_rescaled_weights(self) -> None:
        """Weights far from the reference's may be meant: equalisation moves a factor from one layer to the next."""
        borrowed = [site for site in self.sites if site.weights and site.borrowed]
        if moved := [site for site in borrowed if misfit(site)]:
            undone, first, kept = self.evaluate([{}, {moved[0]: "both"}, dict.fromkeys(moved, "both")])
            if kept.distortion < max(undone.distortion, first.distortion / 2):
                self.sites = [site for site in self.sites if site not in borrowed]
                self.unpaired += [site.layer for site in dict.fromkeys([*moved, *borrowed])]
                self._outcomes.clear()

    @cached_property
    def other_weights(self) -> list[str]:
        """The layers that keep weights of their own with every site off, as after equalisation or further training."""
        return has_other_weights(self.replay, self.sites, self.unpaired, self._reference)

    @property
    def whole(self) -> bool:
        return self.used == len(self.cases)

    def rounds(self) -> Iterator[bool]:
        """Use a few cases and then, if the caller goes on, all. Yields whether all are in use."""
        try:
            for count in sorted({min(FEW, len(self.cases)), len(self.cases)}):
                self.used = count
                yield self.whole
        finally:
            self.used = len(self.cases)

    def without(self, sites: Iterable[Site] = ()) -> State:
        """The target with these sites undone."""
        undone = set(sites)
        return {site: "both" for site in self.sites if site not in undone}

    def evaluate(self, states: Sequence[State], with_drop: bool = False) -> list[Score]:
        """Score each state. The others restart from the first one's activations, so put the common one first."""
        with_drop = with_drop and self.estimator is not None
        known = [self._outcomes.setdefault(frozenset(state.items()), {}) for state in states]

        def lacks(outcomes: dict[int, Outcome], index: int) -> bool:
            return index not in outcomes or (with_drop and outcomes[index].drop_terms is None)

        if cases := [index for index in range(self.used) if any(lacks(outcomes, index) for outcomes in known)]:
            fresh = [(s, own) for s, own in zip(states, known, strict=True) if any(lacks(own, i) for i in cases)]
            base = states[0] if len(fresh) > 1 else fresh[0][0]
            plans = [self.replay.plan(self._changed(base, state)) for state, _ in fresh]
            whole = self.replay.plan(keep={name for plan in plans for name in plan.needs})
            common, switches = self.switches(base), [self.switches(state) for state, _ in fresh]
            with torch.no_grad():
                for index in track("Testing suspects", cases):
                    values = self.replay.execute(whole, self.feeds[index], *common)
                    for (_, own), plan, switch in zip(fresh, plans, switches, strict=True):
                        if lacks(own, index):
                            outputs = self.bind_outputs(self.replay.outputs(self.replay.execute(plan, values, *switch)))
                            own[index] = self._outcome(index, list(outputs.values()), with_drop)
        used = [[own[index] for index in range(self.used)] for own in known]
        return [Score([one.agreement for one in each], sum(one.distortion for one in each)) for each in used]

    def drop(self, state: State) -> float:
        """What the state loses in the task's metric, estimated."""
        if self.estimator is None:
            return self.evaluate([state])[0].loss
        return self.estimator.expected_drop(self._drop_terms(state))

    @property
    def figure(self) -> str | None:
        """The name of the task's metric."""
        return self.estimator.metric.estimated_figure(self._drop_terms(self.without())) if self.estimator else None

    def _drop_terms(self, state: State) -> Array:
        self.evaluate([state], with_drop=True)
        own = self._outcomes[frozenset(state.items())]
        return np.concatenate([own[index].drop_terms for index in range(self.used)])

    def alone(self, sites: Iterable[Site]) -> list[Score]:
        """Each site switched on by itself."""
        states: list[State] = [{site: "both"} for site in sites]
        return self.evaluate([{}, *states])[1:]

    def remember_float(self, index: int, outputs: Sequence[Tensor]) -> None:
        """Keep one case's outputs with every site off."""
        self._outcomes.setdefault(frozenset(), {}).setdefault(index, self._outcome(index, outputs, False))

    def _outcome(self, index: int, outputs: Sequence[Tensor], with_drop: bool) -> Outcome:
        sample, trace = self.cases[index]
        engine = dict(zip(trace["engine"], map(to_numpy, outputs), strict=True))
        finished = self.pipeline.trace(sample, trace[self.pipeline.before.name], engine)
        distortion = float(self.pipeline.distortion(self.expected[index], [output.detach() for output in outputs]))
        terms = self.estimator.drop_terms(sample, trace, finished) if with_drop and self.estimator else None
        return Outcome(
            self.pipeline.agreement(trace, finished), math.inf if math.isnan(distortion) else distortion, terms
        )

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
