"""A pipeline with no metric of its own, which is scored by its agreement with the reference alone."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from parity.accuracy.metric import Metric, Predictions, Scores
from parity.core.errors import InputError
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Trace
from parity.io.labels import Labels
from parity.stages.tasks import FunctionPipeline


class OutputMetric(Metric):
    """Keeps the output of every stage from the engine on, since any of them may be what the pipeline compares."""

    figures: ClassVar[tuple[str, ...]] = ()
    demo_labels = ""
    classes = 0

    def read_labels(self, source: Path, images: Mapping[str, Path]) -> Labels[Any]:
        raise InputError(f"{source}: {self.case.family} has no metric that takes labels; leave --labels out")

    def keep(self, sample: Sample, trace: Trace) -> Predictions:
        files = [io.BytesIO() for _ in self.pipeline.order[1:]]
        for file, stage in zip(files, self.pipeline.order[1:], strict=True):
            np.savez(file, **trace[stage])  # type: ignore[arg-type]
        return Predictions((0, 0), b"", tuple(file.getvalue() for file in files))

    def score(self, results: Mapping[str, Predictions], labels: Labels[Any], weights: Array | None = None) -> Scores:
        raise InputError(f"{self.case.family} has no metric that takes labels")

    def agreement(self, reference: Predictions, target: Predictions) -> Agreement:
        return self.pipeline.agreement(self._trace(reference), self._trace(target))

    def presence(self, kept: Predictions) -> Array:
        return np.zeros(0)

    def drop_terms(self, reference: Predictions, target: Predictions) -> Array:
        agreement = self.agreement(reference, target)
        return np.array([[agreement.cost, agreement.weight]])

    def _trace(self, kept: Predictions) -> Trace:
        stages = zip(self.pipeline.order[1:], kept.blobs, strict=True)
        return {stage: dict(np.load(io.BytesIO(blob))) for stage, blob in stages}


class FunctionMetric(OutputMetric):
    pipeline: FunctionPipeline

    def estimated_figure(self, drop_terms: Array) -> str:
        return self.pipeline.name
