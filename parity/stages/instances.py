"""The pipeline of a detector that also gives a mask for each box."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from parity.compare.detections import MOVED_IOU, Matches, describe, match
from parity.core.case import Case
from parity.core.detections import SCORE
from parity.core.results import Agreement
from parity.core.tensors import DeviceArray, Trace, first
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead
from parity.stages.masks import Masks, binary, mask_iou
from parity.stages.ranked_heads import RowsHead

if TYPE_CHECKING:
    from torch import Tensor

_WATCHED_ANCHORS = 32
"""The masks that `distortion` follows in each image."""


class InstancePipeline(DetectionPipeline):
    head: DecodedHead | RowsHead

    def __init__(
        self, case: Case, size: tuple[int, int], head: DecodedHead | RowsHead, prototypes: tuple[int, ...]
    ) -> None:
        super().__init__(case, size, head)
        self.masks = Masks(head, prototypes, size)
        self.after = (*self.after, self.masks)

    def parts(self, outputs: dict[str, DeviceArray]) -> dict[str, DeviceArray]:
        return super().parts(outputs) | {"prototypes": list(outputs.values())[1]}

    def agreement(self, reference: Trace, target: Trace) -> Agreement:
        """The boxes' loss and the masks' together, so that either alone can fail a target."""
        boxes = super().agreement(reference, target)
        masks = self._mask_agreement(match(first(reference["nms"]), first(target["nms"])), reference, target)
        return self.joined(boxes, masks)

    @staticmethod
    def joined(boxes: Agreement, masks: Agreement) -> Agreement:
        # A box that is lost takes its mask with it; what is left of the weight is the masks' to lose.
        cost = boxes.cost + masks.loss * (boxes.weight - boxes.cost)
        reshaped = min(masks.counts.get("reshaped", 0), boxes.counts.get("kept", 0))
        counts = dict(Counter(boxes.counts) - Counter(kept=reshaped) + Counter(reshaped=reshaped))
        return Agreement(cost=cost, weight=boxes.weight, counts=counts, parts={"boxes": boxes, "masks": masks})

    def _mask_agreement(self, matches: Matches, reference: Trace, target: Trace) -> Agreement:
        """One minus the mask IoU of each object that both sides found, weighted by its score."""
        wanted, got, weights = (
            first(reference["masks"]),
            first(target["masks"]),
            matches.pairs[0][:, SCORE].astype(float),
        )
        if got.shape != (len(matches.actual), *wanted.shape[1:]):
            return Agreement(cost=float(weights.sum()), weight=float(weights.sum()))
        fit = [mask_iou(wanted[i], binary(got[j])) for i, j in zip(matches.left, matches.right, strict=True)]
        reshaped = sum(change == "kept" and one < MOVED_IOU for change, one in zip(matches.changes(), fit, strict=True))
        cost = float(weights @ (1 - np.array(fit)))
        return Agreement(cost=cost, weight=float(weights.sum()), counts={"reshaped": int(reshaped)} if reshaped else {})

    def describe(self, agreement: Agreement) -> str:
        parts = "".join(f"; {name} {part.loss:.1%}" for name, part in agreement.parts.items())
        return describe(agreement.counts) + parts

    def distortion(self, reference: Sequence["Tensor"], outputs: Sequence["Tensor"]) -> "Tensor":
        """The boxes', and for the best anchors the share of the box whose mask changes."""
        import torch

        (boxes, scores, weights), (_, _, new_weights), _ = self.dense_pair(reference, outputs)
        best, anchors = scores.amax(-1).topk(min(_WATCHED_ANCHORS, scores.shape[1]))
        images = torch.arange(len(anchors), device=anchors.device)[:, None]
        before, after = (
            torch.einsum("bke,behw->bkhw", coefficients[images, anchors], side[1]).sigmoid()
            for coefficients, side in ((weights, reference), (new_weights, outputs))
        )
        height, width = before.shape[2:]
        x1, y1, x2, y2 = (boxes[images, anchors] * width / self.masks.size[1])[..., None, None].unbind(2)
        y, x = torch.arange(height, device=x1.device)[:, None], torch.arange(width, device=x1.device)
        inside = (x + 1 > x1) & (x < x2) & (y + 1 > y1) & (y < y2)
        changed = ((after - before).abs() * inside).sum((2, 3)) / (before * inside).sum((2, 3)).clamp(min=1)
        return super().distortion(reference, outputs) + (changed * best * (best > self.threshold)).sum()
