"""Greedy NMS over a batch."""

import torch

from parity.backends.cuda import runtime
from parity.backends.cuda.rows import Rows
from parity.core.case import NmsSettings
from parity.core.detections import PLAIN, Columns
from parity.core.errors import InputError

_RANK_THREADS, _WINDOW = 256, 512
"""As in `nms.cu`."""


def nms(candidates: Rows, settings: NmsSettings, layout: Columns = PLAIN) -> Rows:
    """The NMS stage's reference for each image. Every candidate takes part, however many there are."""
    images, capacity, columns = candidates.values.shape
    if columns < layout.width:
        raise InputError(f"rows of {columns} columns lack some of this head's {layout.width}")
    limit = min(settings.max_detections, capacity)
    order, kept = runtime.empty(images, capacity, dtype=torch.int32), Rows.empty(images, limit, columns)
    rows = candidates.values, candidates.counts, capacity, columns, order
    rule = float(settings.iou_threshold), settings.class_agnostic
    rank, suppress = (
        runtime.kernel("nms.cu", "rank_rows"),
        runtime.kernel("nms.cu", "suppress_oriented" if layout.angle else "suppress"),
    )
    rank((runtime.blocks(capacity, _RANK_THREADS), images, 1), (_RANK_THREADS, 1, 1), *rows)
    suppress((images, 1, 1), (_WINDOW, 1, 1), *rows, *rule, kept.values, kept.counts, limit)
    return kept
