"""Finding a stretch of a network's outputs that no longer follows its input."""

from typing import NamedTuple

import numpy as np

from parity.core.tensors import Array

_STEPS, _NOISES, _OF_PEAK = 16, 8, 1e-3
"""A value counts as missed if it is this many of the output's steps, and of its errors elsewhere, off the constant."""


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
        visible = max(_STEPS * step, _NOISES * noise, _OF_PEAK * float(np.abs(expected).max()))
        missed = np.append(0, np.count_nonzero(np.abs(expected - value) > visible, others).cumsum())
        starts, stops = np.flatnonzero(np.diff(constant, prepend=False, append=False)).reshape(-1, 2).T
        best = int((missed[stops] - missed[starts]).argmax())
        start, stop = int(starts[best]), int(stops[best])
        found.append(
            ConstantRun(axis, start, stop, (stop - start) / len(low), value, int(missed[stop] - missed[start]))
        )
    return max(found, key=lambda run: run.missed, default=None)
