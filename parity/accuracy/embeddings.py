"""Scoring embeddings: by their cosine with the reference's, and by whether each keeps its nearest neighbours."""

import io

import numpy as np

from parity.accuracy.metric import Predictions
from parity.accuracy.outputs import OutputMetric
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Trace
from parity.stages.tasks import EmbeddingPipeline, cosine_agreement

_NEIGHBOURS, _MOST_INPUTS = 10, 2000


class EmbeddingMetric(OutputMetric):
    """Keeps each output's vectors."""

    figures = ("cosine",)
    pipeline: EmbeddingPipeline

    def keep(self, sample: Sample, trace: Trace) -> Predictions:
        np.savez(file := io.BytesIO(), *self.pipeline.vectors(trace.get(self.pipeline.before.name, {}), trace))
        return Predictions((0, 0), b"", (file.getvalue(),))

    def agreement(self, reference: Predictions, target: Predictions) -> Agreement:
        return cosine_agreement(_vectors(reference), _vectors(target))

    def drop_terms(self, reference: Predictions, target: Predictions) -> Array:
        """1 minus the cosine, a weight, and each side's vector for the whole input."""
        sides = _vectors(reference), _vectors(target)
        return np.concatenate([[cosine_agreement(*sides).cost, 1], *(side[0].mean(0) for side in sides)])[None]

    def expected_drop(self, drop_terms: Array) -> float:
        return float(drop_terms[:, 0].mean())

    def remarks(self, drop_terms: Array) -> list[str]:
        sides = np.split(drop_terms[:_MOST_INPUTS, 2:], 2, axis=1)
        if not (count := min(_NEIGHBOURS, len(sides[0]) // 4)):
            return []
        before, after = (_nearest(side, count) for side in sides)
        shared = (before[:, :, None] == after[:, None]).sum() / before.size
        return [f"neighbour agreement is {shared:.1%}, over each input's {count} nearest of {len(before):,}"]


def _vectors(kept: Predictions) -> list[Array]:
    return list(np.load(io.BytesIO(kept.blobs[0])).values())


def _nearest(vectors: Array, count: int) -> Array:
    vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    likeness = vectors @ vectors.T
    np.fill_diagonal(likeness, -np.inf)
    return np.argsort(-likeness, axis=1, kind="stable")[:, :count]
