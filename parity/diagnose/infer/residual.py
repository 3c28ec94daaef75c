"""An engine's error on a scale where rounding noise is alike everywhere, so that every output value can speak.

Raw outputs hide most of their evidence: a score of 0.0001 says as much about the layers as one of 0.9, and a box in
pixels drowns both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from parity.diagnose.infer.network import Network
from parity.diagnose.infer.observed import Observed
from parity.graph.replay.numbers import as_tensor

_MARK = 0.31415927
_WILD = 8.0
"""Past this many times the error's RMS, values count by their logarithm, so that a few cannot decide alone."""
_NOISE_RUNS = 2
_LEAST_SAMPLES = 8
"""For each noise level that is estimated."""
_WIDEST_MIXED = 256
_MOST_CLASSES = 2048
_SHRINKAGE = 0.1


class Residual:
    """One input's error: the engine's outputs less the network's, as one vector.

    Scores under `floor` count less and less. Fast sigmoids and FP16 are accurate to about 1e-7, so a lower floor
    gives more evidence and more noise.
    """

    def __init__(self, network: Network, observed: Observed, floor: float = 2e-5) -> None:
        self.network, self.observed, self.inputs = network, observed, network.inputs(observed.feeds)
        exact = network.run(self.inputs)
        given = [as_tensor(array).to(network.replay.device) for array in observed.outputs.values()]
        marked, noisy = self._marked(), [self._noisy(seed) for seed in range(_NOISE_RUNS)]
        self._scales = {
            index: _Scale(output, given[index], marked[index], [run[index] for run in noisy], network, floor)
            for index, output in enumerate(exact)
            if output.is_floating_point()
            and output.numel()
            and all(other[index].shape == output.shape for other in (given, marked, *noisy))
        }
        self._wild = 0.0
        self._wild = _WILD * float(self.vector(given).square().mean().sqrt())
        self.engine, self.start = self.vector(given), self.vector(exact)
        self._ignored: Tensor | None = None

    @property
    def error(self) -> Tensor:
        return self.left(self.start)

    def left(self, vector: Tensor) -> Tensor:
        """What a run with this vector leaves unexplained."""
        return self.counted(self.engine - vector)

    def counted(self, change: Tensor) -> Tensor:
        return change if self._ignored is None else change - (self._ignored @ change) @ self._ignored

    def ignore(self, changes: Sequence[Tensor]) -> None:
        """From now on, no mixture of these counts as an error."""
        rows = torch.nn.functional.normalize(torch.stack(list(changes)))
        self._ignored = inverse_root(rows.double() @ rows.double().T, 1e-4).float() @ rows

    def vector(self, outputs: Sequence[Tensor]) -> Tensor:
        parts = [scale(outputs[index]).flatten() for index, scale in self._scales.items()]
        joined = torch.cat(parts) if parts else torch.zeros(1, device=self.network.replay.device)
        return (joined / self._wild).asinh() * self._wild if self._wild else joined

    def restart(self) -> None:
        """After the network's weights have changed."""
        self.start = self.vector(self.network.run(self.inputs))

    def _marked(self) -> list[Tensor]:
        """Outputs in which each probability is `_MARK`, however it was cut and joined after its Sigmoid or Softmax."""
        nodes = (node.name for node in self.network.graph.nodes if node.op_type in ("Sigmoid", "Softmax"))
        return self.network.run(self.inputs, dict.fromkeys(nodes, lambda x: torch.full_like(x, _MARK)))

    def _noisy(self, seed: int) -> list[Tensor]:
        """Outputs with noise on the input of every weighted layer."""
        network, random = self.network, torch.Generator(self.network.replay.device).manual_seed(seed)

        def shaken(x: Tensor) -> Tensor:
            return torch.empty_like(x).uniform_(-1e-3, 1e-3, generator=random).mul_(x.abs().max()).add_(x)

        patches = {name: network.with_argument(name, 1 - network.slot(name), shaken) for name in network.layers}
        return network.run(self.inputs, patches)


