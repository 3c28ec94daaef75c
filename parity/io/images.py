"""Reading images."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from parity.core.errors import InputError
from parity.core.tensors import Array
from parity.io.quiet import no_warnings

SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"})
MAX_PIXELS = 120_000_000

_END_OF_JPEG = np.array([0xFF, 0xD9], np.uint8)
_UPRIGHT = {2: 4, 3: 2, 4: 6, 5: 5, 6: 3, 7: 7, 8: 1}
"""From an EXIF orientation to the turn that applies it."""


def read_image(path: Path) -> Array:
    """`[H,W,3]` BGR bytes, as OpenCV's `imread` gives them: upright, with no alpha."""
    too_large = InputError(f"{path}: more than the limit of {MAX_PIXELS:,} pixels")
    try:
        with no_warnings(), Image.open(path) as header:
            if header.width * header.height > MAX_PIXELS:
                raise too_large
        content = np.fromfile(path, np.uint8)
        image = cv2.imdecode(content, cv2.IMREAD_COLOR)
        if image is None and header.format in ("JPEG", "MPO"):  # From a file, libjpeg adds a missing end itself.
            image = cv2.imdecode(np.append(content, _END_OF_JPEG), cv2.IMREAD_COLOR)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, ImportError, cv2.error) as error:  # Ultralytics makes Pillow try to import a plugin.
        raise InputError(f"{path}: not a readable image ({getattr(error, 'strerror', None) or 'corrupt'})") from error
    if image is None:
        raise InputError(f"{path}: not a readable image (corrupt or cut short)")
    return image


def turned(image: Array, turn: int) -> Array:
    """Mirrored if `turn` is 4 or more, then turned anticlockwise by so many quarters."""
    return np.ascontiguousarray(np.rot90(image[:, ::-1] if turn >= 4 else image, turn % 4))


def exif_turn(path: Path) -> int:
    """The turn that makes the stored pixels upright."""
    with no_warnings(), Image.open(path) as image:
        return _UPRIGHT.get(image.getexif().get(0x0112, 1), 0)
