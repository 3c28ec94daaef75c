"""Resampling along one axis, as a table of source indices and weights."""

import numpy as np

from parity.core.tensors import Array

_RADIUS = {"bilinear": 1, "cubic": 2}


def taps(source: int, resized: int, sampling: str, antialias: bool) -> tuple[Array, Array]:
    """Indices and weights, both `[resized, taps]`: OpenCV's resize, or Pillow's with `antialias`."""
    step = source / resized
    position = np.arange(resized, dtype=np.float64)[:, None]
    if sampling == "nearest":
        # Pillow adds up its steps, and their rounding decides where a centre falls exactly between two pixels.
        walked = np.cumsum(np.where(position, step, step / 2), 0)
        index = np.floor(walked if antialias else position * (1 / (resized / source)))
        return np.minimum(index, source - 1).astype(np.int32), np.ones((resized, 1), np.float32)
    centre = (position + 0.5) * step - 0.5
    stretch = max(step, 1.0) if antialias else 1.0
    reach = int(np.ceil(_RADIUS[sampling] * stretch))
    index = np.floor(centre) + np.arange(1 - reach, reach + 1)
    distance = np.abs(index - centre) / stretch
    weights = cubic(distance, -0.5 if antialias else -0.75) if sampling == "cubic" else np.maximum(1 - distance, 0)
    if antialias:  # Pillow leaves out what lies past the edge, where OpenCV repeats the edge pixel.
        weights = weights * ((index >= 0) & (index < source))
    weights = weights / weights.sum(1, keepdims=True)
    return np.clip(index, 0, source - 1).astype(np.int32), weights.astype(np.float32)


def cubic(x: Array, a: float) -> Array:
    """Keys' kernel."""
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    far = a * (((x - 5) * x + 8) * x - 4)
    return np.where(x < 1, near, np.where(x < 2, far, 0))
