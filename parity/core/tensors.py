"""What flows between stages."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

DeviceArray: TypeAlias = Any
"""A NumPy array or a torch tensor, which may lie on the GPU."""

Tensors: TypeAlias = dict[str, Array]
"""One stage's outputs, in order. A lone tensor is keyed by its stage; the engine's are keyed by output name."""

Trace: TypeAlias = dict[str, Tensors]
"""The outputs of the stages that have run on one sample, by stage."""


@dataclass(frozen=True)
class Sample:
    """One input: an image, or a file of ready-made tensors."""

    name: str
    path: Path
    image: Array
    """`[H,W,3]` uint8 in BGR order, turned upright by its EXIF tag. Empty for a file of tensors."""

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[0], self.image.shape[1]


StageFunction: TypeAlias = Callable[[Sample, Trace], Tensors]
"""A stage as some backend runs it: reads the earlier outputs that it needs and returns its own."""


@dataclass(frozen=True)
class TensorSpec:
    """A graph's input or output. `None` stands for a dynamic dimension."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        """`shape`, with 1 for each dynamic dimension."""
        return tuple(size or 1 for size in self.shape)

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(a in (None, b) for a, b in zip(self.shape, shape, strict=True))


@dataclass(frozen=True)
class ShapeRange:
    """The smallest, usual and largest shape of a dynamic input."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def excludes(self, shape: tuple[int, ...]) -> str | None:
        """Why `shape` is not in the range, or `None` if it is."""
        sizes = zip(self.min, shape, self.max, strict=True)
        if len(shape) == len(self.min) and all(least <= size <= most for least, size, most in sizes):
            return None
        if self.min == self.max:
            return f"{list(shape)} is not its fixed shape, {list(self.min)}"
        return f"{list(shape)} is outside its profile, {list(self.min)} to {list(self.max)}"


def first(tensors: Tensors) -> Array:
    return next(iter(tensors.values()))


def bytes_of(tensors: Tensors) -> int:
    return sum(array.nbytes for array in tensors.values())


def all_finite(tensors: Tensors) -> bool:
    return all((np.isfinite(x) if isinstance(x, np.ndarray) else x.isfinite()).all() for x in tensors.values())


def as_floats(tensors: Tensors) -> Tensors:
    return {name: array.astype(np.float32, copy=False) for name, array in tensors.items()}


def specs_of(tensors: Tensors) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, array.dtype.name, array.shape) for name, array in tensors.items())


def to_numpy(tensor: DeviceArray) -> Array:
    """A host array. Torch's BF16 and FP8, which NumPy lacks, widen to float32."""
    if isinstance(tensor, np.ndarray):
        return tensor
    narrow = tensor.dtype.is_floating_point and tensor.dtype.itemsize < 4
    return (tensor.float() if narrow else tensor).numpy(force=True)
