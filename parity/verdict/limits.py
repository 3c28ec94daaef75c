"""What a precision may cost a tensor. docs/limits.md gives the reasons."""

from parity.core.case import Precision
from parity.core.stats import Stats

FLOOR: dict[Precision, float] = {"fp32": 1e-4, "tf32": 1e-3, "fp16": 1e-3, "bf16": 8e-3, "int8": 2e-3, "fp8": 2e-3}
"""Relative error that is always allowed: another order of summation, or one more rounding than the emulation has.

Around INT8 and FP8 layers, a runtime may use TF32 or FP16."""
ABSOLUTE_FLOOR = 2e-7
"""Fast sigmoids are accurate to about this, however small their result."""
MARGIN = 4.0
"""How many times the emulated RMS error is still that precision's."""
PEAK_MARGIN = 20.0
"""The same for the single worst element, which varies far more."""
COARSE_NOISE = 0.15
"""The share of its results in which a sound BF16, INT8 or FP8 engine may differ before a later stage is suspected."""


def relative_limit(stats: Stats, expected: float, precision: Precision) -> float:
    """The largest relative error that is no fault, for a tensor whose emulation is off by `expected`."""
    return MARGIN * expected + FLOOR[precision] + ABSOLUTE_FLOOR / max(stats.reference_rms, 1e-30)


def finite_error(stats: Stats | None) -> float:
    """0 for what was not measured."""
    return stats.finite_error if stats else 0.0


def peak_limit(stats: Stats, expected: float, precision: Precision) -> float:
    """The same for the worst element."""
    return PEAK_MARGIN * expected + 10 * (FLOOR[precision] * stats.reference_peak + ABSOLUTE_FLOOR)
