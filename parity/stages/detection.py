"""The pipeline of a box detector."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import numpy as np

from parity.compare.detections import Matches, match
from parity.core.case import Case
from parity.core.results import Agreement
from parity.core.tensors import DeviceArray, Trace, first, to_numpy
from parity.stages.base import Pipeline, Stage
from parity.stages.decode import Decode
from parity.stages.heads import Head
from parity.stages.nms import Nms
from parity.stages.oriented import OrientedNms
from parity.stages.preprocess import Preprocess
from parity.stages.restore import Restore

if TYPE_CHECKING:
    from torch import Tensor

Dense: TypeAlias = "tuple[Tensor, Tensor, Tensor]"
"""Boxes, scores and extras, as `Head.dense` gives them."""


def has_rows(stage: Stage | None) -> bool:
    """Whether its output is rows of detections."""
    return stage is not None and stage.output == "detections"


class DetectionPipeline(Pipeline):
    unit = "detections"
    before: Preprocess
    decoder: ClassVar[type[Decode]] = Decode

    def __init__(self, case: Case, size: tuple[int, int], head: Head) -> None:
        self.head, self.columns = head, head.columns
        self.threshold = case.decode.score_threshold
        self.before = Preprocess(case.preprocess, size)
        self.decode = self.decoder(case.decode, head)
        self.nms = (OrientedNms if head.columns.angle else Nms)(case.nms, head.columns)
        self.after = (self.decode, self.nms, Restore(self.before, head.columns, head.must_clip))

    def parts(self, outputs: dict[str, DeviceArray]) -> dict[str, DeviceArray]:
        return self.head.parts(list(outputs.values()))

    def aligned(self, wanted: dict[str, DeviceArray], got: dict[str, DeviceArray]) -> dict[str, DeviceArray]:
        if not self.head.reorders:
            return got
        ours, theirs = ([to_numpy(tensor) for tensor in side.values()] for side in (wanted, got))
        if [a.shape for a in ours] != [a.shape for a in theirs] or not all(np.isfinite(a).all() for a in theirs):
            return got
        images = [
            self.head.aligned(*pair) for pair in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)
        ]
        return dict(zip(got, map(np.stack, zip(*images, strict=True)), strict=True))

    def matches(self, reference: Trace, target: Trace) -> Matches:
        return match(first(reference["restore"]), first(target["restore"]), columns=self.columns)

    def agreement(self, reference: Trace, target: Trace) -> Agreement:
        return self.matches(reference, target).agreement(self.threshold)

    def dense_pair(self, reference: Sequence["Tensor"], outputs: Sequence["Tensor"]) -> tuple[Dense, Dense, "Tensor"]:
        """Both sides, row for row, and the scores of the rows that only `outputs` has. A lost row scores 0 there."""
        import torch

        wanted, got = self.head.dense(reference), self.head.dense(outputs)
        if not self.head.reorders:
            return wanted, got, got[1][:0]
        boxes, scores, extras = wanted[0].clone(), torch.zeros_like(wanted[1]), wanted[2].clone()
        new = torch.ones_like(got[1][..., :1])
        for image in range(len(boxes)):
            sides = ([to_numpy(tensor[image]) for tensor in side] for side in (reference, outputs))
            left, right = (torch.as_tensor(rows, device=boxes.device) for rows in self.head.partners(*sides))
            for ours, theirs in zip((boxes, scores, extras), got, strict=True):
                ours[image, left] = theirs[image, right]
            new[image, right] = 0
        return wanted, (boxes, scores, extras), got[1] * new

    def distortion(self, reference: Sequence["Tensor"], outputs: Sequence["Tensor"]) -> "Tensor":
        """Over the scores near or above the threshold on either side: their change, and their boxes' shift."""
        (boxes, scores, extras), (new_boxes, new_scores, new_extras), added = self.dense_pair(reference, outputs)
        live = (scores > self.threshold / 2) | (new_scores > self.threshold / 2)
        rescored = ((new_scores - scores).abs() * live).sum() + (added * (added > self.threshold / 2)).sum()
        sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=4)
        shift = ((new_boxes - boxes).abs() / sides.repeat(1, 1, 2)).sum(-1) + self.misplacement(
            sides, extras, new_extras
        )
        return rescored + (shift / (1 + shift) * (scores * live).amax(-1)).sum()

    def misplacement(self, sides: "Tensor", extras: "Tensor", new_extras: "Tensor") -> "Tensor | float":
        """What a change of each row's extras adds to the shift of its box, which is about one minus the IoU."""
        return 0.0


class PosePipeline(DetectionPipeline):
    def misplacement(self, sides: "Tensor", extras: "Tensor", new_extras: "Tensor") -> "Tensor":
        """The visible key points' mean shift, as a share of the distance that OKS allows, and their visibility's."""
        shape = self.columns.keypoints, self.columns.point_values
        points, others = extras.unflatten(-1, shape), new_extras.unflatten(-1, shape)
        reach = 4 * sides.prod(-1, keepdim=True).sqrt() * sides.new_tensor(self.columns.sigmas)
        moved = (others - points).abs()
        visible = points[..., 2:].prod(-1)
        shift = (moved[..., :2].sum(-1) / reach * visible).sum(-1) / visible.sum(-1).clamp(min=1)
        return shift + moved[..., 2:].sum((-1, -2)) / shape[0]


class OrientedPipeline(DetectionPipeline):
    def misplacement(self, sides: "Tensor", extras: "Tensor", new_extras: "Tensor") -> "Tensor":
        """A long, thin box loses the most by a turn."""
        return (new_extras - extras)[..., 0].abs() * sides.amax(-1) / sides.amin(-1) / 2
