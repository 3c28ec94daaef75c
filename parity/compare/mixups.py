"""Recognising a tensor that holds the right values in the wrong order, or the right bytes under the wrong type."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Literal

import numpy as np

from parity.core.tensors import Array

_SAMPLE = 4096
_HIGHEST_RANK = 5
_RESIDUAL = 0.05
"""Once undone, a mix-up leaves at most this share of the reference's spread: room for a lower precision's noise."""
_GAIN = 10
"""It must also shrink the error this many times."""


@dataclass(frozen=True)
class Mixup:
    kind: Literal["layout", "dtype"]
    """`dtype` also where both are wrong."""
    description: str
    axes: tuple[int, ...] | None
    """The order of the reference's axes in which the values lie, if that is the mix-up."""
    partial: bool
    """Only the first half of the values reached the file. `restore` takes the rest from the reference."""
    restore: Callable[[], Array]
    """The tensor with the mix-up undone, in the reference's shape."""


def sample_positions(size: int) -> Array:
    """Flat positions spread by the golden ratio, since a fixed step could fall in one column."""
    if size <= _SAMPLE:
        return np.arange(size)
    return np.sort((np.arange(_SAMPLE) * 0.6180339887498949 % 1 * size).astype(np.intp))


def find_mixup(reference: Array, actual: Array) -> Mixup | None:
    """The mix-up whose undoing brings `actual` close to `reference`, judged on a sample of the values.

    What it restores may still differ by noise or by a second fault: judge that as any other tensor.
    """
    if not reference.size or not actual.size:
        return None
    positions = sample_positions(reference.size)
    shape = reference.shape or (1,)
    with np.errstate(all="ignore"):
        wanted = reference.flat[positions].astype(np.float64)
        positions, wanted = positions[np.isfinite(wanted)], wanted[np.isfinite(wanted)]
        if not len(wanted):
            return None
        limit = _RESIDUAL * (wanted.std() or abs(wanted[0]))
        if actual.shape == reference.shape:
            limit = min(limit, _error(wanted, actual.flat[positions]) / _GAIN)
        best = None
        orders = list(_orders(shape, actual.shape))
        for retyped, values, decode in _readings(actual, reference.size):
            partial = values.size < reference.size
            for reordered, axes, source, undo in orders[:1] if partial else orders:
                places = source(positions)
                known = places < values.size
                error = _error(wanted[known], decode(values.flat[places[known]]))
                if error < limit and (retyped or reordered):
                    limit = error / 2  # A later, less plain explanation has to be clearly better.
                    words = [retyped] if retyped and not axes and undo is orders[0][3] else [retyped, reordered]
                    restore = _restorer(reference, values, decode, undo)
                    best = Mixup(
                        "dtype" if retyped else "layout", "; ".join(filter(None, words)), axes, partial, restore
                    )
    return best


_Step = Callable[[Array], Array]


def _error(wanted: Array, got: Array) -> float:
    error = float(np.sqrt(np.mean((got.astype(np.float64) - wanted) ** 2))) if len(wanted) else math.inf
    return error if math.isfinite(error) else math.inf


def _restorer(reference: Array, values: Array, decode: _Step, undo: _Step) -> Callable[[], Array]:
    def restore() -> Array:
        decoded = decode(values)
        if decoded.size < reference.size:
            decoded = np.concatenate([decoded, reference.flat[decoded.size :]])
        return undo(decoded).reshape(reference.shape)

    return restore


def _same(values: Array) -> Array:
    return values


def _from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _readings(actual: Array, size: int) -> Iterator[tuple[str, Array, _Step]]:
    """Other ways to read `actual`: in words, the stored elements, and what makes numbers of them."""
    own = actual.dtype.name
    if actual.size == size:
        yield "", actual, _same
        if actual.dtype.itemsize > 2:
            yield f"float16 bits converted to {own} as integers", actual, lambda x: x.astype(np.uint16).view(np.float16)
    if not actual.flags.c_contiguous:
        return
    data = actual.reshape(-1).view(np.uint8)
    for name, stored in (("float16", "f2"), ("bfloat16", "u2"), ("float32", "f4"), ("float64", "f8"), ("int32", "i4")):
        width = np.dtype(stored).itemsize
        count = len(data) // width
        # A buffer read as a type twice as wide is followed by junk; as one half as wide, it is cut short.
        if name != own and (count == size or (actual.size == size and count in (2 * size, size // 2))):
            verb = "saved" if actual.dtype.kind in "iu" else "read"
            values = data[: min(count, size) * width].view(stored)
            yield f"{name} {verb} as {own}", values, _from_bfloat16 if name == "bfloat16" else _same


def _orders(
    shape: tuple[int, ...], given: tuple[int, ...]
) -> Iterator[tuple[str, tuple[int, ...] | None, _Step, _Step]]:
    """Other orders of the values: in words, the axes, where each flat position went, and how to undo it."""
    yield f"the same values in the same order, shaped {list(given)}" * (given != shape), None, _same, _same
    moving = [axis for axis, length in enumerate(shape) if length > 1]
    if len(moving) > _HIGHEST_RANK:
        return
    places = [dict(zip(moving, order, strict=True)) for order in permutations(moving)][1:]
    orders = [tuple(place.get(axis, axis) for axis in range(len(shape))) for place in places]
    for axes in orders:
        yield _transposed(shape, given, axes)
    if given == shape:
        yield from (_misread(shape, axes) for axes in orders)


def _transposed(
    shape: tuple[int, ...], given: tuple[int, ...], axes: tuple[int, ...]
) -> tuple[str, tuple[int, ...], _Step, _Step]:
    """The values lie as in `reference.transpose(axes)`."""
    stored = tuple(shape[axis] for axis in axes)
    labelled = [n for n in stored if n > 1] != [n for n in given if n > 1]

    def source(positions: Array) -> Array:
        index = np.unravel_index(positions, shape)
        return np.asarray(np.ravel_multi_index([index[axis] for axis in axes], stored))

    words = f"transposed: the values lie as {list(stored)}, axes {list(axes)}" + f", labelled {list(given)}" * labelled
    return words, axes, source, lambda values: values.reshape(stored).transpose(np.argsort(axes))


def _misread(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[str, None, _Step, _Step]:
    """The buffer was in the right order, but was taken for one in the order `axes` and transposed back."""
    assumed = tuple(shape[axis] for axis in axes)

    def source(positions: Array) -> Array:
        index = np.unravel_index(positions, assumed)
        return np.asarray(np.ravel_multi_index([index[axis] for axis in np.argsort(axes)], shape))

    words = f"transposed: a {list(shape)} buffer was walked as {list(assumed)}"
    return words, None, source, lambda values: values.reshape(shape).transpose(axes)
