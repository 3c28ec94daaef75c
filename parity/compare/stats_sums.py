"""Raw sums over a pair of tensors, and the step from them to `Stats`. The CPU and GPU meters share both."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from parity.core.stats import Stats
from parity.core.tensors import Array

ChannelAxis: TypeAlias = int | Literal["auto"] | None


def channel_layout(shape: tuple[int, ...], axis: ChannelAxis = "auto") -> tuple[int, int]:
    """The number of channels (0 for none), and how many consecutive elements share one."""
    if axis == "auto":
        axis = 1 if len(shape) >= 3 else None
    if axis is None:
        return 0, math.prod(shape)
    return shape[axis], math.prod(shape[axis:][1:])


@dataclass(slots=True)
class Sums:
    """Sums over the elements that are finite on both sides. The error is `actual - reference`."""

    count: int = 0
    """All elements."""
    finite: int = 0
    """Those that are finite on both sides."""
    absolute_error: float = 0.0
    squared_error: float = 0.0
    reference_squares: float = 0.0
    actual_squares: float = 0.0
    products: float = 0.0
    max_error: float = 0.0
    reference_peak: float = 0.0
    reference_nonfinite: int = 0
    actual_nonfinite: int = 0
    outside: int = 0
    """Finite elements past the tolerance, where one was given."""
    worst_index: tuple[int, ...] = ()
    worst_reference: float = 0.0
    worst_actual: float = 0.0
    worst_image: str = ""
    channel_squares: Array | None = None
    """Squared error by channel."""

    @classmethod
    def of(cls, parts: Iterable["Sums"]) -> "Sums":
        """The sum of `parts`, built in the first of them."""
        remaining = iter(parts)
        total = next(remaining, None) or cls()
        for part in remaining:
            total.merge(part)
        return total

    def merge(self, other: "Sums") -> None:
        """Add another image, or another piece of the tensor. Channels are dropped if their number changes."""
        if other.finite and (other.max_error > self.max_error or not self.finite):
            self.max_error, self.worst_index, self.worst_image = other.max_error, other.worst_index, other.worst_image
            self.worst_reference, self.worst_actual = other.worst_reference, other.worst_actual
        ours, theirs = self.channel_squares, other.channel_squares
        if not self.count:
            self.channel_squares = theirs
        elif other.count:
            alike = ours is not None and theirs is not None and len(ours) == len(theirs)
            self.channel_squares = np.add(ours, theirs) if alike else None  # type: ignore[arg-type]
        self.count += other.count
        self.finite += other.finite
        self.absolute_error += other.absolute_error
        self.squared_error += other.squared_error
        self.reference_squares += other.reference_squares
        self.actual_squares += other.actual_squares
        self.products += other.products
        self.reference_peak = max(self.reference_peak, other.reference_peak)
        self.reference_nonfinite += other.reference_nonfinite
        self.actual_nonfinite += other.actual_nonfinite
        self.outside += other.outside


def to_stats(sums: Sums) -> Stats:
    """Every figure is finite, so that it survives JSON and no comparison with a limit meets a NaN."""
    finite = max(sums.finite, 1)
    error, reference, actual = (np.sqrt(x) for x in (sums.squared_error, sums.reference_squares, sums.actual_squares))
    cosine = None
    if reference and actual:
        # Near 1, the error's own sum has the digits that the products have lost.
        near = 1 - (error / reference * (error / actual) - (1 - actual / reference) * (reference / actual - 1)) / 2
        cosine = min(max(float(near if error < reference / 2 else sums.products / reference / actual), -1.0), 1.0)
    channels = sums.channel_squares if sums.count else None
    by_channel = np.empty(0) if channels is None else np.sqrt(channels * (len(channels) / sums.count))
    return Stats(
        count=sums.count,
        max_error=_capped(sums.max_error),
        mean_error=_capped(sums.absolute_error / finite),
        rms_error=_capped(error / math.sqrt(finite)),
        reference_rms=_capped(reference / math.sqrt(finite)),
        reference_peak=_capped(sums.reference_peak),
        snr_db=float(20 * (np.log10(reference) - np.log10(error))) if error and reference else None,
        cosine=cosine,
        reference_nonfinite=sums.reference_nonfinite,
        actual_nonfinite=sums.actual_nonfinite,
        worst_index=sums.worst_index,
        worst_reference=sums.worst_reference,
        worst_actual=sums.worst_actual,
        worst_channel=None if channels is None else int(channels.argmax()),
        worst_image=sums.worst_image,
        channel_errors=np.minimum(by_channel, sys.float_info.max).astype(np.float64).tolist(),
    )


def _capped(value: Any) -> float:
    return float(min(value, sys.float_info.max))
