"""Headerless files, whose shape and type stand in their name or are expected by the caller."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parity.core.errors import InputError
from parity.core.tensors import Array, Tensors, TensorSpec
from parity.io.formats.buffers import DTYPE_NAMES, dtype_named, view

SUFFIXES = (".bin", ".raw")

_DTYPE = "|".join(DTYPE_NAMES)
_BINDING = re.compile(rf"(?P<name>.+)\.(?P<role>input|output)\.(?P<shape>[\d.]*)\.(?P<dtype>{_DTYPE})", re.I)
_TAGGED = re.compile(
    rf"(?P<name>.+?)(?:[._-](?P<before>{_DTYPE}))??(?:[._-](?P<shape>\d+(?:x\d+)+))?(?:[._-](?P<dtype>{_DTYPE}))?",
    re.I | re.S,
)


class RawName(NamedTuple):
    """What a file's stem states: `engine.1x84x8400.fp16`, or trtexec's `output0.output.1.84.8400.fp32`."""

    name: str
    shape: tuple[int, ...] | None
    dtype: str | None
    role: str | None
    """`input` or `output`, for a binding of trtexec's."""


def parse_name(stem: str) -> RawName:
    found = _BINDING.fullmatch(stem) or _TAGGED.fullmatch(stem)
    parts = found.groupdict() if found else {"name": stem}
    shape = None if parts.get("shape") is None else tuple(map(int, re.findall(r"\d+", parts["shape"])))
    return RawName(
        parts["name"], shape, parts.get("dtype") or parts.get("before"), parts.get("role", "").lower() or None
    )


def read_raw(stem: str, data: memoryview, expected: Sequence[TensorSpec]) -> Tensors:
    """One tensor, or all of several `expected` ones end to end if the name picks none of them."""
    stated = parse_name(stem)
    try:
        return _read_as(stated, data, expected)
    except InputError:
        # The tags of `out_fp16.bin` or `input_640x640.bin` may describe the engine, not the file. Its size tells.
        if not stated.role and len(expected) == 1 and None not in expected[0].shape:
            with contextlib.suppress(InputError):
                return {stated.name: _read(data, expected[0], None)}
        raise


def _read_as(stated: RawName, data: memoryview, expected: Sequence[TensorSpec]) -> Tensors:
    specs = [spec for spec in expected if spec.name == stated.name] or list(expected)
    if stated.shape is not None:
        specs = [TensorSpec(stated.name, specs[0].dtype if specs else "float32", stated.shape)]
    if not specs:
        raise InputError(f"has no header, so its shape must be stated, as in {stated.name}.1x84x8400.fp32.bin")
    if len(specs) == 1:
        return {stated.name: _read(data, specs[0], stated.dtype)}
    tensors, start = {}, 0
    for spec in specs:
        if None in spec.shape:
            raise InputError(f"has no header, and the size of {spec.name!r} varies; write one file per tensor")
        dtype = dtype_named(stated.dtype or spec.dtype)
        end = len(data) if spec is specs[-1] else start + _fixed_size(spec) * dtype.itemsize
        tensors[spec.name], start = view(data[start:end], dtype, spec.shape), end
    return tensors


def _fixed_size(spec: TensorSpec) -> int:
    return math.prod(length for length in spec.shape if length is not None)


def _read(data: memoryview, spec: TensorSpec, stated_dtype: str | None) -> Array:
    dtype, size = dtype_named(stated_dtype or spec.dtype), _fixed_size(spec)
    if spec.shape.count(None) > 1:
        raise InputError("has no header, and more than one of its dimensions varies; state its shape in its name")
    if None in spec.shape:
        rows, rest = divmod(len(data), max(size * dtype.itemsize, 1))
        if rest:
            raise InputError(f"is truncated: {len(data):,} bytes are no whole number of rows of {size} {dtype.name}")
        return view(data, dtype, [rows if length is None else length for length in spec.shape])
    if not data and size:
        raise InputError("is empty")
    if not stated_dtype and dtype == np.float16 and len(data) == 4 * size:
        dtype = np.dtype(np.float32)
    elif not stated_dtype and dtype == np.float32 and len(data) == 2 * size and _holds_halves(data):
        dtype = np.dtype(np.float16)
    return view(data, dtype, spec.shape)


def _holds_halves(data: memoryview) -> bool:
    """Tells FP16 from a float32 file cut in half, whose low words are all zero or now and then read as NaN."""
    halves = np.frombuffer(data[: 1 << 22], np.float16)
    return not np.isnan(halves).any() and bool(halves[::2].any())
