"""How a user's kernel is called for each stage. docs/cuda.md states these signatures."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import TypeAlias

import numpy as np

from parity.core.errors import UnsupportedError
from parity.core.tensors import Array, Sample, Trace, first
from parity.stages.base import Stage
from parity.stages.decode import Decode
from parity.stages.nms import Nms, by_score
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
    arguments: dict[str, Array | Output | int | float]
    """By parameter, in order. An array is an input."""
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
        rows, columns = sample.size
        source: dict[str, Array | int] = {"image": sample.image, "height": rows, "width": columns}
        return Call({**source, "out": out, "out_height": height, "out_width": width}, (width, height))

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
        outputs = {name: np.float32(tensor) for name, tensor in zip(names, trace["engine"].values(), strict=True)}
        sizes = {"anchors": anchors, "classes": classes, "threshold": float(stage.settings.score_threshold)}
        count = Output((1,), np.int32, zeroed=True)
        return Call({**outputs, **sizes, "rows": rows, "count": count}, (anchors,), in_one_order)  # type: ignore[dict-item]

    pointers = "".join(f"const float* {name}, " for name in names)
    return f"{pointers}int anchors, int classes, float threshold, float* rows, int* count", call


@entry.register
def _nms(stage: Nms) -> Entry:
    def call(sample: Sample, trace: Trace) -> Call:
        rows = by_score(first(trace["decode"])).astype(np.float32)
        (count, columns), threshold = rows.shape, float(stage.settings.iou_threshold)
        keep = Output((count,), np.int32)
        return Call(
            {"rows": rows, "count": count, "columns": columns, "threshold": threshold, "keep": keep},
            (count,),
            result=lambda flags: rows[flags != 0][: stage.settings.max_detections],
        )

    return "const float* rows, int count, int columns, float threshold, int* keep", call


@entry.register
def _restore(stage: Restore) -> Entry:
    def call(sample: Sample, trace: Trace) -> Call:
        rows = first(trace["nms"])[:, :6].astype(np.float32)
        names = "count", "height", "width", "input_height", "input_width"
        sizes = dict(zip(names, (len(rows), *sample.size, *stage.preprocess.size), strict=True))
        return Call({"rows": rows, **sizes, "out": Output(rows.shape)}, (len(rows),))

    return "const float* rows, int count, int height, int width, int input_height, int input_width, float* out", call
