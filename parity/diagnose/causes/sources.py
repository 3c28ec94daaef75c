"""What may happen to an image's pixels before they are resized: another decoder, video colours, a signed type."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from parity.core.tensors import Array, Sample
from parity.diagnose.causes.base import Cause
from parity.io.images import exif_turn, turned
from parity.stages.preprocess import Preprocess

_JPEG = (".jpg", ".jpeg", ".jfif")
_MATRICES = {"BT.601": (0.114, 0.299), "BT.709": (0.0722, 0.2126), "BT.2020": (0.0593, 0.2627)}
"""The shares of blue and of red in the luma."""
_RANGES = {"limited": (219, 224, 16), "full": (255, 255, 0)}
"""The span of luma, that of chroma, and the level of black."""


@dataclass(frozen=True)
class Recolouring:
    """A change to each pixel that does not depend on its neighbours."""

    apply: Callable[[Array], Array]
    """From `[H,W,3]` BGR levels to the same."""
    cause: Cause


def _to_yuv(matrix: str, levels: str) -> Array:
    """`[4,4]`, from B, G, R and 1."""
    (blue, red), (luma_span, chroma_span, black) = _MATRICES[matrix], _RANGES[levels]
    luma = np.array([blue, 1 - blue - red, red])
    u, v = ((np.eye(3)[plane] - luma) / (2 - 2 * luma[plane]) * chroma_span / 255 for plane in (0, 2))
    return np.array([[*luma * luma_span / 255, black], [*u, 128], [*v, 128], [0, 0, 0, 1]])


def _video(written: tuple[str, str], read: tuple[str, str], swapped: bool = False) -> Recolouring:
    change = (np.linalg.inv(_to_yuv(*read)) @ _to_yuv(*written)[[0, 2, 1, 3] if swapped else slice(None)])[:3]
    was, taken = (f"{levels}-range {matrix}" for matrix, levels in (written, read))
    message = f"the colours are those of a {was} frame that is turned into RGB as {taken}"
    fix = "Convert from YUV with the matrix and the range that the video's stream declares."
    if swapped:
        message, fix = "U and V are swapped, as when NV12 is read as NV21", "Take U and V in the order of the format."
    cause = Cause(Preprocess.name, "colour-matrix", message, fix, {"written": was, "read": taken})
    return Recolouring(lambda image: cv2.transform(image, change), cause)


def wrap_cause(words: str) -> Cause:
    fix = "Read pixels as unsigned bytes, and convert them to float before any arithmetic."
    return Cause(Preprocess.name, "integer-wrap", f"{words}, so they wrap around by 256 levels", fix)


_FORMATS = list(product(_MATRICES, _RANGES))
SIGNED = Recolouring(
    lambda image: image.view(np.int8).astype(np.float32), wrap_cause("pixels are read as signed bytes")
)
COMMON = (
    _video(("BT.601", "limited"), ("BT.601", "full")),
    _video(("BT.601", "full"), ("BT.601", "limited")),
    _video(("BT.709", "limited"), ("BT.601", "limited")),
    _video(("BT.601", "limited"), ("BT.709", "limited")),
    _video(("BT.709", "limited"), ("BT.601", "full")),
    _video(("BT.601", "limited"), ("BT.601", "limited"), swapped=True),
)
"""Those that are worth a run of the network each, where the input was not dumped."""
VIDEO = (*COMMON, *(_video(written, read) for written, read in product(_FORMATS, repeat=2) if written != read))


def is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in _JPEG


def decoded(decoder: Callable[[Sample], Array] | None, sample: Sample) -> Array:
    """The sample's own image, unless it is a JPEG that this decoder can read."""
    try:
        return decoder(sample) if decoder and is_jpeg(sample.path) else sample.image
    except (OSError, ValueError):  # Pillow refuses a file that is cut short.
        return sample.image


def by_ffmpeg(sample: Sample) -> Array:
    """FFmpeg repeats each colour sample, and rounds down."""
    capture = cv2.VideoCapture(str(sample.path.absolute()), cv2.CAP_FFMPEG)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
    read, image = capture.read()
    return _like(sample, image if read else None)


def by_repeating(sample: Sample) -> Array:
    """As hardware decoders do: each colour sample is repeated, where libjpeg interpolates."""
    with Image.open(sample.path) as whole, Image.open(sample.path) as half:
        whole.draft("YCbCr", whole.size)
        half.draft("YCbCr", (max(whole.width // 2, 1), max(whole.height // 2, 1)))
        if whole.mode != "YCbCr" or half.size == whole.size:
            return sample.image
        planes, sampling = np.array(whole), getattr(whole, "layer", [(0, 1, 1)])[0][1:3]
        if sampling == (2, 2):  # At half its size, libjpeg gives the colour samples as they are stored.
            planes[..., 1:] = np.asarray(half)[..., 1:].repeat(2, 0).repeat(2, 1)[: whole.height, : whole.width]
    return _like(sample, cv2.cvtColor(planes[..., [0, 2, 1]], cv2.COLOR_YCrCb2BGR))


def by_fast_transform(sample: Sample) -> Array:
    """libjpeg-turbo with its fast flags: a coarser inverse DCT, and repeated colour samples."""
    with Image.open(sample.path) as image:
        image.decoderconfig = 1, 1  # Its scale, and its draft mode.
        return _like(sample, np.asarray(image.convert("RGB"))[..., ::-1])


def _like(sample: Sample, stored: Array | None) -> Array:
    image = None if stored is None else turned(stored, exif_turn(sample.path))
    return image if image is not None and image.shape == sample.image.shape else sample.image


DECODERS = (by_ffmpeg, by_repeating, by_fast_transform)
"""Sound JPEG decoders beside OpenCV's."""
