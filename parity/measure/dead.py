"""Finding a stretch of a network's outputs that no longer follows its input."""

from typing import NamedTuple

import numpy as np

from parity.core.tensors import Array

_STEPS, _NOISES, _OF_PEAK = 16, 8, 1e-3
"""A value is missed if it lies this many of the output's steps from the constant. Unless most of a run's values do, it
must also stand out from the errors elsewhere, and from the output's peak."""


class ConstantRun(NamedTuple):
    axis: int
    start: int
    stop: int
    share: float
    """Of the axis."""
    value: float
    missed: int
    """The reference's values there that the output could have told from `value`."""


def constant_run(expected: Array, actual: Array) -> ConstantRun | None:
    """Of the runs along any axis in which `actual` holds one value, the one that misses most."""
    found = []
    for axis in (axis for axis, length in enumerate(actual.shape) if 1 < length < actual.size):
        others = tuple(other for other in range(actual.ndim) if other != axis)
        low = actual.min(others)
        if not (constant := low == actual.max(others)).any():
            continue
        value = float(np.median(low[constant]))
        constant &= low == value
        gaps = np.abs((live := actual.compress(~constant, axis)) - value)
        step = float(gaps.min(where=gaps > 0, initial=np.inf)) if gaps.any() else 0.0
        noise = float(np.sqrt(np.square(live - expected.compress(~constant, axis)).mean())) if live.size else 0.0
        starts, stops = np.flatnonzero(np.diff(constant, prepend=False, append=False)).reshape(-1, 2).T
        off, clear = np.abs(expected - value), max(_NOISES * noise, _OF_PEAK * float(np.abs(expected).max()))
        sums = (
            np.append(0, np.count_nonzero(off > x, others).cumsum()) for x in (_STEPS * step, max(_STEPS * step, clear))
        )
        resolved, standing_out = (summed[stops] - summed[starts] for summed in sums)
        missed = np.where(2 * resolved > (stops - starts) * actual.size / len(low), resolved, standing_out)
        start, stop = int(starts[best := missed.argmax()]), int(stops[best])
        found.append(ConstantRun(axis, start, stop, (stop - start) / len(low), value, int(missed[best])))
    return max(found, key=lambda run: run.missed, default=None)
