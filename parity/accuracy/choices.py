"""Scoring a model that chooses labels or next tokens, whatever its inputs are."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from parity.accuracy.metric import EstimatorError, Metric, Predictions, Score, Scores, ratio
from parity.core.errors import InputError
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Trace
from parity.io.labels import Labels
from parity.io.labels_folders import read_class_folders
from parity.io.listed_labels import read_label_list
from parity.stages.tasks import LabelPipeline

_NONE = -1
"""The choice of scores that are not finite."""


class ChoiceMetric(Metric):
    """Keeps a row for each choice: what was chosen, and its probability."""

    figures: ClassVar[tuple[str, ...]] = ("accuracy",)
    demo_labels = ""
    classes = 0
    estimator_error = EstimatorError(counted=True)
    pipeline: LabelPipeline

    def read_labels(self, source: Path, images: Mapping[str, Path]) -> Labels[int]:
        if source.is_dir():
            return read_class_folders(source, images, self.case.names, self.pipeline.classes)
        return read_label_list(source, images, self.case.names, self.pipeline.classes, self.case.limit is not None)

    @property
    def chance(self) -> float:
        return max(0.02, 1.1 / self.pipeline.classes)

    def keep(self, sample: Sample, trace: Trace) -> Predictions:
        outputs = self.pipeline.shares(trace.get(self.pipeline.before.name, {}), trace)
        rows = [np.column_stack([np.where(x.any(1), x.argmax(1), _NONE), x.max(1)]) for x in outputs]
        return Predictions.of((0, 0), np.concatenate(rows))

    def score(self, results: Mapping[str, Predictions], labels: Labels[int], weights: Array | None = None) -> Scores:
        if any(len(kept.rows(2)) != 1 for kept in results.values()):
            raise InputError(f"{labels.source}: labels need a model that makes one choice for each input")
        right = np.array([kept.rows(2)[0, 0] == labels.truths[name] for name, kept in results.items()])
        drawn = None if weights is None else ratio(weights[right].sum(0), weights.sum(0))
        return Scores({"accuracy": Score(float(right.mean()), drawn, len(right), len(right))})

    def agreement(self, reference: Predictions, target: Predictions) -> Agreement:
        flips, count = self.drop_terms(reference, target)[0].tolist()
        counts = {"kept": count - flips, "reclassified": flips}
        return Agreement(cost=flips, weight=count, counts={name: n for name, n in counts.items() if n})

    def presence(self, kept: Predictions) -> Array:
        return np.zeros(0)

    def drop_terms(self, reference: Predictions, target: Predictions) -> Array:
        """How many choices flip, and how many there are."""
        before, after = reference.rows(2)[:, 0], target.rows(2)[:, 0]
        return np.array([[(before != after).sum() if len(before) == len(after) else len(before), len(before)]])

    def estimated_figure(self, drop_terms: Array) -> str:
        return "label agreement"


class TokenMetric(ChoiceMetric):
    figures = ("next-token agreement",)

    def read_labels(self, source: Path, images: Mapping[str, Path]) -> Labels[int]:
        raise InputError(f"{source}: a language model is compared with the reference's own tokens; leave --labels out")

    def estimated_figure(self, drop_terms: Array) -> str:
        return self.figures[0]
