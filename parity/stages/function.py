"""The pipeline of a detector whose outputs only the user's own function can decode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.core.case import Case
from parity.core.errors import InputError, one_line
from parity.core.tensors import Array, DeviceArray, Sample, Tensors, Trace, to_numpy
from parity.stages.base import Execute, Program
from parity.stages.decode import Decode
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import Head

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SplitHead(Head):
    """Corners `[B,A,4]` in network pixels, and class probabilities `[B,A,C]`."""

    @property
    def classes(self) -> int:
        return self.shapes[1][2]

    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        return outputs[0] * 1, outputs[1] * 1, outputs[0][..., :0]

    def parts(self, outputs: Sequence[DeviceArray]) -> dict[str, DeviceArray]:
        return {"boxes": outputs[0], "scores": outputs[1]}


def boxes_and_scores(function: Callable[..., Any], label: str, outputs: Sequence[Array]) -> list[Array]:
    """What the function makes of one image's outputs, as a `SplitHead` takes it."""
    try:
        with np.errstate(all="ignore"):
            result = function(*(np.array(output, np.float32) for output in outputs))
        parts = result if isinstance(result, tuple | list) else [] if result is None else [result]
        arrays = [np.asarray(to_numpy(x) if hasattr(x, "detach") else x, np.float32) for x in parts]
    except (Exception, SystemExit) as error:  # The user's code.
        raise InputError(f"{label} raised {one_line(error)}") from error
    if len(arrays) == 2 and arrays[0].shape[-1:] == (4,) and arrays[0].size and arrays[1].size:
        boxes, scores = arrays[0].reshape(1, -1, 4), arrays[1]
        if scores.size == boxes.shape[1] or scores.shape[-2:-1] == boxes.shape[1:2]:
            return [np.ascontiguousarray(boxes), np.ascontiguousarray(scores.reshape(1, boxes.shape[1], -1))]
    raise InputError(
        f"{label} must return two arrays for all A anchors, with no threshold: corners [A,4] in the input's pixels, "
        f"and scores [A,classes]; it returned {' and '.join(str(list(array.shape)) for array in arrays) or 'nothing'}"
    )


@dataclass(frozen=True)
class FunctionHead(Head):
    """The function works on NumPy arrays, so `dense` has no gradient and cannot be exported."""

    must_clip = False
    label: str
    version: str
    """Changes with the function's code."""
    split: SplitHead
    function: Callable[..., Any] = field(repr=False, compare=False)

    @property
    def classes(self) -> int:
        return self.split.classes

    def decoded(self, outputs: Sequence[Array]) -> list[Array]:
        arrays = boxes_and_scores(self.function, self.label, outputs)
        if (shapes := tuple(array.shape for array in arrays)) != self.split.shapes:
            raise InputError(
                f"{self.label} returned {shapes[0][1]} boxes for one input and {self.split.shapes[0][1]} for another; "
                "return every anchor, and leave the threshold to score_threshold under [decode]"
            )
        return arrays

    def dense(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor", "Tensor"]:
        return self.split.dense([outputs[0].new_tensor(a) for a in self.decoded([to_numpy(x) for x in outputs])])

    def parts(self, outputs: Sequence[DeviceArray]) -> dict[str, DeviceArray]:
        return {f"output {index}": output for index, output in enumerate(outputs)}


@dataclass(frozen=True)
class FunctionDecode(Decode):
    """The function runs on the host for every backend. Choosing the classes is the backend's part."""

    head: FunctionHead

    @property
    def rest(self) -> Decode:
        return Decode(self.settings, self.head.split)

    def program(self) -> Program:
        return self.rest.program()

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        boxes, scores = self.head.decoded(list(trace["engine"].values()))
        return self.rest.run(execute, sample, {"engine": {"boxes": boxes, "scores": scores}})


class FunctionPipeline(DetectionPipeline):
    decoder = FunctionDecode

    def __init__(self, case: Case, size: tuple[int, int], head: FunctionHead) -> None:
        super().__init__(case, size, head)

    def distortion(self, reference: Sequence["Tensor"], outputs: Sequence["Tensor"]) -> "Tensor":
        """Each output's relative error. Along an axis of anchors, those with a likely object count."""
        import torch

        scores = torch.maximum(*(self.head.dense(side)[1].amax(-1)[0] for side in (reference, outputs)))
        live = scores * (scores > self.threshold / 2) + 1e-3
        total = scores.new_zeros(())
        for wanted, got in zip(reference, outputs, strict=True):
            weights = (
                live.view([-1 if size == len(live) else 1 for size in wanted.shape])
                if (list(wanted.shape).count(len(live)) == 1)
                else live.mean()
            )
            error = (got - wanted).abs() / wanted.abs().mean().clamp(min=1e-30)
            total = total + (error * weights).sum() * len(live) / wanted.numel()
        return total
