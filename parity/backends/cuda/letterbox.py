"""Images of mixed size to the network's input in one kernel, and boxes back."""

import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from parity.backends.cuda import runtime
from parity.backends.cuda.rows import Rows
from parity.backends.cuda.upload import upload
from parity.core.case import PreprocessSettings
from parity.core.detections import PLAIN, Columns
from parity.core.errors import InputError
from parity.core.tensors import DeviceArray
from parity.stages.geometry import Placement, place
from parity.stages.preprocess import Preprocess

_THREADS = 256
_SAMPLINGS = ("nearest", "bilinear", "cubic")


def letterbox(images: Sequence[DeviceArray], stage: Preprocess) -> torch.Tensor:
    """The stage's float32 output for a batch of `[H,W,3]` BGR byte images, which may be on the GPU already."""
    for image in images:
        if image.ndim != 3 or image.shape[2] != 3 or image.dtype not in (np.uint8, torch.uint8) or 0 in image.shape:
            raise InputError(f"an image must be [H,W,3] uint8, not {list(image.shape)} {image.dtype}")
    settings, (height, width) = stage.settings, stage.size
    out = runtime.empty(len(images), *((3, height, width) if settings.layout == "nchw" else (height, width, 3)))
    if not len(images):
        return out
    addresses, _buffers = upload(images)
    described = b"".join(
        address.to_bytes(8, "little") + _placed(image.shape[:2], stage.size, settings)
        for address, image in zip(addresses, images, strict=True)
    )
    grid = runtime.blocks(height * width, _THREADS), len(images), 1
    launch = runtime.kernel("letterbox.cu", "letterbox")
    launch(grid, (_THREADS, 1, 1), runtime.table(np.frombuffer(described, np.uint8)), _pack(settings), out, *stage.size)
    return out


def restore(rows: Rows, placements: Sequence[Placement], layout: Columns = PLAIN) -> Rows:
    """The rows without mask coefficients, in each source image's pixels."""
    images, capacity, columns = rows.values.shape
    if len(placements) != images:
        raise InputError(f"{len(placements)} placements were given for {images} images")
    if columns < layout.width:
        raise InputError(f"rows of {columns} columns lack some of this head's {layout.width}")
    out = runtime.empty(images, capacity, layout.width)
    table = runtime.table(np.frombuffer(b"".join(map(pack_placement, placements)), np.uint8))
    launch = runtime.kernel("letterbox.cu", "restore")
    grid = runtime.blocks(capacity * layout.width, _THREADS), images, 1
    kinds = layout.width, layout.point_values if layout.keypoints else 0, layout.angle
    launch(grid, (_THREADS, 1, 1), rows.values, rows.counts, capacity, columns, table, out, *kinds)
    return Rows(out, rows.counts)


def pack_placement(placement: Placement) -> bytes:
    """As the kernels' `Placement`."""
    axes = zip(placement.source, placement.resized, placement.offset, strict=True)
    return b"".join(struct.pack("<3i", *axis) for axis in axes)


@lru_cache(maxsize=4096)
def _placed(source: tuple[int, int], canvas: tuple[int, int], settings: PreprocessSettings) -> bytes:
    return pack_placement(place(source, canvas, settings))


def _pack(s: PreprocessSettings) -> bytes:
    """As the kernel's `Settings`."""
    choices = _SAMPLINGS.index(s.sampling), s.antialias, s.pad_value, s.channels == "rgb", s.layout == "nhwc"
    return struct.pack("<5i7f", *choices, s.divisor, *s.mean, *s.std)
