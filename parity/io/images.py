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


def read_image(path: Path) -> Array:
    """`[H,W,3]` BGR bytes, as OpenCV's `imread` gives them: upright, with no alpha."""
    too_large = InputError(f"{path}: more than the limit of {MAX_PIXELS:,} pixels")
    try:
        with no_warnings(), Image.open(path) as header:
            if header.width * header.height > MAX_PIXELS:
                raise too_large
        image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, ImportError, cv2.error) as error:  # Ultralytics makes Pillow try to import a plugin.
        raise InputError(f"{path}: not a readable image ({getattr(error, 'strerror', None) or 'corrupt'})") from error
    if image is None:
        raise InputError(f"{path}: not a readable image (corrupt or cut short)")
    return image
