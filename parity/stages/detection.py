"""The pipeline of a box detector."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from parity.compare import expected_ap
from parity.compare.detections import match
from parity.core.case import Case
from parity.core.results import Agreement
from parity.core.tensors import Array, DeviceArray, Sample, Trace, first
from parity.stages.base import Pipeline, Stage
from parity.stages.decode import Decode
from parity.stages.heads import Head
from parity.stages.nms import Nms, by_score, greedy
from parity.stages.preprocess import Preprocess
from parity.stages.restore import Restore

if TYPE_CHECKING:
    from torch import Tensor


def has_rows(stage: Stage | None) -> bool:
    """Whether its output is rows of detections."""
    return stage is not None and stage.output == "detections"


class DetectionPipeline(Pipeline):
    unit = "detections"
    before: Preprocess

    def __init__(self, case: Case, size: tuple[int, int], head: Head) -> None:
        self.head, self.columns = head, head.columns
        self.threshold = case.decode.score_threshold
        self.before = Preprocess(case.preprocess, size)
        self.after = (Decode(case.decode, head), Nms(case.nms, head.columns), Restore(self.before, head.columns))
        self._nms = case.nms
        self._faint = Decode(replace(case.decode, score_threshold=expected_ap.LOWEST_SCORE, multi_label=True), head)

    def parts(self, outputs: dict[str, DeviceArray]) -> dict[str, DeviceArray]:
        return self.head.parts(list(outputs.values()))

    def agreement(self, reference: Trace, target: Trace) -> Agreement:
        return match(first(reference["restore"]), first(target["restore"])).agreement(self.threshold)

    def drop_terms(self, sample: Sample, reference: Trace, target: Trace) -> Array:
        # A broken model can score every class of every anchor above the lowest score.
        candidates = (by_score(first(self._faint.reference(sample, trace)))[:3000] for trace in (reference, target))
        return expected_ap.drop_terms(*(greedy(rows, self._nms) for rows in candidates))

    def expected_drop(self, drop_terms: Array) -> float:
        return expected_ap.expected_drop(drop_terms)

    def distortion(self, reference: Sequence["Tensor"], outputs: Sequence["Tensor"]) -> "Tensor":
        """Over the scores near or above the threshold on either side: their change, and their boxes' shift."""
        boxes, scores, _ = self.head.dense(reference)
        new_boxes, new_scores, _ = self.head.dense(outputs)
        live = (scores > self.threshold / 2) | (new_scores > self.threshold / 2)
        rescored = ((new_scores - scores).abs() * live).sum()
        sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=4).repeat(1, 1, 2)
        shift = ((new_boxes - boxes).abs() / sides).sum(-1)
        return rescored + (shift / (1 + shift) * (scores * live).amax(-1)).sum()
