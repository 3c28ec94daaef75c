"""Scoring a detector's boxes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
from hotcoco.primitives import bbox_iou
from msgspec.structs import replace

from parity.accuracy.coco import Table, evaluate
from parity.accuracy.metric import EstimatorError, Metric, Predictions, Scores
from parity.compare import expected_ap
from parity.compare.detections import iou, match
from parity.core import cache
from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Trace, first
from parity.io.label_formats import read_objects
from parity.io.labels import Labels, Objects
from parity.stages.detection import DetectionPipeline


class BoxMetric(Metric):
    """Keeps rows of x1, y1, x2, y2, score and class, in source pixels."""

    figures: ClassVar[tuple[str, ...]] = ("mAP50-95", "mAP50")
    demo_labels = "annotations.json"
    with_masks = False
    pipeline: DetectionPipeline
    estimator_error = EstimatorError(relative=0.15, luck=0.055, per_input=0.5)
    further_misfit = 0.1
    """For `further_overlaps`: 1 less the usual overlap with its label of a result that the model is sure of."""

    def __init__(self, pipeline: DetectionPipeline, case: Case) -> None:
        super().__init__(pipeline, case)
        self.classes, self.columns = pipeline.head.classes, pipeline.columns
        # A detection that is gone may only have slipped under the threshold, which must not look like a dead class.
        cut = self.evaluation_case().decode.score_threshold
        self.glimpsed = max(0.01, min(10 * cut, cut + 0.3))
        self.lowest_score = self.estimation_case().decode.score_threshold
        self.noticed = max(case.decode.score_threshold, 0.1, self.glimpsed)

    def evaluation_case(self) -> Case:
        if self.case.dumps or "decode" in self.case.candidates:  # The user's program has its own threshold.
            return self.case
        gate = self.case.gate
        decode = replace(self.case.decode, score_threshold=gate.score_threshold, multi_label=gate.multi_label)
        return replace(self.case, decode=decode)

    def estimation_case(self) -> Case:
        case = self.evaluation_case()
        lowest = min(expected_ap.LOWEST_SCORE, self.case.decode.score_threshold)
        return replace(case, decode=replace(case.decode, score_threshold=max(lowest, case.decode.score_threshold)))

    def notes(self) -> list[str]:
        cut = self.evaluation_case().decode.score_threshold
        return [f"only detections above {cut:g} are scored, which lowers mAP"] if cut > 0.01 else []

    def read_labels(self, source: Path, images: Mapping[str, Path]) -> Labels[Objects]:
        labels = read_objects(source, images, self.case.names, self.classes, self.with_masks)
        if not any((truth.rows[:, 6] == 0).any() for truth in labels.truths.values()):
            raise InputError(f"{source}: there is no labelled object in these images")
        return labels

    def digest(self, truth: Objects) -> str:
        return cache.digest(truth.rows, truth.outlines)

    def keep(self, sample: Sample, trace: Trace) -> Predictions:
        return self.keep_rows(sample.size, first(trace["restore"]))

    def keep_rows(self, size: tuple[int, int], rows: Array) -> Predictions:
        return Predictions.of(size, rows[self.usable(rows), : self.columns.width])

    def usable(self, rows: Array) -> Array:
        """A broken target's rows may hold NaN or no class at all. They are no detections."""
        return np.isfinite(rows[:, : self.columns.width]).all(1) & (rows[:, 5] >= 0) & (rows[:, 5] < self.classes)

    def score(
        self, results: Mapping[str, Predictions], labels: Labels[Objects], weights: Array | None = None
    ) -> Scores:
        return evaluate(*self.tables(results, labels), [kept.size for kept in results.values()], self.names, weights)

    def tables(self, results: Mapping[str, Predictions], labels: Labels[Objects]) -> tuple[Table, Table]:
        """The objects and the detections, as the evaluator takes them."""
        truths = [fitted(labels, name, kept.size).rows for name, kept in results.items()]
        counts = [len(self.rows(kept)) for kept in results.values()]
        rows = np.concatenate([self.rows(kept) for kept in results.values()])
        rows[:, 2:4] = np.maximum(rows[:, 2:4] - rows[:, :2], 0)
        near, start = np.zeros(len(rows), bool), 0
        for truth, count in zip(truths, counts, strict=True):
            if count and len(truth):
                own = rows[start : start + count]
                overlap = bbox_iou(own[:, :4].astype(np.float64), truth[:, :4], truth[:, 6] > 0)
                near[start : start + count] = ((overlap > 0.499) & (own[:, 5:6] == truth[:, 5])).any(1)
            start += count
        images, objects = np.arange(len(results), dtype=np.int32), np.concatenate(truths)
        owners = images.repeat([len(truth) for truth in truths])
        return (
            Table(owners, objects[:, 5].astype(np.int32), objects[:, :4], objects[:, 4], objects[:, 6] > 0),
            Table(images.repeat(counts), rows[:, 5].astype(np.int32), rows[:, :4], rows[:, 4], near),
        )

    def agreement(self, reference: Predictions, target: Predictions) -> Agreement:
        threshold = self.case.decode.score_threshold
        return match(self.above(reference, threshold), self.above(target, threshold)).agreement(threshold)

    def presence(self, kept: Predictions) -> Array:
        rows, best = self.rows(kept), np.zeros(self.classes, np.float32)
        np.maximum.at(best, rows[:, 5].astype(np.intp), rows[:, 4])
        return best

    def confidences(self, kept: Predictions) -> Array:
        return self.rows(kept)[:, [5, 4]]

    def scores_by_size(self, reference: Predictions, target: Predictions, lowest: float) -> Array:
        """By COCO's sizes, but in the network's pixels, as a head's levels are."""

        def alike(a: Array, b: Array) -> Array:
            return (self.overlap(a[:, None], b) > 0.3) & (a[:, None, 5] == b[:, 5])

        ours, theirs = self.above(reference, lowest), self.rows(target)
        ours = ours[(alike(ours, ours) * ours[:, 4]).max(1, initial=0) <= ours[:, 4]]  # An object's best box alone.
        same = alike(ours, theirs)
        scores = (same * theirs[:, 4]).max(1, initial=0)
        # A box that has only moved, or changed its class, still has its score.
        lost, new = np.flatnonzero(scores == 0), theirs[~same.any(0) & (theirs[:, 4] > lowest), 4]
        scores[lost[: len(new)]] = new[: len(lost)]
        areas = np.abs(ours[:, 2:4] - ours[:, :2]).prod(1) * np.prod(self.pipeline.before.placement(target.size).gain)
        return np.column_stack([np.digitize(areas, (32**2, 96**2)), ours[:, 4], scores])

    def confusions(self, results: Mapping[str, Predictions], labels: Labels[Objects]) -> Iterator[set[tuple[int, int]]]:
        for name, kept in results.items():
            objects, rows = fitted(labels, name, kept.size).rows, self.above(kept, self.noticed)
            corners = np.hstack([objects[:, :2], objects[:, :2] + objects[:, 2:4]])
            scores = (iou(corners[:, None], rows) > 0.5) * rows[:, 4]
            yield {
                (int(one[5]), int(rows[row.argmax(), 5])) for one, row in zip(objects, scores, strict=True) if row.any()
            }

    def drop_terms(self, reference: Predictions, target: Predictions) -> Array:
        further = [partial(overlap, reference, target) for overlap in self.further_overlaps().values()]
        return expected_ap.drop_terms(self.rows(reference), self.rows(target), self.lowest_score, self.overlap, further)

    def expected_drop(self, drop_terms: Array) -> float:
        return max(self._expected_drops(drop_terms).values())

    def estimated_figure(self, drop_terms: Array) -> str:
        drops = self._expected_drops(drop_terms)
        return max(drops, key=drops.__getitem__)

    def _expected_drops(self, drop_terms: Array) -> dict[str, float]:
        drops = {self.figures[0]: expected_ap.expected_drop(drop_terms)}
        for shift, name in enumerate(self.further_overlaps(), 1):
            drops[name] = expected_ap.expected_drop(drop_terms, shift, self.further_misfit)
        return drops

    def overlap(self, a: Array, b: Array) -> Array:
        """What the headline figure holds to its thresholds, for rows that broadcast against each other."""
        return iou(a, b)

    def further_overlaps(self) -> dict[str, Callable[[Predictions, Predictions, Array, Array], Array]]:
        """The same for each further figure, by its name: of two sides' results, and the row numbers of their pairs."""
        return {}

    def rows(self, kept: Predictions) -> Array:
        return kept.rows(self.columns.width)

    def above(self, kept: Predictions, score: float) -> Array:
        rows = self.rows(kept)
        return rows[rows[:, 4] > score]


def fitted(labels: Labels[Objects], name: str, size: tuple[int, int]) -> Objects:
    truth = labels.truths[name].in_pixels(size)
    if truth.size not in (None, size):
        assert truth.size
        raise InputError(
            f"{labels.source}: it gives {name} as {truth.size[1]}x{truth.size[0]}, but the image, upright, is "
            f"{size[1]}x{size[0]}; it was resized or turned after it was labelled"
        )
    return truth
