"""Which precision an engine runs in, from the mark that the rounding of its weights leaves on its outputs.

The size of an error cannot tell: one wrong layer in FP16 costs as much as sound INT8. But each way to round the weights
moves each of them by a known, patternless amount, which no other fault imitates. One backward pass gives the direction
in which every weight would have to move to explain the error, and so tests all of those patterns at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from parity.core.case import QUANTISED, Precision
from parity.core.errors import ParityError
from parity.core.tensors import Array, all_finite
from parity.diagnose.infer.network import Network, fitting
from parity.diagnose.infer.observed import Observed
from parity.diagnose.infer.residual import Residual, inverse_root
from parity.diagnose.infer.roughness import Rerun, rough_precision
from parity.models.reference import Reference

SIGNIFICANT = 5.0
"""Standard deviations. With all the sums that are tried, chance passes it in under 1 of 10,000 runs."""

MOST_INPUTS = 8

_ENOUGH_VALUES = 2_000_000
_MOST_WEIGHTS = 1 << 24
_SAMPLED_WEIGHTS = 1 << 20
"""Of each layer."""


@dataclass(frozen=True)
class Rounding:
    """A way to round a layer's weights."""

    precision: Precision
    words: str
    by_channel: bool
    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Of the weights and their lowest and highest values."""

    def __call__(self, weight: Tensor, axis: int | None) -> Tensor:
        return self.function(weight, *_limits(weight, axis if self.by_channel else None))


def _limits(weight: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    others = [other for other in range(weight.ndim) if other != axis]
    return weight.amin(others, True).clamp(max=0), weight.amax(others, True).clamp(min=1e-30)


def _symmetric(steps: float) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    return lambda weight, low, high: _on_grid(weight, high.maximum(-low) / steps)


def _asymmetric(weight: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return _on_grid(weight, (high - low) / 255)


def _on_grid(weight: Tensor, step: Tensor) -> Tensor:
    return (weight / step).round() * step


def _fp8(weight: Tensor, low: Tensor, high: Tensor) -> Tensor:
    scale = high.maximum(-low) / 448
    return (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


BY_CHANNEL = Rounding("int8", "INT8 with a scale for each channel", True, _symmetric(127))
ONE_SCALE = (
    Rounding("int8", "INT8 with one scale for each layer", False, _symmetric(127)),
    Rounding("int8", "INT8 with one scale and zero point for each layer", False, _asymmetric),
)
ROUNDINGS = (
    BY_CHANNEL,
    Rounding("int8", "INT8 with a scale for each channel", True, _symmetric(128)),
    Rounding("int8", "7 bits with a scale for each channel", True, _symmetric(64)),
    Rounding("int8", "INT8 with a scale and a zero point for each channel", True, _asymmetric),
    *ONE_SCALE,
    Rounding("fp8", "FP8 with a scale for each channel", True, _fp8),
    Rounding("fp8", "FP8 with one scale for each layer", False, _fp8),
    Rounding("bf16", "BF16", False, lambda weight, low, high: weight.bfloat16().float()),
)


@dataclass(frozen=True)
class InferredPrecision:
    precision: Precision
    note: str
    """How it was told, as a note for the target."""
    rounding: Rounding | None = None


def infer_precision(
    reference: Reference, observations: Sequence[Observed], rerun: Rerun | None = None
) -> InferredPrecision | None:
    """BF16, INT8 or FP8, if the outputs prove it. `None` leaves the engine to be judged as FP32 or FP16.

    It stops at the proof, so give it up to `MOST_INPUTS`, whichever come first. With `rerun`, it also finds the
    precision of an engine whose weights were rounded in a way of their own.
    """
    try:
        with fitting():
            network = Network(reference.graph)
            found = precision_of(network, observations)
            return found or (_by_roughness(network, observations[:2], rerun) if rerun else None)
    except ParityError:  # The graph cannot be exported, or cannot run at this shape.
        return None


def _by_roughness(network: Network, observations: Sequence[Observed], rerun: Rerun) -> InferredPrecision | None:
    found = []
    for seen in observations:
        if not (rough := rough_precision(network, seen, rerun)):
            return None
        found.append(rough)
    if not found:
        return None
    precision, share = min(found)  # BF16 comes first, and has the tighter limits.
    note = (
        f"its precision was inferred as {precision.upper()}, because its error behaves like rounding noise: "
        f"{share:.0%} of it changes when the input changes slightly. Give --precision if that is wrong"
    )
    return InferredPrecision(precision, note)


def precision_of(network: Network, observations: Sequence[Observed]) -> InferredPrecision | None:
    stride = -(-sum(layer.values.size for layer in network.layers.values()) // _MOST_WEIGHTS) or 1
    weights = {name: network.weight(name).detach().requires_grad_() for name in list(network.layers)[::-stride]}
    used: list[Residual] = []
    found = None
    for seen in (seen for seen in observations[:MOST_INPUTS] if all_finite(seen.outputs)):
        residual = Residual(network, seen, floor=1e-6)  # No noise can imitate the pattern.
        _add_gradients(residual, weights)
        used.append(residual)
        if len(used) == 2 and (found := _proven(network, weights)):
            break
        if len(used) > 2 and sum(len(one.engine) for one in used) > _ENOUGH_VALUES:
            break
    if len(used) != 2:
        found = _proven(network, weights)
    if used and not (found and found.precision in QUANTISED) and all(map(output_steps, used[:2])):
        return InferredPrecision("int8", "its precision was inferred as INT8: its outputs lie on a grid of 256 steps")
    return found


def _add_gradients(residual: Residual, weights: dict[str, Tensor]) -> None:
    with torch.enable_grad():
        vector = residual.vector(residual.network.run(residual.inputs, residual.network.with_weights(weights)))
    error = residual.error
    if vector.requires_grad and (typical := error.abs().mean()) > 0:
        vector.backward((error / typical).clamp(-1, 1))  # A few wild values must not drown the rest.


def _proven(network: Network, weights: dict[str, Tensor]) -> InferredPrecision | None:
    scores = rounding_scores(network, weights)
    if not (proven := [rounding for rounding, score in scores.items() if score >= SIGNIFICANT]):
        return None
    best = max(proven, key=lambda rounding: (rounding.precision in QUANTISED, scores[rounding]))
    note = f"its precision was inferred as {best.precision.upper()}: its error matches that of weights rounded to "
    return InferredPrecision(best.precision, note + best.words, best)


def rounding_scores(network: Network, weights: dict[str, Tensor]) -> dict[Rounding, float]:
    """The best of a few sums over layers, each a standard normal variable unless the engine rounds in that way."""
    usable = {name: w.grad for name, w in weights.items() if w.grad is not None and w.grad.isfinite().all()}
    names = sorted(usable, key=network.depths.__getitem__)
    if not names:
        return {}
    sums, squares = torch.stack([_sums(network, name, usable[name]) for name in names]).double().cpu().unbind(-1)
    # With many outputs, the layers nearest to them show the pattern best, and each one counts alike.
    nearest = (sums[..., 1] / squares[..., 1].sqrt()).nan_to_num(0, 0, 0).cumsum(0)
    nearest /= torch.arange(1, len(names) + 1).sqrt()[:, None]
    # With few, the layers that cause most of the error do.
    pooled = (sums[..., 0].sum(0) / squares[..., 0].sum(0).sqrt()).nan_to_num(0, 0, 0)
    counts = [min(2**power, len(names)) - 1 for power in range(len(names).bit_length() + 1)]
    return dict(zip(ROUNDINGS, nearest[counts].amax(0).maximum(pooled).tolist(), strict=True))


def _sums(network: Network, name: str, gradient: Tensor) -> Tensor:
    """For each rounding, with the gradient plain and whitened: the sum of gradient times change, and of its squares."""
    axis = network.layers[name].axis
    rows, plain = (x.movedim(axis or 0, 0).reshape(x.shape[axis or 0], -1) for x in (network.weight(name), gradient))
    limits = {True: _limits(rows, None if axis is None else 0), False: _limits(rows, None)}
    stride = -(-rows.numel() // _SAMPLED_WEIGHTS) | 1
    rows, plain = rows[:, ::stride], plain[:, ::stride]
    moved = torch.stack([rounding.function(rows, *limits[rounding.by_channel]) for rounding in ROUNDINGS]) - rows
    # Weights within a step of zero mostly move one way, and so does the one that sets the scale, as with a wrong gain.
    on_grid = moved.new_tensor([rounding.precision == "int8" for rounding in ROUNDINGS])[:, None, None]
    (low, high), least = limits[True], 3 * moved.abs().amax(2, True) * on_grid
    outward = (rows.sign() * (((rows + moved).abs() > least) & (low < rows) & (rows < high))).flatten(1)
    growth = moved.flatten(1) * outward  # Small weights are the commoner, so on average the others grow a little.
    moved = (growth - growth.sum(1, True) / outward.abs().sum(1, True).clamp(min=1)) * outward
    wanted = torch.stack([plain.flatten(), _whitened(plain).flatten()], 1)
    return torch.stack([moved @ wanted, moved.square() @ wanted.square()], -1)


def _whitened(gradient: Tensor) -> Tensor:
    """A few directions hold nearly all of a gradient, and the pattern lies in all of them alike."""
    if len(gradient) > gradient.shape[1]:
        return _whitened(gradient.T).T
    gradient = gradient / gradient.abs().max().clamp(min=1e-30)
    return inverse_root(gradient @ gradient.T, 1e-3) @ gradient


def output_steps(residual: Residual) -> dict[int, float]:
    """By position, the step of each output that the engine has quantised."""
    exact = residual.network.run(residual.inputs)
    steps = {index: _step(array) for index, array in enumerate(residual.observed.outputs.values())}
    return {index: step for index, step in steps.items() if step and len(exact[index].unique()) > 512}


def _step(array: Array) -> float:
    values = np.unique(array).astype(np.float64)
    if not 32 <= len(values) <= 256:
        return 0.0
    gaps = np.diff(values)
    step = float(np.median(gaps[gaps < 1.5 * gaps.min()]))
    return step if np.abs(gaps / step - np.rint(gaps / step)).max() < 0.2 and np.ptp(values) < 256 * step else 0.0
