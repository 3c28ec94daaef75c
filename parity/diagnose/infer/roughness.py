"""How coarsely an engine rounds, from what a nudge to its input does to its error.

A wrong layer is a smooth function, so its error stays as it was. Rounding errors are drawn anew.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from torch import Tensor

from parity.core.case import Precision
from parity.core.tensors import Array, Sample, Tensors, all_finite
from parity.diagnose.infer.network import Network
from parity.diagnose.infer.observed import Observed
from parity.diagnose.infer.residual import Residual
from parity.graph.replay.healthy import HealthyReplay
from parity.graph.replay.numbers import as_tensor

Rerun: TypeAlias = Callable[[Sample, Tensors], Tensors]
"""Runs the engine on other feeds, and gives its outputs in the reference's layout."""

_NUDGED_SHARE = 0.1
_LEAST_SHARE = 0.03
"""Of the error's energy that must be drawn anew."""


def rough_precision(network: Network, seen: Observed, rerun: Rerun) -> tuple[Precision, float] | None:
    """BF16 or INT8, with the share of the error that is rounding noise; `None` if it rounds no worse than FP16."""
    if not all_finite(seen.outputs):
        return None
    residual = Residual(network, seen, floor=1e-3)
    feeds = {name: _nudged(array) for name, array in seen.feeds.items()}
    pair = residual.inputs, network.inputs(feeds)
    exact = residual.vector(network.run(pair[1])) - residual.start

    def engine(feeds: Tensors) -> Tensor:
        return residual.vector([as_tensor(x).to(exact.device) for x in rerun(seen.sample, feeds).values()])

    def emulated(precision: Precision) -> float:
        replay = HealthyReplay(network.graph, str(exact.device), precision)
        before, after = (residual.vector(list(replay.run(inputs).values())) for inputs in pair)
        return float((after - before - exact).norm())

    noise = float((engine(feeds) - residual.engine - exact).norm())
    share = noise**2 / 2 / max(float(residual.error.square().sum()), 1e-30)
    if share < _LEAST_SHARE or float((engine(seen.feeds) - residual.engine).norm()) > noise / 4:
        return None  # The error is smooth, or the engine does not repeat itself.
    bf16 = emulated("bf16")
    # Outputs that are sorted or chosen jump at any precision, and then their jumps say nothing.
    if noise < 0.6 * bf16 or bf16 < 4 * emulated("fp16"):
        return None
    return "bf16" if noise < 1.5 * bf16 else "int8", min(share, 1)


def _nudged(array: Array) -> Array:
    """Some of the values move by one grey level, which even an engine that takes bytes can see."""
    if array.dtype.kind != "f" or not array.size:
        return array
    steps = np.random.default_rng(0).choice(
        [-1, 0, 1], array.shape, p=[_NUDGED_SHARE / 2, 1 - _NUDGED_SHARE, _NUDGED_SHARE / 2]
    )
    return np.clip(array + steps * np.ptp(array) / 255, array.min(), array.max()).astype(array.dtype)
