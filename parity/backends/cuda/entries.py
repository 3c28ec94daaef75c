"""How a user's kernel is called for each stage. docs/cuda.md states these signatures."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import TypeAlias

import numpy as np

from parity.core.errors import UnsupportedError
from parity.core.tensors import Array, Sample, Trace, first
from parity.stages.base import Stage
from parity.stages.classes import TOP, TopFive
from parity.stages.decode import Decode
from parity.stages.masks import Masks
from parity.stages.nms import Nms, by_score
from parity.stages.pixels import PixelClasses
from parity.stages.preprocess import Preprocess
from parity.stages.restore import Restore


@dataclass(frozen=True)
class Output:
    """A buffer of four-byte elements for the kernel to fill."""

    shape: tuple[int, ...]
    dtype: type = np.float32
    zeroed: bool = False
    """The kernel may rely on its starting at zero."""


@dataclass(frozen=True)
class Call:
    arguments: tuple[Array | Output | int | float, ...]
    """An array is an input."""
    threads: tuple[int, ...]
    """How many are needed along x, and along y if the grid has two dimensions."""
    written: Callable[..., Array] = lambda out: out
    """From the outputs, the elements that must have been written, in an order that every correct run shares."""
    result: Callable[[Array], Array] = lambda written: written
    """From those, the stage's output."""


Entry: TypeAlias = tuple[str, Callable[[Sample, Trace], Call]]
"""The kernel's parameter list, and what to pass for one sample."""


@singledispatch
def entry(stage: Stage) -> Entry:
    raise UnsupportedError(f"a CUDA kernel cannot stand in for this family's {stage.name} stage; use a Python function")


@entry.register
def _preprocess(stage: Preprocess) -> Entry:
    height, width = stage.size
    out = Output((1, 3, height, width) if stage.settings.layout == "nchw" else (1, height, width, 3))

    def call(sample: Sample, trace: Trace) -> Call:
        return Call((sample.image, *sample.size, out, height, width), (width, height))

    return "const unsigned char* image, int height, int width, float* out, int out_height, int out_width", call


@entry.register
def _decode(stage: Decode) -> Entry:
    import torch

    _, scores, extras = stage.head.dense([torch.zeros(shape) for shape in stage.head.shapes])
    _, anchors, classes = scores.shape
    names = [f"output{index}" for index in range(len(stage.head.shapes))]
    rows = Output((anchors * (classes if stage.settings.multi_label else 1), 6 + extras.shape[2]))

    def in_one_order(rows: Array, count: Array) -> Array:
        rows = rows[: max(count[0], 0)]
        return rows[np.lexsort(rows.view(np.int32).T)]

    def call(sample: Sample, trace: Trace) -> Call:
        outputs = [tensor.astype(np.float32) for tensor in trace["engine"].values()][: len(names)]
        threshold, count = float(stage.settings.score_threshold), Output((1,), np.int32, zeroed=True)
        return Call((*outputs, anchors, classes, threshold, rows, count), (anchors,), in_one_order)

    pointers = "".join(f"const float* {name}, " for name in names)
    return f"{pointers}int anchors, int classes, float threshold, float* rows, int* count", call


@entry.register
def _nms(stage: Nms) -> Entry:
    def call(sample: Sample, trace: Trace) -> Call:
        rows = by_score(first(trace["decode"])).astype(np.float32)
        (count, columns), threshold = rows.shape, float(stage.settings.iou_threshold)
        keep = Output((count,), np.int32)
        return Call(
            (rows, count, columns, threshold, keep),
            (count,),
            result=lambda flags: rows[flags != 0][: stage.settings.max_detections],
        )

    return "const float* rows, int count, int columns, float threshold, int* keep", call


@entry.register
def _restore(stage: Restore) -> Entry:
    def call(sample: Sample, trace: Trace) -> Call:
        rows = stage.arguments(sample, trace)[0].astype(np.float32)
        return Call((rows, len(rows), *sample.size, *stage.preprocess.size, Output(rows.shape)), (len(rows),))

    return "const float* rows, int count, int height, int width, int input_height, int input_width, float* out", call


@entry.register
def _masks(stage: Masks) -> Entry:
    def call(sample: Sample, trace: Trace) -> Call:
        rows, prototypes = stage.operands(trace)
        values = rows, *rows.shape, prototypes, *prototypes.shape[2:], Output((len(rows), *stage.size), np.int32)
        return Call((*values, *stage.size), stage.size[::-1], result=lambda masks: (masks != 0).view(np.uint8))

    sources = "const float* rows, int count, int columns, const float* prototypes, int grid_height, int grid_width"
    return f"{sources}, int* out, int height, int width", call


@entry.register
def _pixel_classes(stage: PixelClasses) -> Entry:
    def call(sample: Sample, trace: Trace) -> Call:
        height, width, classes = stage.scores(trace).shape
        scores = first(trace["engine"]).astype(np.float32)
        return Call((scores, classes, height, width, Output((height, width), np.int32)), (width, height))

    return "const float* scores, int classes, int height, int width, int* out", call


@entry.register
def _top_classes(stage: TopFive) -> Entry:
    def call(sample: Sample, trace: Trace) -> Call:
        scores, count = first(trace["engine"]).astype(np.float32), min(TOP, stage.classes)
        return Call((scores, scores.size, Output((count, 2)), count), (scores.size,))

    return "const float* scores, int classes, float* out, int count", call
