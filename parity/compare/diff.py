"""Judging one tensor against another, with no model to say what the values mean.

Each element is held to its own limit, so large values (boxes) cannot hide an error in small ones (scores).
"""

import math
from itertools import dropwhile

import numpy as np

from parity.compare.diff_results import TensorDiff, Tolerance
from parity.compare.mixups import find_mixup, sample_positions
from parity.compare.stats import check_real, piece_sums, pieces, unravel, widen
from parity.compare.stats_sums import Sums, to_stats
from parity.core.errors import InputError
from parity.core.tensors import Array

DEFAULTS = {
    "float64": Tolerance(1e-9, 1e-9),
    "float32": Tolerance(3e-4, 1e-4),
    "float16": Tolerance(5e-3, 2e-3),
    "bfloat16": Tolerance(3e-2, 1e-2),
    "float8_e4m3fn": Tolerance(0.125, 2e-2),
    "float8_e5m2": Tolerance(0.25, 2e-2),
}
"""Room for a whole network's rounding, not one operation's. FP32's still refuses values rounded to FP16."""

KERNEL_FROM = 1 << 22
"""NumPy sums fewer elements in less time than the kernel takes to load."""

_SEARCHED = 1 << 20
"""Elements that are read again to find the one furthest past its limit."""


def check_limits(**limits: float | None) -> None:
    """Refuse a NaN or infinite limit, which would let everything pass."""
    for name, value in limits.items():
        if value is not None and not 0 <= value < 1e30:
            raise InputError(f"{name} must be a finite number of at least 0, not {value}")


def choose_tolerance(
    reference: Array, actual: Array, rtol: float | None = None, atol: float | None = None
) -> Tolerance:
    """The coarser type's default, or none for integers. Its `atol` shrinks with a tensor whose RMS is under 1."""
    check_limits(rtol=rtol, atol=atol)
    defaults = (DEFAULTS.get(side.dtype.name, Tolerance(0, 0)) for side in (reference, actual))
    default = max(defaults, key=lambda tolerance: tolerance.rtol)
    if atol is None:
        sample = np.abs(reference.flat[sample_positions(reference.size)].astype(np.float64))
        scale = math.hypot(*sample[np.isfinite(sample)].tolist()) / math.sqrt(max(len(sample), 1))
        atol = (default.atol if rtol is None else rtol) * min(scale, 1.0)
    return Tolerance(default.rtol if rtol is None else rtol, atol)


def diff_tensors(
    reference: Array, actual: Array, rtol: float | None = None, atol: float | None = None, compiled: bool | None = None
) -> TensorDiff:
    """Leading axes of length 1 may differ; any other difference in shape fails, and so does any NaN or infinity."""
    check_real(reference.dtype, actual.dtype)
    compiled = reference.size >= KERNEL_FROM if compiled is None else compiled
    if not reference.size and not actual.size:
        found = TensorDiff(status="skip", summary="both sides are empty")
    elif _significant(reference.shape) == _significant(actual.shape):
        found = _diff_values(reference, actual.reshape(reference.shape), rtol, atol, compiled)
    else:
        found = TensorDiff(
            status="fail", summary=f"the shape is {list(actual.shape)}, expected {list(reference.shape)}"
        )
    if found.status == "fail":
        found = _diff_mixed_up(reference, actual, rtol, atol, compiled) or found
    found.reference_type, found.actual_type = describe_type(reference), describe_type(actual)
    return found


def describe_type(tensor: Array) -> str:
    return f"{tensor.dtype.name}[{','.join(map(str, tensor.shape))}]"


def _significant(shape: tuple[int, ...]) -> list[int]:
    return list(dropwhile(lambda length: length == 1, shape))


def _diff_mixed_up(
    reference: Array, actual: Array, rtol: float | None, atol: float | None, compiled: bool
) -> TensorDiff | None:
    if _significant(reference.shape) == _significant(actual.shape):
        actual = actual.reshape(reference.shape)
    if mixup := find_mixup(reference, actual):
        words, found = mixup.description, _diff_values(reference, mixup.restore(), rtol, atol, compiled)
    elif (mixup := find_mixup(actual, reference)) and mixup.kind == "dtype":
        words = f"in the reference, {mixup.description}"
        found = _diff_values(mixup.restore(), actual, rtol, atol, compiled)
    else:
        return None
    values = "the half that is there matches" if mixup.partial else "the values match"
    found.summary = f"{words}; with that undone, {values if found.status == 'pass' else found.summary}"
    found.status, found.cause = "fail", "buffer-dtype" if mixup.kind == "dtype" else "memory-layout"
    return found


def _diff_values(reference: Array, actual: Array, rtol: float | None, atol: float | None, compiled: bool) -> TensorDiff:
    tolerance = choose_tolerance(reference, actual, rtol, atol)
    sums, suspects = Sums(), []
    for piece in piece_sums(reference, actual, rtol=tolerance.rtol, atol=tolerance.atol, compiled=compiled):
        if piece.outside:
            suspects.append((-piece.outside, sums.count, sums.count + piece.count))
        sums.merge(piece)
    problems = [
        f"{count:,} NaN or infinite in the {side}"
        for side, count in (("reference", sums.reference_nonfinite), ("actual tensor", sums.actual_nonfinite))
        if count
    ]
    if sums.outside:
        worst = _furthest_outside(reference, actual, tolerance, suspects)
        problems.append(f"{sums.outside:,} of {sums.count:,} values are out of tolerance; {worst}")
    summary = "; ".join(problems) or ("within tolerance" if sums.max_error else "identical")
    return TensorDiff(status="fail" if problems else "pass", summary=summary, tolerance=tolerance, stats=to_stats(sums))


def _furthest_outside(
    reference: Array, actual: Array, tolerance: Tolerance, suspects: list[tuple[int, int, int]]
) -> str:
    """The element that is most times its limit, within the pieces that have the most outside it."""
    found, searched = [], 0
    for _, start, stop in sorted(suspects):
        if searched >= _SEARCHED:
            break
        searched += stop - start
        left, right = (side.reshape(-1) if side.flags.c_contiguous else side.flat for side in (reference, actual))
        for a, b in pieces(left[start:stop], right[start:stop]):
            x, y = widen(a, b)
            with np.errstate(all="ignore"):
                error, limit = np.abs(y - x), tolerance.atol + tolerance.rtol * np.abs(x)
                times = np.where(np.isfinite(error), error / np.maximum(limit, 1e-200), -1)
            worst = int(times.argmax())
            found.append((times[worst], -(start + worst), float(limit[worst])))
            start += a.size
    _, position, allowed = max(found)
    index = unravel(-position, reference.shape)
    return f"{list(index)} is {actual[index]!s}, expected {reference[index]!s} ± {allowed:.2g}"
