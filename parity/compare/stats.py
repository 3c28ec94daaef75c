"""Measuring how two tensors differ, on the CPU.

Float32 values of ordinary size, NaN and infinity take a fused pass in `kernel`. A piece with anything else is summed
by `_exact`, in NumPy, which also serves callers whose tensors are too small to be worth loading the kernel.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import chain

import numpy as np

from parity.compare import kernel
from parity.compare.stats_sums import ChannelAxis, Sums, channel_layout, to_stats
from parity.core.devices import cores
from parity.core.errors import InputError
from parity.core.stats import Stats
from parity.core.tensors import Array, DeviceArray, to_numpy

_IN_PLACE = 1 << 21
"""Elements in one call of the kernel: what may have to be read again if it meets a NaN."""
_COPIED = 1 << 17
"""Elements made contiguous float32 at a time. The copies stay in the processor's cache, as do the next."""
_WIDENED = 1 << 15
_THREADS_FROM = 1 << 25
_MOST_THREADS = 4
"""More would only wait for memory."""
_FLOAT32 = np.dtype(np.float32)


def measure(reference: DeviceArray, actual: DeviceArray, channel_axis: ChannelAxis = "auto") -> Stats:
    """How `actual` differs from `reference`. By default, axis 1 holds the channels from rank 3 on."""
    return to_stats(Sums.of(piece_sums(to_numpy(reference), to_numpy(actual), channel_axis)))


class CpuMeter:
    """A `Meter` for NumPy arrays and torch tensors in host memory."""

    def __init__(self) -> None:
        self._pending: list[tuple[str, Sums]] = []
        self._sums: dict[str, Sums] = {}

    def add(self, key: str, reference: DeviceArray, actual: DeviceArray) -> None:
        self._pending.append((key, Sums.of(piece_sums(to_numpy(reference), to_numpy(actual)))))

    def finish_image(self, name: str) -> None:
        for key, sums in self._pending:
            sums.worst_image = name
            if (known := self._sums.setdefault(key, sums)) is not sums:
                known.merge(sums)
        self._pending.clear()

    def fork(self) -> "CpuMeter":
        other = CpuMeter()
        other._sums = self._sums
        return other

    def sums(self) -> dict[str, Sums]:
        self.finish_image("")
        return self._sums

    def totals(self) -> dict[str, Stats]:
        return {key: to_stats(sums) for key, sums in self.sums().items()}


def piece_sums(
    reference: Array,
    actual: Array,
    channel_axis: ChannelAxis = "auto",
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    compiled: bool = True,
) -> Iterator[Sums]:
    """The sums of consecutive pieces of the tensors, in C order. Unequal shapes are refused, never broadcast."""
    shape = reference.shape
    if shape != actual.shape:
        raise InputError(f"cannot compare a tensor of shape {list(actual.shape)} with one of {list(shape)}")
    if not reference.size:
        return
    channels, run = channel_layout(shape, channel_axis)
    compiled &= _fits_float32(reference.dtype) & _fits_float32(actual.dtype)
    direct = reference.dtype == actual.dtype == _FLOAT32 and reference.flags.c_contiguous and actual.flags.c_contiguous

    def summed(piece: tuple[int, Array, Array]) -> list[Sums]:
        (offset, a, b), found = piece, []
        fused = _fused(a, b, offset, run, channels, rtol, atol) if compiled else None
        for x, y in [(a, b)] if fused else pieces(a, b, _WIDENED):
            sums, worst = fused or _exact(x, y, offset, run, channels, rtol, atol)
            if sums.finite:
                sums.worst_index = unravel(offset + worst, shape)
                sums.worst_reference, sums.worst_actual = float(x.item(worst)), float(y.item(worst))
            offset += x.size
            found.append(sums)
        return found

    offset, work = 0, []
    for a, b in pieces(reference, actual, _IN_PLACE if direct else _COPIED):
        work.append((offset, a, b))
        offset += a.size
    if reference.size < _THREADS_FROM:
        yield from chain.from_iterable(map(summed, work))
    else:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(min(cores(), _MOST_THREADS)) as pool:
            yield from chain.from_iterable(pool.map(summed, work))


