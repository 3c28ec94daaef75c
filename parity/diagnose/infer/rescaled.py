"""Outputs that were scaled, shifted or squashed after the network. A fit in the last layers would imitate that."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from parity.diagnose.infer.faults import fixed
from parity.diagnose.infer.trials import Suspect, Trials
from parity.graph.replay import Function
from parity.graph.replay.numbers import as_tensor

_LEAST_SAMPLES = 16
"""For each row that gets a line of its own."""
_FIX = "Check what is done to the outputs after the last layer: their scale, a second sigmoid, or an added node."


def rescaled_outputs(trials: Trials) -> Iterator[Suspect]:
    """A line from the reference's values, or from their sigmoid, to the engine's: for each output, or by row."""
    network, graph, fitting = trials.network, trials.network.graph, trials.fitting
    exact = [network.rerun(trial.tensors, {}) for trial in fitting]
    given = [list(map(as_tensor, trial.residual.observed.outputs.values())) for trial in fitting]
    for axis in (None, 1, -1):
        patches, changed = {}, []
        for index, spec in enumerate(graph.outputs):
            node, shape = graph.producer.get(spec.name), exact[0][index].shape
            if node is None or len(node.output) > 1 or node.name not in network.replay.steps:
                continue
            if not exact[0][index].is_floating_point() or (axis and len(shape) < 2):
                continue
            if any(run[index].shape != shape for run in (*exact, *given)):
                continue
            x, y = (torch.cat([_rows(run[index], axis).cpu() for run in side]) for side in (exact, given))
            if len(x) >= _LEAST_SAMPLES:
                squashed, gain, shift = (part.to(network.replay.device) for part in _lines(x.double(), y.double()))
                patches[node.name] = partial(
                    _apply, network.replay.steps[node.name].function, axis, squashed, gain, shift
                )
                changed += _words(spec.name, axis, squashed, gain, shift, float(x.abs().mean()))
        if changed:
            words = "its error arises after its last layer: " + "; ".join(changed[:3]) + "; ..." * (len(changed) > 3)
            yield fixed("unknown", "rescaled", (), patches, words, _FIX)


def _rows(x: Tensor, axis: int | None) -> Tensor:
    return x.reshape(-1, 1) if axis is None else x.movedim(axis, -1).reshape(-1, x.shape[axis])


def _lines(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By column: whether the sigmoid fits, and the gain and shift. What is off by less than rounding stays as it is."""
    squashed = (x.sigmoid() - y).square().sum(0) < 0.01 * (x - y).square().sum(0)
    gain = (x * y).sum(0) / x.square().sum(0).clamp(min=1e-300)
    centred = x - x.mean(0)
    slope = (centred * y).sum(0) / centred.square().sum(0).clamp(min=1e-300)
    shift = y.mean(0) - slope * x.mean(0)
    # A shift that is only fitted to noise would ruin scores near zero.
    shifted = (slope * x + shift - y).square().sum(0) < 0.25 * (gain * x - y).square().sum(0)
    gain, shift = torch.where(shifted, slope, gain), shift * shifted
    fits = ~squashed & ((gain * x + shift - y).square().sum(0) < 0.5 * (x - y).square().sum(0))
    return squashed, torch.where(fits, gain, 1).float(), (shift * fits).float()


def _apply(
    function: Function, axis: int | None, squashed: Tensor, gain: Tensor, shift: Tensor, *given: Tensor
) -> Tensor:
    x = function(*given).movedim(axis or -1, -1)
    return torch.where(squashed, x.sigmoid(), x * gain + shift).movedim(-1, axis or -1)


def _words(name: str, axis: int | None, squashed: Tensor, gain: Tensor, shift: Tensor, size: float) -> list[str]:
    rows: dict[str, list[int]] = {}
    for row, (squash, times, plus) in enumerate(zip(squashed.tolist(), gain.tolist(), shift.tolist(), strict=True)):
        if squash or abs(times - 1) > 0.005 or abs(plus) > 0.005 * size:
            line = f"{times:.3g} times the reference's" + f" {plus:+.3g}" * bool(plus)
            rows.setdefault("the sigmoid of the reference's" if squash else line, []).append(row)

    def place(found: list[int]) -> str:
        which = f"row {found[0]}" if len(found) == 1 else f"each of {len(found)} rows from {found[0]} to {found[-1]}"
        return name if axis is None else f"{which} of {name}"

    return [f"{place(found)} is {line}" for line, found in rows.items()]
