"""Seeded inputs that are valid for a model: token ids within its table, masks with padding, several sizes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from parity.core.errors import InputError, unknown
from parity.core.tensors import Array, Tensors
from parity.io.samples import TensorSamples
from parity.io.signature import ModelInput, Signature, is_mask

T = TypeVar("T")

COUNT, MOST_INPUTS, MOST_VALUES = 8, 10_000, 500_000_000

_BATCHES = (2, 1, 3, 1)
_LENGTHS = (16, 9, 33, 24, 5, 64, 12, 48)
_HEIGHTS, _WIDTHS = (224, 160, 256, 192), (224, 256, 192, 160)
_KNOWN_LENGTHS = {"input_features": (3000,), "input_values": (16000, 8000, 24000)}
"""Speech models: Whisper takes 30 seconds exactly, and the others need more than a few samples."""


def generate(signature: Signature, count: int, shapes: str | None, ranges: str | None) -> TensorSamples:
    """`shapes` and `ranges` are the options' texts. Without a signature, `shapes` names float inputs."""
    if count > MOST_INPUTS:
        raise InputError(f"{count:,} inputs are more than the {MOST_INPUTS:,} that Parity generates; lower --limit")
    sizes = _by_input(shapes, "--input-shapes", "x:1x3x224x224", signature, _shape)
    signature = signature or tuple(ModelInput(name, "float32", shape) for name, shape in sizes.items())
    bounds = _by_input(ranges, "--input-ranges", "x:0..255", signature, _range)
    for spec in signature:
        if spec.dtype == "object":
            raise InputError(f"the input {spec.name} takes strings, which Parity cannot generate or compare")
        if spec.name in sizes and spec.shape and not spec.accepts(sizes[spec.name]):
            raise InputError(f"--input-shapes: {spec.name} takes {_text(spec.shape)}, not {_text(sizes[spec.name])}")
        if np.prod(sizes.get(spec.name, spec.sizes), dtype=np.float64) > MOST_VALUES:
            raise InputError(f"the input {spec.name} would be past the limit of {MOST_VALUES:,} values")
    fixed = [replace(spec, shape=sizes.get(spec.name, spec.shape)) for spec in signature]
    names = {f"generated_{index:0{len(str(count - 1))}}": index for index in range(count)}

    def load(name: str) -> Tensors:
        index = names[name]
        generator = np.random.default_rng(index)
        return {
            spec.name: _values(spec, _sized(spec, fixed, index), bounds.get(spec.name), generator) for spec in fixed
        }

    return TensorSamples(dict.fromkeys(names, Path("generated inputs")), load, generated=True)


def _sized(spec: ModelInput, all_inputs: Sequence[ModelInput], index: int) -> tuple[int, ...]:
    """Exporters name one axis differently in each input, so axes are tied by their place and not by their names."""
    shape, rank = list(spec.shape), len(spec.shape)
    for axis in (axis for axis, size in enumerate(shape) if size is None):
        alike = (other.shape for other in all_inputs if other.shape and (axis == 0 or len(other.shape) == rank))
        sizes: Sequence[int] = _KNOWN_LENGTHS.get(spec.name, _LENGTHS)
        if spec.name.startswith("past") and axis:
            sizes = (0,)  # A decoder's cache starts empty.
        elif known := next((other[axis] for other in alike if other[axis] and axis < 2), None):
            sizes = (known,)
        elif axis == 0:
            sizes = _BATCHES
        elif rank == 4 and not is_mask(spec.name):
            sizes = (
                (3,)
                if axis == 1 and spec.shape[3] != 3
                else _WIDTHS
                if None in spec.shape[axis - 1 : axis]
                else _HEIGHTS
            )
        shape[axis] = sizes[index % len(sizes)]
    return tuple(size or 0 for size in shape)


def _values(
    spec: ModelInput, shape: tuple[int, ...], bounds: tuple[float, float] | None, generator: np.random.Generator
) -> Array:
    name, kind = spec.name.lower(), np.dtype(spec.dtype).kind
    if bounds is None and is_mask(name) and len(shape) == 2:
        lengths = generator.integers((shape[1] + 1) // 2, max(shape[1], 2), (shape[0], 1))
        values: Array = np.arange(shape[1]) < lengths
    elif bounds is None and "position" in name and kind in "iu" and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    elif bounds is None and name.startswith("use_cache"):
        values = np.zeros(shape)
    elif kind == "f":
        low, high = bounds or (0, 1)
        values = generator.random(shape, np.float32) * (high - low) + low
    else:
        low, high = bounds or (0, (spec.table or (256 if spec.dtype == "uint8" else 2)) - 1)
        if spec.table and high >= spec.table:
            raise InputError(
                f"--input-ranges: {spec.name} indexes a table of {spec.table:,} rows, so {high:g} is too high"
            )
        values = generator.integers(int(low), int(high), shape, endpoint=True)
    return np.array(values, spec.dtype, order="C")


def _by_input(
    text: str | None, option: str, example: str, signature: Signature, read: Callable[[str], T]
) -> dict[str, T]:
    """Entries such as `x:1x3x8x8`, or Polygraphy's `x:[1,3,8,8]`. One without a name is for every input."""
    found, names = dict[str, T](), [spec.name for spec in signature]
    for entry in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text or ""):
        name, _, value = entry.rpartition(":")
        if name and names and name not in names:
            raise InputError(f"{option}: {unknown('input', name, names)}")
        try:
            found |= dict.fromkeys([name] if name else names or ["input"], read(value.strip("[]")))
        except ValueError:
            raise InputError(f"{option}: {entry!r} is not like {example}") from None
    return found


def _shape(text: str) -> tuple[int, ...]:
    if min(shape := tuple(map(int, re.split(r"[xX,]", text)))) < 1:
        raise ValueError(text)
    return shape


def _range(text: str) -> tuple[float, float]:
    low, high = map(float, re.split(r"\.\.|,", text))
    if not -np.inf < low <= high < np.inf:
        raise ValueError(text)
    return low, high


def _text(shape: tuple[int | None, ...]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape)
