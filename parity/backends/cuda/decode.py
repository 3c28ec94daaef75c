"""A batch of a detector's outputs to candidate rows."""

import struct
from collections.abc import Sequence
from functools import lru_cache

import torch

from parity.backends.cuda import runtime
from parity.backends.cuda.heads import Layout, layout
from parity.backends.cuda.rows import Rows
from parity.core.errors import InputError, UnsupportedError
from parity.core.tensors import DeviceArray
from parity.stages.decode import Decode
from parity.stages.heads import Head

_THREADS, _MOST_LEVELS = 128, 24
_HEAD, _LEVEL = struct.Struct("<8i2fq"), struct.Struct("<2q4i3f4x")
"""As in `decode.cu`."""


def decode(outputs: Sequence[DeviceArray], stage: Decode) -> Rows:
    """Every row above the threshold, in the reference's order. Only multi-label decoding waits for the GPU."""
    table, anchors = _layout(stage.head)
    tensors = batch(outputs[: len(stage.head.shapes)], stage.head.shapes)
    images = tensors[0].shape[0]
    blocks, multi_label = runtime.blocks(anchors, _THREADS), stage.settings.multi_label
    tallies = runtime.empty(images, blocks * (_THREADS + 1), dtype=torch.int32)
    launch = (blocks, images, 1), (_THREADS, 1, 1)
    arguments = _pack(table, anchors, tensors), float(stage.settings.score_threshold), multi_label, tallies
    runtime.kernel("decode.cu", "count_rows")(*launch, *arguments)
    # Room for every class of every anchor would take gigabytes, so it is worth waiting for the true count.
    capacity = int(tallies[:, :blocks].sum(1).max()) if multi_label and images else anchors
    rows = Rows.empty(images, capacity, 6 + table.extras)
    runtime.kernel("decode.cu", "write_rows")(*launch, *arguments, rows.values, capacity, rows.counts)
    return rows


def batch(outputs: Sequence[DeviceArray], shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    """The outputs as float32 on the GPU. Kernels trust their sizes, so any other shape is refused here."""
    found = [tuple(output.shape) for output in outputs]
    if not found or found != [(*found[0][:1], *shape[1:]) for shape in shapes]:
        expected = [["N", *shape[1:]] for shape in shapes]
        raise InputError(f"the network's outputs are {[list(shape) for shape in found]}, expected {expected}")
    return [runtime.to_device(output, torch.float32) for output in outputs]


@lru_cache
def _layout(head: Head) -> tuple[Layout, int]:
    """With the number of anchors."""
    table = layout(head)
    if len(table.levels) > _MOST_LEVELS:
        raise UnsupportedError(f"the CUDA decode takes at most {_MOST_LEVELS} anchor sizes, not {len(table.levels)}")
    return table, sum(level.anchors for level in table.levels)


def _pack(table: Layout, anchors: int, tensors: list[torch.Tensor]) -> bytes:
    kinds = table.formula, table.bins, table.objectness, table.scoring, table.classes, table.extras
    scores = 0 if table.scores is None else tensors[table.scores].data_ptr()
    packed = _HEAD.pack(*kinds, anchors, len(table.levels), *table.size[::-1], scores)
    for level in table.levels:
        tensor = tensors[level.output]
        place = tensor.data_ptr() + 4 * level.start, tensor.stride(0), level.anchors, level.anchor_step
        packed += _LEVEL.pack(*place, level.value_step, level.grid_width, level.stride, *level.anchor_size)
    return packed.ljust(_HEAD.size + _MOST_LEVELS * _LEVEL.size, b"\0")