class _Scale:
    """For one output: probabilities as logits, each value over its noise level, and correlated channels unmixed."""

    def __init__(
        self, exact: Tensor, engine: Tensor, marked: Tensor, noisy: list[Tensor], network: Network, floor: float
    ) -> None:
        self._shape, self._probable = exact.shape, marked == _MARK
        self._any, scores = bool(self._probable.any()), engine[self._probable].float()
        positive = scores[scores > 0]
        # An engine that gives 0 for a small score cannot tell apart any scores near its smallest.
        floor = max(floor, min(4 * float(positive.min()), 5e-3) if 0 < len(positive) < len(scores) else 0)
        # Where the engine's score is well above that, even the reference's smallest can be compared with it.
        self._floor = floor / (1 + (engine.float().nan_to_num(0) / floor).square()) + 1e-12
        self._centre = self._logits(exact)
        noise = torch.stack([self._logits(run) - self._centre for run in noisy]).nan_to_num(0, 0, 0)
        self._weight = torch.where(
            self._probable, _variance(noise, self._probable, 0.3), _variance(noise, ~self._probable, 1e-4)
        ).rsqrt()
        self._mixing = _unmixing(noise * self._weight, self._probable) or _unmixing_of_classes(network, exact.shape)

    def _logits(self, output: Tensor) -> Tensor:
        if not self._any:
            return output.float()
        score = output.float().clamp(0, 1)
        return torch.where(self._probable, ((score + self._floor) / (1.002 - score)).log(), output)

    def __call__(self, output: Tensor) -> Tensor:
        if output.shape != self._shape:  # Its shape follows the data, and this run found other things.
            return torch.zeros_like(self._centre)
        scaled = ((self._logits(output) - self._centre) * self._weight).nan_to_num(0, 0, 0)
        return scaled if self._mixing is None else scaled.movedim(self._mixing[0], -1) @ self._mixing[1]


def _variance(noise: Tensor, among: Tensor, least: float) -> Tensor:
    """A product of one factor for each axis, and at least `least` of the mean."""
    power, among = noise.square().mean(0), among.float()
    level = (power * among).sum() / among.sum().clamp(min=1) + 1e-30
    variance = level.expand_as(power)
    for axis in range(power.ndim) if power.ndim > 1 else ():
        others = [other for other in range(power.ndim) if other != axis]
        count = among.sum(others, keepdim=True)
        factor = (power / variance * among).sum(others, keepdim=True) / count.clamp(min=1)
        variance = variance * torch.where(count * len(noise) >= _LEAST_SAMPLES, factor.clamp(min=1e-6), 1)
    return variance + least * level


def _unmixing(noise: Tensor, probable: Tensor) -> tuple[int, Tensor] | None:
    """The axis of channels, taken to be the widest that has enough samples, and the matrix that whitens it."""
    shape = noise.shape[1:]
    fitting = [
        axis for axis, n in enumerate(shape) if 1 < n <= _WIDEST_MIXED and noise.numel() >= _LEAST_SAMPLES * n * n
    ]
    if not fitting:
        return None
    axis = 1 if 1 in fitting else max(fitting, key=shape.__getitem__)
    rows = noise.movedim(axis + 1, -1).reshape(-1, shape[axis])
    kind = probable.movedim(axis, -1).reshape(-1, shape[axis])[0]
    alike = kind[:, None] == kind  # Scores stay apart from boxes, so that a fault in one branch stays in its place.
    return axis, inverse_root(rows.T @ rows / len(rows) * alike, _SHRINKAGE) * alike


def _unmixing_of_classes(network: Network, shape: torch.Size) -> tuple[int, Tensor] | None:
    """One row of scores is too few samples, but the last layer's weights tell how it mixes the noise that it gets."""
    if not shape or not network.layers or shape[-1] > _MOST_CLASSES:
        return None
    last = next(reversed(network.layers.values()))
    if last.axis is None or last.values.shape[last.axis] != shape[-1] or shape.numel() > _LEAST_SAMPLES * shape[-1]:
        return None
    if last.name not in network.unmixing:
        rows = network.weight(last.name).movedim(last.axis, 0).flatten(1)
        # A softmax moves all of its logits together.
        network.unmixing[last.name] = inverse_root(rows @ rows.T + rows.square().sum() / len(rows) / 100, _SHRINKAGE)
    return len(shape) - 1, network.unmixing[last.name]


def inverse_root(covariance: Tensor, shrinkage: float) -> Tensor:
    """Its power of -1/2, after `shrinkage` times the mean eigenvalue is added to each."""
    values, vectors = torch.linalg.eigh(covariance.double().cpu())
    values = values.clamp(min=0)
    return (vectors * (values + shrinkage * values.mean() + 1e-60).rsqrt() @ vectors.T).to(covariance)
