"""Trying a suspected fault on the reference, to see how much of the engine's error it reproduces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from parity.diagnose.infer.network import Network, Patches
from parity.diagnose.infer.observed import Observed
from parity.diagnose.infer.residual import Residual

_MOST_INPUTS = 8
_ENOUGH_VALUES = 20_000, 400_000
"""Outputs this large need two inputs to fit on, and one."""


@dataclass(frozen=True)
class Suspect:
    """A fault that can be put into the reference. `value` is its one setting, if it has a `step`."""

    cause: str
    kind: str
    layers: tuple[str, ...]
    """Where it lies, the one to name first. Empty for a recipe."""
    patches: Callable[[float], Patches]
    words: Callable[[float], str]
    fix: str
    value: float = 0.0
    step: float = 0.0
    starts: tuple[float, ...] = ()
    """Other values that are worth a try."""
    linear: bool = False
    """At a `value` of 0 it is no fault, and near 0 its effect grows in proportion."""
    explained: float = 0.0
    """The share of the error's energy that it reproduces on inputs that it was not fitted to."""
    reach: float = 1.0
    """The share of that energy which lies in outputs that it can change at all."""
    extent: float = 1.0
    """The share of the output values that it can change."""

    noise: float = 0.0
    """The share of the energy that sound rounding would put into those outputs."""

    @property
    def explained_there(self) -> float:
        return self.explained / max(self.reach, 1e-6)


class Trial:
    """One input, with every tensor of its run kept."""

    def __init__(self, residual: Residual) -> None:
        self.residual, self.network = residual, residual.network
        self.energy = float(residual.error.square().sum())
        self.noise = torch.zeros_like(residual.start)
        """The error of a sound engine, where that is more than a float engine's."""

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return self.network.tensors(self.residual.inputs)

    def vector(self, patches: Patches) -> Tensor:
        return self.residual.vector(self.network.rerun(self.tensors, patches))

    def expect(self, biases: Sequence[Patches], sound: Patches) -> None:
        """`biases` are errors that any sound engine has some mixture of, and `sound` is one such engine."""
        residual = self.residual
        residual.ignore([self.vector(patches) - residual.start for patches in biases])
        self.energy, self.noise = (
            float(residual.error.square().sum()),
            residual.counted(self.vector(sound) - residual.start),
        )

    def restart(self) -> None:
        """After the network's weights have changed."""
        vars(self).pop("tensors", None)
        self.residual.restart()
        self.energy = float(self.residual.error.square().sum())


class Trials:
    """The inputs, parted into those to fit on and those to confirm on. There must be two at least."""

    def __init__(self, network: Network, observations: Sequence[Observed]) -> None:
        first = Residual(network, observations[0])
        needed = [_MOST_INPUTS, 2, 1][sum(len(first.engine) >= size for size in _ENOUGH_VALUES)]
        others = observations[1 : min(needed + 2, _MOST_INPUTS)]
        self.network, self.all = network, [Trial(first), *(Trial(Residual(network, seen)) for seen in others)]
        count = min(needed, len(self.all) - max(len(self.all) // 4, 1))
        self.fitting, self.confirming = self.all[:count], self.all[count:]

    def confirmed(self, suspect: Suspect) -> Suspect:
        patches = suspect.patches(suspect.value)
        vectors = [trial.vector(patches) for trial in self.confirming]
        changed = torch.cat([vector != t.residual.start for t, vector in zip(self.confirming, vectors, strict=True)])
        share, within = explained(self.confirming, vectors), reach(self.confirming, vectors)
        noise = torch.cat([trial.noise for trial in self.confirming])[changed].square().sum()
        noise /= max(sum(trial.energy for trial in self.confirming), 1e-30)
        return replace(suspect, explained=share, reach=within, extent=float(changed.float().mean()), noise=float(noise))

    def refined(self, suspect: Suspect, rounds: int = 6) -> Suspect:
        """With the `value` that fits best, by the secant form of Gauss-Newton."""
        if not suspect.step:
            return suspect
        trials = self.fitting[:3]

        def left(value: float) -> tuple[float, float, Tensor]:
            patches = suspect.patches(value)
            rest = torch.cat([t.residual.left(t.vector(patches)) / max(t.energy, 1e-30) ** 0.5 for t in trials])
            return float(rest.square().sum()), value, rest

        tried = [min(map(left, {suspect.value, *suspect.starts}), key=lambda one: one[0])]
        tried.append(left(tried[0][1] + suspect.step))
        for _ in range(rounds):
            (loss, value, rest), (_, other, other_rest) = sorted(tried, key=lambda one: one[0])[:2]
            change = rest - other_rest
            share = float(rest @ change / change.square().sum().clamp(min=1e-30))
            if share**2 * float(change.square().sum()) < 0.005 * loss:
                break
            tried.append(left(value + (other - value) * min(max(share, -3), 3)))
        return replace(suspect, value=min(tried, key=lambda one: one[0])[1])


def explained(trials: Sequence[Trial], vectors: Sequence[Tensor]) -> float:
    """1 if `vectors` are the engine's own, and 0 or less if they are no nearer to it than the reference's."""
    left = sum(float(t.residual.left(v).square().sum()) for t, v in zip(trials, vectors, strict=True))
    return 1 - left / total if (total := sum(trial.energy for trial in trials)) else 0.0


def reach(trials: Sequence[Trial], vectors: Sequence[Tensor]) -> float:
    pairs = zip((trial.residual for trial in trials), vectors, strict=True)
    within = sum(float((one.error.square() * (vector != one.start)).sum()) for one, vector in pairs)
    return within / max(sum(trial.energy for trial in trials), 1e-30)


def alignment(trial: Trial, patches: Patches) -> float:
    """The most of the error that the fault would explain if its effect could be scaled, as `promise` counts it."""
    vector, residual = trial.vector(patches), trial.residual
    cosine = float(torch.cosine_similarity(residual.counted(vector - residual.start), residual.error, 0, 1e-30))
    return promise(cosine * abs(cosine), reach([trial], [vector]))


def promise(explained: float, reach: float) -> float:
    """Between the share of the whole error and the share within reach: a fault may harm only one small branch."""
    return explained / max(reach, 1e-6) ** 0.5
