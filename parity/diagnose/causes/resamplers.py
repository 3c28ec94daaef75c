"""The ways in which deployments resize an image."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

import cv2
import numpy as np
from PIL import Image

from parity.core.case import PreprocessSettings
from parity.core.tensors import Array
from parity.stages.sampling import cubic

Rows: TypeAlias = Array | slice
Line: TypeAlias = tuple[float, float]
"""Slope and intercept, from a resized pixel's index to its position in the source."""


@dataclass(frozen=True)
class Resampler:
    name: str
    resize: Callable[[Array, tuple[int, int], Rows], Array]
    """An image and a height and width, to those rows of the resized image."""
    loose_edges: bool = False
    """Hand-written code treats the outermost pixels in many ways, so they are not held against it."""


def _opencv(name: str, flag: int) -> Resampler:
    return Resampler(name, lambda image, size, rows: cv2.resize(image, size[::-1], interpolation=flag)[rows])


def _pillow(name: str, method: Image.Resampling) -> Resampler:
    return Resampler(
        name, lambda image, size, rows: np.asarray(Image.fromarray(image).resize(size[::-1], method))[rows]
    )


_POSITIONS: dict[str, Callable[[int, int], Line]] = {
    "": lambda source, size: (source / size, source / size / 2 - 0.5),
    " with no half-pixel offset": lambda source, size: (source / size, 0),
    " with corners aligned": lambda source, size: ((source - 1) / max(size - 1, 1), 0),
    " with the half pixel added but not taken off": lambda source, size: (source / size, source / size / 2),
}


def half_pixel(source: int, size: int) -> Line:
    return _POSITIONS[""](source, size)


def _taps(kernel: str, position: Array, length: int) -> tuple[Array, Array]:
    """Indices and weights, both `[taps, positions]`."""
    if kernel in ("floor", "round"):
        index = np.floor(position + 1e-9 + 0.5 * (kernel == "round"))[None]
        weights = np.ones_like(index)
    elif kernel.startswith("cubic"):
        index = np.floor(position) + np.arange(-1, 3)[:, None]
        weights = cubic(np.abs(index - position), -0.5 if kernel == "cubic" else -0.75)
    else:
        start = np.floor(position + 0.5 * (kernel == "extrapolate"))
        index, share = np.stack([start, start + 1]), position - start
        weights = np.stack([share, 1 - share] if kernel == "swapped" else [1 - share, share])
    return np.clip(index, 0, length - 1).astype(np.intp), weights.astype(np.float32)


def sample(image: Array, down: Array, across: Array, kernel: str = "linear") -> Array:
    """`image` at each pair of these vertical and horizontal positions."""
    index, weights = _taps(kernel, down, image.shape[0])
    tall = sum(image[i] * w[:, None, None] for i, w in zip(index, weights, strict=True))
    index, weights = _taps(kernel, across, image.shape[1])
    return np.asarray(sum(np.take(tall, i, 1) * w[:, None] for i, w in zip(index, weights, strict=True)))


def along(name: str, lines: Callable[[int, int, int], Line], kernel: str = "linear") -> Resampler:
    """A resampler that reads the source where `lines(axis, source length, resized length)` says."""

    def resize(image: Array, size: tuple[int, int], rows: Rows) -> Array:
        down, across = (np.polyval(lines(axis, image.shape[axis], n), np.arange(n)) for axis, n in enumerate(size))
        return sample(image, down[rows], across, kernel)

    return Resampler(name, resize, loose_edges=True)


def _written(kernel: str, words: str, position: str) -> Resampler:
    name = words + position if position or kernel != "linear" else "bilinear, but not in its outermost pixels"
    return along(name, lambda _, source, size: _POSITIONS[position](source, size), kernel)


_KERNELS = {
    "linear": "bilinear",
    "round": "nearest-neighbour, rounding",
    "floor": "nearest-neighbour, truncating",
    "extrapolate": "bilinear from the rounded index, so that its weights extrapolate",
    "swapped": "bilinear with its two weights swapped",
    "cubic": "cubic (a = -0.5)",
    "cubic-sharp": "cubic (a = -0.75)",
}

_LIBRARIES = {
    ("bilinear", False): _opencv("bilinear", cv2.INTER_LINEAR),
    ("nearest", False): _opencv("nearest-neighbour", cv2.INTER_NEAREST),
    ("cubic", False): _opencv("cubic", cv2.INTER_CUBIC),
    ("area", False): _opencv("area averaging", cv2.INTER_AREA),
    ("bilinear", True): _pillow("antialiased bilinear (Pillow's)", Image.Resampling.BILINEAR),
    ("cubic", True): _pillow("antialiased cubic (Pillow's)", Image.Resampling.BICUBIC),
    ("nearest", True): _pillow("nearest-neighbour from pixel centres (Pillow's)", Image.Resampling.NEAREST),
}

COMMON = (
    *_LIBRARIES.values(),
    *(_written("linear", "bilinear", position) for position in list(_POSITIONS)[1:3]),
    _opencv("Lanczos", cv2.INTER_LANCZOS4),
    _pillow("antialiased Lanczos (Pillow's)", Image.Resampling.LANCZOS),
)
"""Those that are worth a run of the network each, where the input was not dumped."""
ALL = (
    *COMMON,
    *(_written(*kernel, position) for kernel, position in product(_KERNELS.items(), _POSITIONS)),
    _opencv("nearest-neighbour from pixel centres", cv2.INTER_NEAREST_EXACT),
    _pillow("a box filter (Pillow's)", Image.Resampling.BOX),
    _pillow("a Hamming filter (Pillow's)", Image.Resampling.HAMMING),
    Resampler(
        "adaptive average pooling (PyTorch's area)",
        lambda image, size, rows: _pool(_pool(image, size[0], 0)[rows], size[1], 1),
    ),
)


def _pool(image: Array, size: int, axis: int) -> Array:
    edges = np.arange(size + 1) * image.shape[axis]
    starts, ends = edges[:-1] // size, -(-edges[1:] // size)
    sums = np.insert(np.cumsum(image, axis, np.float32), 0, 0, axis)
    return (sums.take(ends, axis) - sums.take(starts, axis)) / (ends - starts).reshape(-1, *[1] * (2 - axis))


def expected(settings: PreprocessSettings) -> Resampler:
    return _LIBRARIES[settings.sampling, settings.antialias]
