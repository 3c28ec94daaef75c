"""What a network's outputs alone can show of a fault, and the like for any stage with tensors of a fixed shape."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from typing import TYPE_CHECKING

from parity.compare.mixups import find_mixup
from parity.core.tensors import Tensors
from parity.diagnose.causes.base import Cause, dtype_cause

if TYPE_CHECKING:
    from torch import nn

_MOST_REORDERED = 4


def undo_mixups(stage: str, expected: Tensors, actual: Tensors) -> Iterator[tuple[Tensors, list[Cause]]]:
    """`actual` with its outputs reordered, and with each one's layout or type put right. The caller judges them."""
    names, tensors = list(expected), list(actual.values())
    for order in list(permutations(range(len(names))))[1:] if len(names) <= _MOST_REORDERED else ():
        if all(tensors[i].size == expected[name].size for name, i in zip(names, order, strict=True)):
            cause = Cause(stage, "output-layout", f"the outputs come in the order {list(order)}", "Pick each by name.")
            yield (
                {name: tensors[i].reshape(expected[name].shape) for name, i in zip(names, order, strict=True)},
                [cause],
            )
    mended, causes = dict(zip(names, tensors, strict=True)), []
    for name, tensor in mended.items():
        if mixup := find_mixup(expected[name], tensor):
            mended[name] = mixup.restore()
            fix = "Index and label the buffer by the shape that the engine reports."
            layout = Cause(stage, "output-layout", f"{name} is {mixup.description}", fix)
            retyped, _, reordered = mixup.description.partition("; ")
            if mixup.kind == "dtype":
                causes.append(dtype_cause(stage, retyped))
            if mixup.kind == "layout" or reordered:
                causes.append(replace(layout, message=f"{name} is {reordered}") if reordered else layout)
    if causes:
        yield mended, causes


def altered_modules(module: "nn.Module") -> Iterator[tuple["nn.Module", Cause]]:
    """The reference as it would be after each mistake of an export that can be made again here."""
    from torch import nn

    norm = nn.modules.batchnorm._BatchNorm
    if any(isinstance(layer, norm) for layer in module.modules()):
        training = copy.deepcopy(module)
        for layer in training.modules():
            layer.training = isinstance(layer, norm)
        message = "its batch norms use each image's own statistics"
        yield training, Cause("engine", "train-mode", message, "Call model.eval() before exporting or running it.")
    for mode, corners in (("nearest", None), ("bilinear", False), ("bilinear", True)):
        if any(isinstance(x, nn.Upsample) and (x.mode, x.align_corners) != (mode, corners) for x in module.modules()):
            resized = copy.deepcopy(module)
            for layer in resized.modules():
                if isinstance(layer, nn.Upsample):
                    layer.mode, layer.align_corners = mode, corners
            message = f"its upsampling is {mode}" + " with corners aligned" * bool(corners)
            fix = "Give each Resize the reference's mode, or export again at opset 13 or later."
            yield resized, Cause("engine", "resize-mode", message, fix)
