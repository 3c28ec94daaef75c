"""Assertions for your own tests. Both take NumPy arrays or torch tensors, the actual value first."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from parity.commands.diff import as_rows, diff_detections
from parity.compare.detections import match
from parity.compare.diff import diff_tensors
from parity.core.tensors import Array, to_numpy
from parity.io.formats.buffers import dtype_named

_ROWS_SHOWN = 5


def assert_tensors_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None, allow_empty: bool = False
) -> None:
    """Each element must be within `atol + rtol * |expected|`; the defaults follow the coarser type.

    Dicts and sequences of tensors are compared item by item. NaN or infinity on either side fails, as do
    shapes that would broadcast and, unless `allow_empty`, having nothing to compare.
    """
    __tracebackhide__ = True
    got, wanted = dict(_leaves(actual)), dict(_leaves(expected))
    problems = [f"{name or 'the tensor'}: missing" for name in wanted if name not in got]
    problems += [f"{name or 'the tensor'}: not expected" for name in got if name not in wanted]
    found = {name: diff_tensors(wanted[name], got[name], rtol, atol) for name in wanted if name in got}
    for name, diff in found.items():
        if diff.status == "fail":
            limit = f" ({diff.tolerance})" if diff.tolerance else ""
            problems.append(f"{name or diff.actual_type}: {diff.summary}{limit}")
    if problems:
        raise AssertionError("\n  ".join(["tensors differ", *problems]))
    if not allow_empty and all(diff.status == "skip" for diff in found.values()):
        raise AssertionError("nothing was compared: both sides are empty; pass allow_empty=True if that is right")


def assert_detections_match(
    actual: Any,
    expected: Any,
    *,
    pixels: float = 1.0,
    score: float = 0.01,
    threshold: float | None = None,
    allow_empty: bool = False,
) -> None:
    """Each row of x1, y1, x2, y2, score, class must have a twin of its class within `pixels` and `score`, in any order.

    Given the score `threshold` that both sides used, a row within `score` of it may be on one side only.
    """
    __tracebackhide__ = True
    got, wanted = _array(actual), _array(expected)
    diff = diff_detections(wanted, got, pixels, score, threshold)
    if diff.status == "skip" and not allow_empty:
        raise AssertionError(
            "nothing was compared: neither side has a detection; pass allow_empty=True if that is right"
        )
    if diff.status == "fail":
        rows = list(_changed_rows(as_rows(wanted), as_rows(got), pixels, score))[:_ROWS_SHOWN]
        heading = f"detections differ: {diff.summary} (actual {diff.actual_type}, expected {diff.reference_type})"
        raise AssertionError("\n  ".join([heading, *rows]))


def _changed_rows(wanted: Array | None, got: Array | None, pixels: float, score: float) -> Iterator[str]:
    if wanted is None or got is None:
        return
    matches = match(wanted, got)
    yield from (f"lost: {_row(row)}" for row in matches.lost)
    yield from (f"new: {_row(row)}" for row in matches.new)
    for change, before, after in zip(matches.changes(pixels, score), *matches.pairs, strict=True):
        if change != "kept":
            yield f"{change}: {_row(after)}, expected {_row(before)}"


def _row(row: Array) -> str:
    return f"class {row[5]:g} at [{', '.join(f'{corner:.1f}' for corner in row[:4])}] scoring {row[4]:.3f}"


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Array]]:
    """A list of numbers is one tensor; a list of tensors is several."""
    if isinstance(value, list | tuple) and any(isinstance(v, Mapping) or getattr(v, "ndim", 0) for v in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{name}[{key!r}]")
    else:
        yield name, _array(value)


def _array(value: Any) -> Array:
    """A torch tensor keeps its own type, which sets the default tolerance."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    return to_numpy(value).astype(dtype_named(str(value.dtype).removeprefix("torch.")), copy=False)
