"""Instance masks for a batch."""

import torch

from parity.backends.cuda import runtime
from parity.backends.cuda.decode import batch
from parity.backends.cuda.rows import Rows
from parity.core.errors import InputError
from parity.core.tensors import DeviceArray
from parity.stages.masks import Masks

_THREADS = 256


def masks(kept: Rows, prototypes: DeviceArray, stage: Masks) -> list[torch.Tensor]:
    """For each image, `[K,H,W]` bytes of 0 or 1. The rows are in network pixels and carry their coefficients."""
    (bases,) = batch([prototypes], [stage.prototypes])
    (images, _, columns), depth = kept.values.shape, bases.shape[1]
    if (images, columns) != (len(bases), 6 + depth):
        raise InputError(f"rows of {list(kept.values.shape)} do not fit prototypes of {list(bases.shape)}")
    paint, blocks = runtime.kernel("masks.cu", "paint_masks"), runtime.blocks(stage.size[0] * stage.size[1], _THREADS)
    painted = []
    for rows, basis in zip(kept.split(), bases, strict=True):
        painted.append(runtime.empty(len(rows), *stage.size, dtype=torch.uint8))
        paint((blocks, len(rows), 1), (_THREADS, 1, 1), rows, basis, *basis.shape, painted[-1], *stage.size)
    return painted
