"""A batch of class scores to classes."""

import torch

from parity.backends.cuda import runtime
from parity.backends.cuda.decode import batch
from parity.core.tensors import DeviceArray
from parity.stages.classes import TOP, TopFive
from parity.stages.pixels import PixelClasses

_THREADS, _WARP = 256, 32


def pixel_classes(output: DeviceArray, stage: PixelClasses) -> torch.Tensor:
    """`[images,H,W]` int32."""
    (scores,) = batch([output], [stage.shape])
    channels_last = stage.axis == 3
    height, width = scores.shape[1:3] if channels_last else scores.shape[2:]
    out = runtime.empty(len(scores), height, width, dtype=torch.int32)
    grid = runtime.blocks(height * width, _THREADS), len(scores), 1
    rule = stage.shape[stage.axis], channels_last, float(stage.threshold or 0)
    runtime.kernel("classes.cu", "best_class")(grid, (_THREADS, 1, 1), scores, height * width, *rule, out)
    return out


def top_classes(output: DeviceArray, stage: TopFive) -> torch.Tensor:
    """`[images,5,2]`: class and probability, best first."""
    (scores,) = batch([output], [stage.shape])
    if max(stage.shape) == 1:  # A lone score is that of the second of two classes.
        scores = torch.stack([1 - scores if stage.probabilities else torch.zeros_like(scores), scores], -1)
    count = min(TOP, stage.classes)
    out = runtime.empty(len(scores), count, 2)
    launch = runtime.kernel("classes.cu", "top_classes")
    launch((len(scores), 1, 1), (_WARP, 1, 1), scores, stage.classes, stage.probabilities, out, count)
    return out
