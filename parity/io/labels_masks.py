"""Labels for each pixel: PNGs whose grey levels or palette indices are class numbers."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from parity.core.errors import InputError
from parity.core.tensors import Array

_WHITE = 255


def meaning_of_white(paths: Iterable[Path], classes: int) -> int:
    """The class that 255 stands for: 1 in black-and-white masks, else -1, for pixels to ignore.

    One mask cannot tell, since it may show only background and ignored pixels.
    """
    if classes > _WHITE:
        return _WHITE
    return 1 if classes == 2 and not any((_levels(path) == 1).any() for path in paths) else -1


def read_mask(path: Path, size: tuple[int, int], classes: int, white: int) -> Array:
    mask = _levels(path)
    if mask.shape != size:
        raise InputError(f"{path}: the mask is {mask.shape[1]}x{mask.shape[0]}, but its image is {size[1]}x{size[0]}")
    mask[mask == _WHITE] = white
    if mask.max() >= classes:
        raise InputError(f"{path}: holds class {mask.max()}, but the model's classes are 0 to {classes - 1}")
    return mask


def _levels(path: Path) -> Array:
    try:
        with Image.open(path) as image:
            mask = np.asarray(image).astype(np.int32)
    except (OSError, SyntaxError, ValueError, ImportError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable PNG") from error
    if mask.ndim == 2:
        return mask
    if mask.shape[2] > 2 and (mask[..., :3] != mask[..., :1]).any():
        raise InputError(f"{path}: a colour mask; save class numbers as grey levels or palette indices")
    return mask[..., 0]