def pieces(a: Array, b: Array, limit: int = _WIDENED) -> Iterator[tuple[Array, Array]]:
    """Views that cover both arrays in C order, of at most `limit` elements each."""
    if a.size <= limit:
        yield a, b
    elif step := limit // (a.size // len(a)):
        yield from ((a[i : i + step], b[i : i + step]) for i in range(0, len(a), step))
    else:
        for x, y in zip(a, b, strict=True):
            yield from pieces(x, y, limit)


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    index = []
    for length in reversed(shape):
        position, last = divmod(position, length)
        index.append(last)
    return tuple(reversed(index))


def widen(a: Array, b: Array) -> tuple[Array, Array]:
    """Flat copies in a float type that holds both exactly, and their difference and squares without overflow."""
    wide = any(x.dtype.itemsize >= 8 and _needs_long_double(x) for x in (a, b))
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        x, y = (side.astype(np.longdouble if wide else np.float64, order="C").reshape(-1) for side in (a, b))
    return x, y


def _needs_long_double(x: Array) -> bool:
    if x.dtype.kind in "iu":
        return max(int(x.max()), -int(x.min())) > 1 << 52
    peak = np.abs(x).max(where=np.isfinite(x), initial=0)
    return bool(peak and not 1e-100 < peak < 1e100)


def check_real(*dtypes: np.dtype) -> None:
    for dtype in dtypes:
        if not np.can_cast(dtype, np.float64):
            raise InputError(f"cannot compare tensors of type {dtype}")


@cache
def _fits_float32(dtype: np.dtype) -> bool:
    check_real(dtype)
    return bool(np.can_cast(dtype, _FLOAT32))


def _fused(
    a: Array, b: Array, offset: int, run: int, channels: int, rtol: float, atol: float
) -> tuple[Sums, int] | None:
    """The sums and the worst element's place, or `None` where float32 cannot give them."""
    a, b = kernel.as_float32(a), kernel.as_float32(b)
    scan, by_channel = kernel.scan(a, b, offset, run, channels or 1, rtol, atol)
    if not math.isfinite(scan.squared_error + scan.reference_squares + scan.actual_squares + scan.products):
        return None
    finite = a.size - int(scan.nonfinite)
    # The squares of smaller values underflow.
    tiny = finite and scan.actual_squares < 1e-24 and b.any(where=finite == a.size or np.isfinite(b))
    if tiny or 0 < scan.max_error < 1e-14 or 0 < scan.reference_peak < 1e-14:
        return None
    counts = int(scan.reference_nonfinite), int(scan.actual_nonfinite), int(scan.outside)
    sums = Sums(a.size, finite, *scan[:5], scan.max_error, scan.reference_peak, *counts)
    sums.channel_squares = by_channel if channels else None
    return sums, int(scan.worst)


def _exact(a: Array, b: Array, offset: int, run: int, channels: int, rtol: float, atol: float) -> tuple[Sums, int]:
    x, y = widen(a, b)
    sums = Sums(x.size, x.size)
    good_x, good_y = np.isfinite(x), np.isfinite(y)
    good = good_x & good_y
    if not good.all():
        sums.finite = int(good.sum())
        sums.reference_nonfinite, sums.actual_nonfinite = x.size - int(good_x.sum()), x.size - int(good_y.sum())
        x[~good] = y[~good] = 0
    error, size = np.abs(y - x), np.abs(x)
    worst = int(error.argmax())
    sums.absolute_error, sums.max_error, sums.reference_peak = error.sum(), error[worst], size.max()
    sums.outside = int(np.count_nonzero(error > atol + rtol * size))
    # Not `dot`, whose BLAS would start threads.
    sums.reference_squares, sums.actual_squares, sums.products, sums.squared_error = (
        np.einsum("i,i", *pair) for pair in ((x, x), (y, y), (x, y), (error, error))
    )
    if channels:
        starts = np.arange(-(offset % run), x.size, run)
        sums.channel_squares = np.zeros(channels, x.dtype)
        squares = np.add.reduceat(error * error, np.maximum(starts, 0))
        np.add.at(sums.channel_squares, (starts + offset) // run % channels, squares)
    return sums, worst if sums.max_error else int(good.argmax())
