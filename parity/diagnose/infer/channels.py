"""A gain and a shift for each output channel of one layer, fitted to the engine's error.

That is exactly a wrong bias or BatchNorm folding, and it is most of what any other wrong weights do.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from parity.diagnose.infer.faults import REBUILD, fixed
from parity.diagnose.infer.network import Patches
from parity.diagnose.infer.trials import Suspect, Trial, Trials, alignment

_PATCHES = 6
"""Along each side. Far parts of a map are nearly independent, so each random gradient gives many samples."""
_SHRINKAGE = 0.3
_RIDGE = 0.003
_SETTLED = 0.01


class ChannelFit:
    """L-BFGS, preconditioned by the Fisher matrix that the screen's random gradients estimate."""

    def __init__(self, trials: Trials, layer: str) -> None:
        self.trials, self.layer = trials, layer
        node = trials.network.graph.by_name[layer]
        self.output, self._axis = node.output[0], 1 if node.op_type.startswith("Conv") else -1
        self.loss = 1.0
        """The share of the error that is left, on the inputs that it is fitted to."""
        self.rounds = 0
        self._slopes: list[Tensor] = []
        self._samples: list[Tensor] = []
        self._history: list[tuple[Tensor, Tensor]] = []
        self._gradient: Tensor | None = None
        self._settled = False

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """Each channel's mean and spread, shaped to broadcast."""
        y = self.trials.fitting[0].tensors[self.output]
        rows = y.movedim(self._axis, 0).reshape(y.shape[self._axis], -1)
        shape = (-1, *[1] * (y.ndim - 2)) if self._axis == 1 else (-1,)
        if rows.shape[1] == 1:
            return torch.zeros_like(rows).view(shape), rows.square().mean().sqrt().expand(len(rows)).view(shape)
        return rows.mean(1).view(shape), rows.std(1).view(shape)

    @cached_property
    def values(self) -> Tensor:
        """The gains less 1, then the shifts in units of each channel's spread."""
        return self._moments[0].new_zeros(2 * len(self._moments[0]))

    @property
    def usable(self) -> bool:
        return bool(self._slopes)

    def observe(self, trial: Trial, gradients: Tensor | None) -> None:
        if gradients is None or gradients.ndim < 2:
            return
        (mean, spread), gradients = self._moments, gradients.float()
        parts = (self._by_patch(gradients * factor) for factor in (trial.tensors[self.output] - mean, spread))
        both = torch.cat(list(parts), -1).nan_to_num(0, 0, 0)
        self._slopes.append(both[0].sum(0))
        self._samples.append(both[1:] / (len(both) - 1) ** 0.5)

    def _by_patch(self, x: Tensor) -> Tensor:
        """Sums, as `[gradient, patch, channel]`."""
        x = x.movedim(2 if self._axis == 1 else -1, 1)
        if x.ndim == 5 and x.shape[2] == 1:
            sides = [-(-size // _PATCHES) for size in x.shape[3:]]
            return F.avg_pool2d(x[:, :, 0], sides, ceil_mode=True, divisor_override=1).flatten(2).mT
        x = x.reshape(*x.shape[:2], 1, -1)
        return F.avg_pool2d(x, (1, -(-x.shape[3] // _PATCHES**2)), ceil_mode=True, divisor_override=1)[:, :, 0].mT

    @cached_property
    def _fisher(self) -> tuple[Tensor, Tensor, Tensor]:
        """Its diagonal's root, the samples over that, and their Gram matrix's factor, for Woodbury's identity."""
        samples = torch.cat([one.flatten(0, 1) for one in self._samples])
        diagonal = samples.square().sum(0)
        root = (diagonal + 0.1 * diagonal.mean() + 1e-30).sqrt()
        samples = samples / root
        ridge = _SHRINKAGE * torch.eye(len(samples), device=samples.device)
        return root, samples, torch.linalg.cholesky_ex(samples @ samples.T + ridge).L

    def _precondition(self, vector: Tensor) -> Tensor:
        root, samples, factor = self._fisher
        vector = vector / root
        return (vector - samples.T @ torch.cholesky_solve((samples @ vector)[:, None], factor)[:, 0]) / root

    @cached_property
    def _first_step(self) -> Tensor:
        """As long as a linear network would want it, but never so long that it would overshoot the whole error."""
        slope = torch.stack(self._slopes).sum(0)
        step = self._precondition(slope)
        whole, parted = (
            sum((one @ step).sum(1).square().sum() for one in self._samples),
            sum((one @ step).square().sum() for one in self._samples),
        )
        size = torch.maximum(whole, parted) + 1e-30  # type: ignore[arg-type]
        return step * torch.minimum(slope @ step / size, (len(self._slopes) / size).sqrt() / 2)

    def patches(self, values: Tensor) -> Patches:
        function, (mean, spread) = self.trials.network.replay.steps[self.layer].function, self._moments
        gain, shift = values.view(2, *mean.shape)
        return {self.layer: lambda *given: torch.addcmul(shift * spread - gain * mean, function(*given), 1 + gain)}

    def first_look(self) -> float:
        return alignment(self.trials.fitting[0], self.patches(self._first_step))

    def _evaluate(self, values: Tensor) -> tuple[float, Tensor]:
        values, total = values.detach().requires_grad_(), 0.0
        for trial in self.trials.fitting:
            with torch.enable_grad():
                left = trial.residual.left(trial.vector(self.patches(values))).square().sum()
                left = left / max(trial.energy, 1e-30) / len(self.trials.fitting)
                # In proportion to what is left, so that it holds back only a fit to noise.
                left = left * (1 + _RIDGE * (values.square() + 0.01).sqrt().sub(0.1).sum())
            left.backward()
            total += float(left.detach())
        assert values.grad is not None
        return total, values.grad.nan_to_num(0, 0, 0)

    def _direction(self, gradient: Tensor) -> Tensor:
        if not self._history:
            return self._first_step
        direction, weights = -gradient, []
        for step, change in reversed(self._history):
            weights.append(step @ direction / (step @ change))
            direction = direction - weights[-1] * change
        step, change = self._history[-1]
        direction = self._precondition(direction) * (step @ change / (change @ self._precondition(change)))
        for (step, change), weight in zip(self._history, reversed(weights), strict=True):
            direction = direction + step * (weight - change @ direction / (step @ change))
        return direction

    def advance(self, rounds: int) -> None:
        """Until it has had this many passes in all, or has settled."""
        gradient = -2 * torch.stack(self._slopes).mean(0) if self._gradient is None else self._gradient
        length, slow = 1.0, 0
        while self.rounds < rounds and not self._settled:
            self.rounds += 1
            step = self._direction(gradient) * length
            loss, new = self._evaluate(self.values + step)
            if not loss < self.loss:
                length /= 3
                continue
            if float(step @ (new - gradient)) > 0:
                self._history.append((step, new - gradient))
            slow = slow + 1 if self.loss - loss < _SETTLED * min(loss, 1 - loss) else 0
            self.values, self.loss, gradient, length, self._settled = self.values + step, loss, new, 1.0, slow > 1
        self._gradient = gradient

    def suspect(self) -> Suspect:
        gain, shift = self.values.view(2, -1).square().mean(1).sqrt().tolist()
        words = (
            f"its channels' gains are off by about {gain:.1%} and their means by {shift:.1%} of their spread, "
            "as with wrong weights, a wrong bias or a wrongly folded BatchNorm"
        )
        return self.trials.confirmed(
            fixed("weights", "channels", [self.layer], self.patches(self.values), words, REBUILD)
        )
