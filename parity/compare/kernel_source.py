"""The statistics kernel's loops, in Numba. Imported only to compile them: see `kernel`."""

from typing import Any

import numpy as np
from numba import cfunc, types
from numba.extending import intrinsic

_BLOCK = 2048
"""Sums stay in float32 vector lanes for this many elements, then move to float64, so their error does not grow."""


def _bitcast(source: Any, target: Any) -> Any:
    def cast(_: Any, value: Any) -> Any:
        return target(source), lambda context, builder, _, args: builder.bitcast(
            args[0], context.get_value_type(target)
        )

    return intrinsic(cast)


# LLVM vectorises an integer maximum but not a float one, and floats above zero are ordered as their bits are.
_bits = _bitcast(types.float32, types.int32)
_value = _bitcast(types.int32, types.float32)

_FLOATS, _DOUBLES = types.CPointer(types.float32), types.CPointer(types.float64)
_SIGNATURE = types.void(_FLOATS, _FLOATS, *[types.int64] * 4, types.float32, types.float32, _DOUBLES)


# Not `fastmath=True`, which assumes that there is no NaN or infinity: they must reach the sums to be noticed.
# `forceinline` removes the wrapper's error path, the only code that would need Numba's runtime.
@cfunc(_SIGNATURE, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy", forceinline=True)
def scan(a: Any, b: Any, size: int, offset: int, run: int, channels: int, rtol: float, atol: float, out: Any) -> None:
    """Fill `out` with the figures of `kernel.Scan`, in order, and add each channel's squared error after them."""
    channel, left = offset // run % channels, run - offset % run
    worst = peak = np.int32(0)
    start = worst_start = 0
    while start < size:
        stop = start + min(left, size - start, _BLOCK)
        absolute = dd = aa = bb = ab = np.float32(0)
        largest = outside = np.int32(0)
        for i in range(start, stop):
            x, y = a[i], b[i]
            error = abs(y - x)
            absolute += error
            dd += error * error
            aa += x * x
            bb += y * y
            ab += x * y
            largest = max(largest, _bits(error))
            peak = max(peak, _bits(abs(x)))
            over = _bits(atol + rtol * abs(x))
            outside = np.int32(outside + np.int32(_bits(error) > over))
        out[0] += absolute
        out[1] += dd
        out[2] += aa
        out[3] += bb
        out[4] += ab
        out[5] += outside
        out[9 + channel] += dd
        if largest > worst:
            worst, worst_start = largest, start
        left -= stop - start
        if left == 0:
            channel, left = channel + 1 if channel + 1 < channels else 0, run
        start = stop
    while _bits(abs(b[worst_start] - a[worst_start])) < worst and worst_start + 1 < size:
        worst_start += 1
    out[6], out[7], out[8] = _value(worst), _value(peak), worst_start


@cfunc(types.void(types.CPointer(types.uint16), _FLOATS, types.int64), error_model="numpy", forceinline=True)
def from_half(halves: Any, out: Any, size: int) -> None:
    """float16 to float32 in vector lanes. NumPy's own cast takes several times as long as `scan`."""
    for i in range(size):
        magnitude = np.int32((halves[i] & 0x7FFF) << 13)
        exponent = magnitude >> 23
        normal = _value(np.int32(magnitude + ((224 if exponent == 31 else 112) << 23)))
        subnormal = _value(np.int32(magnitude + (113 << 23))) - np.float32(2.0**-14)
        out[i] = _value(np.int32(_bits(normal if exponent else subnormal) | (halves[i] & 0x8000) << 16))
