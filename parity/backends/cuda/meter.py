"""Measuring how tensors differ, on the GPU: two launches for all of an image's pairs, and no wait until the end."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from parity.backends.cuda import runtime
from parity.compare.stats import unravel
from parity.compare.stats_sums import Sums, channel_layout, to_stats
from parity.core.errors import InputError
from parity.core.stats import Stats
from parity.core.tensors import Array, DeviceArray

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3}
_SUMS, _TOTALS, _SCAN_THREADS, _FOLD_THREADS = 11, 14, 128, 1024
"""As in `statistics.cu`: the doubles in its two structs, and its block sizes."""
PIECE = 16384
"""Elements for one warp."""
_HELD_ELEMENTS = 1 << 27
"""Pairs are kept alive until they are measured, so past this many elements they are measured at once."""


@dataclass(slots=True)
class _Account:
    """The running totals of one key at one shape."""

    totals: torch.Tensor
    size: int
    layout: tuple[int, int, int]
    """Runs, their length, and channels."""
    pieces: int
    pairs: int = 0


class GpuMeter:
    """A `Meter` for CUDA tensors. Anything else is uploaded first."""

    def __init__(self) -> None:
        self._accounts: dict[tuple[str, tuple[int, ...]], _Account] = {}
        self._images: list[str] = []
        self._pending: dict[str, tuple[torch.Tensor, torch.Tensor, _Account]] = {}
        self._held = 0

    def add(self, key: str, reference: DeviceArray, actual: DeviceArray) -> None:
        shape = reference.shape
        if shape != actual.shape:
            raise InputError(f"cannot compare a tensor of shape {list(actual.shape)} with one of {list(shape)}")
        account = self._accounts.get((key, shape)) or self._open(key, tuple(shape))
        if key in self._pending or self._held > _HELD_ELEMENTS:
            self._measure()
        if account.size:
            account.pairs += 1
            self._held += account.size
            self._pending[key] = _readable(reference), _readable(actual), account

    def finish_image(self, name: str) -> None:
        self._measure()
        self._images.append(name)

    def fork(self) -> "GpuMeter":
        """Itself: a GPU takes one image at a time."""
        return self

    def totals(self) -> dict[str, Stats]:
        return {key: to_stats(sums) for key, sums in self.sums().items()}

    def sums(self) -> dict[str, Sums]:
        self.finish_image("")
        if not self._accounts:
            return {}
        figures = torch.cat([account.totals for account in self._accounts.values()]).cpu().numpy()
        merged: dict[str, Sums] = {}
        for (key, shape), account in self._accounts.items():
            own, figures = figures[: len(account.totals)], figures[len(account.totals) :]
            merged.setdefault(key, Sums()).merge(self._sums(own, account.pairs * account.size, shape))
        return merged

    def _open(self, key: str, shape: tuple[int, ...]) -> _Account:
        size, (channels, run) = math.prod(shape), channel_layout(shape)
        runs = size // max(run, 1)
        totals = runtime.empty(_TOTALS + channels, dtype=torch.float64).zero_()
        account = self._accounts[key, shape] = _Account(
            totals, size, (runs, run, channels), runs * runtime.blocks(run, PIECE)
        )
        return account

    def _measure(self) -> None:
        if not self._pending:
            return
        fields: list[int] = []
        pieces = 0
        for a, b, account in self._pending.values():
            fields += a.data_ptr(), b.data_ptr(), _TYPES[a.dtype], _TYPES[b.dtype]
            fields += *account.layout, pieces, account.totals.data_ptr()
            pieces += account.pieces
        pairs, count = runtime.table(np.array(fields, np.int64)), len(self._pending)
        sums = runtime.empty(pieces, _SUMS, dtype=torch.float64)
        scan, fold = runtime.kernel("statistics.cu", "scan_pieces"), runtime.kernel("statistics.cu", "fold_pieces")
        scan(
            (runtime.blocks(pieces * 32, _SCAN_THREADS), 1, 1), (_SCAN_THREADS, 1, 1), pairs, count, PIECE, pieces, sums
        )
        fold((count, 1, 1), (_FOLD_THREADS, 1, 1), pairs, PIECE, sums, len(self._images) + 1)
        self._pending.clear()
        self._held = 0

    def _sums(self, figures: Array, count: int, shape: tuple[int, ...]) -> Sums:
        *errors, skipped, bad_reference, bad_actual, worst, reference, actual, image = figures[:_TOTALS].tolist()
        sums = Sums(count, count - int(skipped), *errors)
        sums.reference_nonfinite, sums.actual_nonfinite = int(bad_reference), int(bad_actual)
        sums.channel_squares = figures[_TOTALS:] if len(figures) > _TOTALS else None
        if image:
            sums.worst_index, sums.worst_image = unravel(int(worst), shape), self._images[int(image) - 1]
            sums.worst_reference, sums.worst_actual = reference, actual
        return sums


def _readable(tensor: DeviceArray) -> torch.Tensor:
    """Contiguous, on the GPU, and in a type that the kernel reads."""
    if not (isinstance(tensor, torch.Tensor) and tensor.is_cuda and tensor.is_contiguous()):
        tensor = runtime.to_device(tensor)
    if tensor.dtype in _TYPES:
        return tensor
    if tensor.is_complex():
        raise InputError(f"cannot compare tensors of type {tensor.dtype}")
    return tensor.float() if tensor.element_size() < 4 else tensor.double()
