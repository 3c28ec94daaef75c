"""Resize, one axis at a time."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from parity.core.tensors import Array
from parity.graph.replay.operators import Function, Node, operator, require

_TIE = 1e-6
"""A position this near the middle of two pixels is a tie that float32 has missed, as it is to ONNX Runtime."""

_NEAREST: dict[str, Function] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
}


def _sources(transform: str, size: int, new_size: int, scale: float) -> Array:
    """Where each output position lies on the input's axis."""
    at, factor = np.arange(new_size, dtype=np.float32), np.float32(scale)
    if transform == "asymmetric":
        return at / factor
    if transform == "align_corners":
        return at * (size - 1) / max(new_size - 1, 1)
    return at if transform == "pytorch_half_pixel" and new_size == 1 else (at + 0.5) / factor - 0.5


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


@operator("Resize", host=(1, 2, 3))
def _resize(node: Node) -> Function:
    mode, transform = node.get("mode", "nearest"), node.get("coordinate_transformation_mode", "half_pixel")
    nearest = node.get("nearest_mode", "round_prefer_floor")
    require(node.opset >= 11 and transform in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"))
    require(not any(map(node.get, ("antialias", "exclude_outside", "axes"))))
    require(node.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    repeats = (mode, transform, nearest) == ("nearest", "asymmetric", "floor")

    @cache
    def taps(size: int, new_size: int, scale: float, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        at = _sources(transform, size, new_size, scale)
        if mode == "nearest":
            pairs = [(_NEAREST[nearest](at.astype(np.float64)), np.ones_like(at))]
        elif mode == "linear":
            pairs = [(np.floor(at) + tap, 1 - np.abs(at % 1 - tap)) for tap in (0, 1)]
        else:
            a = node.get("cubic_coeff_a", -0.75)
            pairs = [(np.floor(at) + tap, _cubic(np.abs(at % 1 - tap), a)) for tap in (-1, 0, 1, 2)]
        with torch.inference_mode(False):
            return [
                (torch.tensor(index.clip(0, size - 1), device=device).long(), torch.tensor(weight, device=device))
                for index, weight in pairs
            ]

    def resize(x: Tensor, roi: object, scales: list[float] | None = None, sizes: list[int] | None = None) -> Tensor:
        require(mode == "nearest" or x.is_floating_point())
        scales = scales or [new / old for new, old in zip(sizes or (), x.shape, strict=True)]
        sizes = sizes or [int(np.float32(old) * np.float32(scale)) for old, scale in zip(x.shape, scales, strict=True)]
        # ONNX Runtime copies a tensor whose size stays, whatever the scales.
        require(sizes != list(x.shape) or {*scales} == {1})
        if repeats and x.ndim == 4 and scales[:2] == [1, 1] and {*scales} <= {1, 2, 4, 8} and x.is_floating_point():
            return F.interpolate(x, sizes[2:])
        for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True)):
            if scale == 1:
                continue
            require(transform != "align_corners" or abs(x.shape[axis] * scale - size) < 1e-3)
            (index, weight), *others = taps(x.shape[axis], size, scale, x.device)
            shape = (-1, *[1] * (x.ndim - 1 - axis))
            total = x.index_select(axis, index)
            if others:
                total = total * weight.reshape(shape)
            for index, weight in others:
                total = total.addcmul(x.index_select(axis, index), weight.reshape(shape))
            x = total
        return x

    return resize
