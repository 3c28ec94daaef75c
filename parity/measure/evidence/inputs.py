"""Evidence of a wrong preprocess: both inputs as pictures, and their difference."""

import numpy as np

from parity.core.case import PreprocessSettings
from parity.core.evidence import InputPair
from parity.core.tensors import Array
from parity.measure.evidence.pictures import heat_map, jpeg, shrink

MOST_INPUTS = 2
_SIDE = 384


def input_pair(settings: PreprocessSettings, image: str, problem: str, wanted: Array, got: Array) -> InputPair:
    """`got` is drawn as the network would understand it, so swapped channels or a missed scale show as such."""
    with np.errstate(all="ignore"):
        right, wrong = _levels(settings, wanted), _levels(settings, got)
        assert right is not None
        difference = None
        if wrong is not None and wrong.shape == right.shape:
            side = min(_SIDE, max(right.shape[:2]))
            difference = heat_map(np.abs(wrong - right).max(2), side, jpeg)
    return InputPair(
        image=image,
        problem=problem,
        reference=_picture(right),
        actual=None if wrong is None else _picture(wrong),
        difference=difference,
    )


def _levels(settings: PreprocessSettings, tensor: Array) -> Array | None:
    """`[H,W,3]` grey levels in BGR order, or `None` if `tensor` is no image."""
    tensor = tensor[0] if tensor.ndim == 4 and len(tensor) else tensor
    usual = (0, 2) if settings.layout == "nchw" else (2, 0)
    axis = next((axis for axis in usual if tensor.ndim == 3 and tensor.size and tensor.shape[axis] == 3), None)
    if axis is None:
        return None
    std, mean = (np.array(values, np.float32) for values in (settings.std, settings.mean))
    levels = (np.moveaxis(tensor, axis, 2).astype(np.float32) * std + mean) * np.float32(settings.divisor)
    return levels[..., ::-1] if settings.channels == "rgb" else levels


def _picture(levels: Array) -> bytes:
    return jpeg(shrink(np.ascontiguousarray(np.nan_to_num(levels).clip(0, 255).round(), np.uint8), _SIDE))
