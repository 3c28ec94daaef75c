"""Scoring a classifier."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from parity.accuracy.expected_top1 import expected_loss, loss_from_changes
from parity.accuracy.metric import EstimatorError, Metric, Predictions, Score, Scores, ratio
from parity.core.case import Case
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Trace, first
from parity.io.labels import Labels
from parity.io.labels_folders import read_class_folders
from parity.stages.classes import ClassPipeline


class ClassMetric(Metric):
    """Keeps rows of class and probability, best first."""

    figures = ("top-1", "top-5")
    demo_labels = "images"
    estimator_error = EstimatorError(relative=0.2, luck=0.08, per_input=1.0, per_view=0.8)

    def __init__(self, pipeline: ClassPipeline, case: Case) -> None:
        super().__init__(pipeline, case)
        self.classes = max(pipeline.decode.classes, 2)

    @property
    def chance(self) -> float:
        return max(0.02, min(1.5, 1 + self.classes / 20) / self.classes)

    def read_labels(self, source: Path, images: Mapping[str, Path]) -> Labels[int]:
        return read_class_folders(source, images, self.case.names, self.classes)

    def keep(self, sample: Sample, trace: Trace) -> Predictions:
        rows = first(trace["decode"])
        # Where the scores are NaN every probability is 0, and the first classes win by their place alone.
        usable = (rows[:, 0] >= 0) & (rows[:, 0] < self.classes) & np.isfinite(rows[:, 1]) & (rows[0, 1] > 0)
        return Predictions.of(sample.size, rows[usable])

    def score(self, results: Mapping[str, Predictions], labels: Labels[int], weights: Array | None = None) -> Scores:
        truth = np.array([labels.truths[name] for name in results])
        hits = [kept.rows(2)[:, 0] == label for kept, label in zip(results.values(), truth, strict=True)]
        best, names = np.array([row[:1].any() for row in hits]), self.names

        def share(among: Array) -> Score:
            drawn = None if weights is None else ratio(weights[among & best].sum(0), weights[among].sum(0))
            return Score(float(best[among].mean()), drawn, int(among.sum()), int(among.sum()))

        figures = {"top-1": share(truth >= 0), "top-5": Score(float(np.mean([row.any() for row in hits])))}
        return Scores(figures, classes={names[label]: share(truth == label) for label in np.unique(truth)})

    def agreement(self, reference: Predictions, target: Predictions) -> Agreement:
        moved = np.abs(self.presence(reference) - self.presence(target)).max()
        same = np.array_equal(reference.rows(2)[:1, 0], target.rows(2)[:1, 0])
        return Agreement(cost=float(moved), weight=1, counts={"kept" if same else "reclassified": 1})

    def presence(self, kept: Predictions) -> Array:
        rows, shares = kept.rows(2), np.zeros(self.classes, np.float32)
        shares[rows[:, 0].astype(np.intp)] = rows[:, 1]
        return shares

    def confidences(self, kept: Predictions) -> Array:
        """The best probability alone, and all under one class: which class wins is for the drop to judge."""
        return kept.rows(2)[:1] * (0, 1)

    def confusions(self, results: Mapping[str, Predictions], labels: Labels[int]) -> Iterator[set[tuple[int, int]]]:
        for name, kept in results.items():
            yield {(labels.truths[name], int(best)) for best in kept.rows(2)[:1, 0]}

    def drop_terms(self, reference: Predictions, target: Predictions) -> Array:
        """The expected loss, and 1 if the best class has changed."""
        ours, theirs = reference.rows(2), target.rows(2)
        return np.array([[expected_loss(ours, theirs), not np.array_equal(ours[:1, 0], theirs[:1, 0])]])

    def expected_drop(self, drop_terms: Array) -> float:
        return max(float(drop_terms[:, 0].mean()), loss_from_changes(int(drop_terms[:, 1].sum()), len(drop_terms)))
