"""What the readers share: limits, memory maps and checked views of bytes."""

import math
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from parity.core.errors import InputError, unknown

T = TypeVar("T")

MAX_TENSOR_BYTES = 16 << 30
MAX_UNPACKED_BYTES = 2 << 30
"""For what cannot be memory-mapped: a JSON file, or the compressed members of one archive."""
MAX_TENSORS = 100_000

PICKLED = "is pickled, and Parity unpickles nothing; save plain arrays as .npy or .safetensors"

_SPELLINGS = {
    "float64": "f64 fp64 double",
    "float32": "f32 fp32 float",
    "float16": "f16 fp16 half",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8 f8_e4m3",
    "float8_e5m2": "f8_e5m2",
    "bool": "",
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others.split())}


class NotADumpError(InputError):
    """A sound file that holds something other than tensors."""


def dtype_named(spelling: str) -> np.dtype:
    """The type that NumPy, TensorRT or safetensors spells so."""
    name = DTYPE_NAMES.get(spelling.lower())
    if name is None:
        raise unknown("element type", spelling, DTYPE_NAMES)
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def mapped(path: Path) -> memoryview:
    """The file's bytes, read-only. The map lasts as long as any view of it."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")


def checked_shape(shape: Any, itemsize: int) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(type(length) is int and length >= 0 for length in shape):
        raise InputError(f"has the invalid shape {str(shape)[:80]}")
    check_size(math.prod(shape) * itemsize, MAX_TENSOR_BYTES, f"a tensor of shape {list(shape)}")
    return tuple(shape)


def check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise InputError(f"is too large: {what} takes {size:,} bytes, past the limit of {limit >> 30} GiB")


def view(data: memoryview, dtype: np.dtype, shape: Any, fortran: bool = False) -> np.ndarray:
    """`data` as an array, which it must fill exactly."""
    shape = checked_shape(shape, dtype.itemsize)
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        cause = "is truncated" if len(data) < needed else "is too long"
        raise InputError(f"{cause}: {dtype.name} {list(shape)} takes {needed:,} bytes, and there are {len(data):,}")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def unique(pairs: Iterable[tuple[str, T]], hint: str = "") -> dict[str, T]:
    """A dict that refuses a repeated key, where other readers silently keep the last."""
    found: dict[str, T] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"has the duplicate key {key!r}{hint}")
        if len(found) == MAX_TENSORS:
            raise InputError(f"is too large: it holds more than {MAX_TENSORS:,} tensors")
        found[key] = value
    return found
