"""The statistics kernel's loops, in Numba. Imported only to compile them: see `kernel`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, types
from numba.extending import intrinsic

_BLOCK = 2048
"""Sums stay in float32 vector lanes for this many elements, then move to float64, so their error does not grow."""


def _instruction(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function that is one piece of LLVM code. Numba's own `min` and `max` would each take a compilation."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit(builder, *args)

    unary = len(signature.args) == 1
    return intrinsic((lambda _, x: (signature, generate)) if unary else (lambda _, x, y: (signature, generate)))


_LARGEST = np.int32(0x7F7FFFFF)
"""The bits of the largest finite float32."""
_F32, _I32, _I64 = types.float32, types.int32, types.int64
# LLVM vectorises an integer maximum but not a float one, and floats above zero are ordered as their bits are.
_bits = _instruction(_I32(_F32), lambda llvm, x: llvm.bitcast(x, ir.IntType(32)))
_value = _instruction(_F32(_I32), lambda llvm, x: llvm.bitcast(x, ir.FloatType()))
_max = _instruction(_I32(_I32, _I32), lambda llvm, x, y: llvm.select(llvm.icmp_signed(">", x, y), x, y))
_min = _instruction(_I64(_I64, _I64), lambda llvm, x, y: llvm.select(llvm.icmp_signed("<", x, y), x, y))
_above = _instruction(_I32(_I32, _I32), lambda llvm, x, y: llvm.sext(llvm.icmp_signed(">", x, y), x.type))
"""All bits set if `x > y`, else none."""

_FLOATS, _DOUBLES = types.CPointer(types.float32), types.CPointer(types.float64)
_SIGNATURE = types.void(_FLOATS, _FLOATS, *[types.int64] * 4, types.float32, types.float32, _DOUBLES)


def build(name: str) -> Any:
    """Compile one of `kernel`'s functions. Each is compiled when first needed, as most runs need only one."""
    # `forceinline` removes the wrapper's error path, the only code that would need Numba's runtime.
    compiler = partial(cfunc, error_model="numpy", forceinline=True)
    if name == "from_half":
        return compiler(types.void(types.CPointer(types.uint16), _FLOATS, types.int64))(_from_half)
    # Not `fastmath=True`, which assumes that there is no NaN or infinity: they must reach the sums to be noticed.
    return compiler(_SIGNATURE, fastmath={"reassoc", "contract", "nsz"})(_scan(masked=name == "scan_finite"))


def _scan(masked: bool) -> Any:
    """If `masked`, elements that are NaN or infinite on either side are counted and left out, which takes longer."""

    def scan(a: Any, b: Any, size: int, offset: int, run: int, channels: int, rtol: Any, atol: Any, out: Any) -> None:
        """Fill `out` with the figures of `kernel.Scan`, in order, and add each channel's squared error after them."""
        channel, left = offset // run % channels, run - offset % run
        worst, peak = np.int32(-1), np.int32(0)
        start = worst_start = 0
        while start < size:
            stop = start + _min(_min(left, size - start), _BLOCK)
            absolute = dd = aa = bb = ab = np.float32(0)
            largest = outside = bad_a = bad_b = bad = np.int32(0)
            for i in range(start, stop):
                x, y = a[i], b[i]
                if masked:
                    in_a, in_b = _above(_bits(abs(x)), _LARGEST), _above(_bits(abs(y)), _LARGEST)
                    either = np.int32(in_a | in_b)
                    bad_a, bad_b, bad = np.int32(bad_a - in_a), np.int32(bad_b - in_b), np.int32(bad - either)
                    x, y = _value(np.int32(_bits(x) & ~either)), _value(np.int32(_bits(y) & ~either))
                error = abs(y - x)
                absolute += error
                dd += error * error
                aa += x * x
                bb += y * y
                ab += x * y
                largest = _max(largest, _bits(error))
                peak = _max(peak, _bits(abs(x)))
                over = _bits(atol + rtol * abs(x))
                outside = np.int32(outside - _above(_bits(error), over))
            out[0] += absolute
            out[1] += dd
            out[2] += aa
            out[3] += bb
            out[4] += ab
            out[5] += outside
            if largest > _LARGEST:  # The sums are spoilt, so the rest would be read for nothing.
                return
            if masked:
                out[9] += bad_a
                out[10] += bad_b
                out[11] += bad
            out[12 + channel] += dd
            if largest > worst and bad < stop - start:
                worst, worst_start = largest, start
            left -= stop - start
            if left == 0:
                channel, left = channel + 1 if channel + 1 < channels else 0, run
            start = stop
        if worst >= 0:
            while _bits(abs(b[worst_start] - a[worst_start])) != worst and worst_start + 1 < size:
                worst_start += 1
            out[6], out[7], out[8] = _value(worst), _value(peak), worst_start

    return scan


def _from_half(halves: Any, out: Any, size: int) -> None:
    """float16 to float32 in vector lanes. NumPy's own cast takes several times as long as `scan`."""
    for i in range(size):
        magnitude = np.int32((halves[i] & 0x7FFF) << 13)
        exponent = magnitude >> 23
        normal = _value(np.int32(magnitude + ((224 if exponent == 31 else 112) << 23)))
        subnormal = _value(np.int32(magnitude + (113 << 23))) - np.float32(2.0**-14)
        out[i] = _value(np.int32(_bits(normal if exponent else subnormal) | (halves[i] & 0x8000) << 16))
