"""Scoring a class for each pixel."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from parity.accuracy.metric import EstimatorError, Metric, Predictions, Score, Scores, mean_of, ratio
from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Trace, first
from parity.io.labels import Labels, beside_images, files_in, pair_with_images
from parity.io.labels_masks import meaning_of_white, read_mask
from parity.io.text import is_yaml
from parity.stages.distributions import distribution
from parity.stages.pixels import PixelPipeline

_LEVELS = 15


class PixelMetric(Metric):
    """Keeps each class's share of the image, and two maps: the class, and coarsely its lead over the next."""

    figures = ("mIoU", "pixel accuracy")
    demo_labels = "masks"
    estimator_error = EstimatorError(relative=0.2, luck=0.06, per_input=0.9)
    noticed, glimpsed = 0.01, 0.002
    pipeline: PixelPipeline

    def __init__(self, pipeline: PixelPipeline, case: Case) -> None:
        super().__init__(pipeline, case)
        self.classes = pipeline.decode.classes

    @property
    def given_names(self) -> Sequence[str]:
        without_background = len(self.case.names) == self.classes - 1
        return ["background", *self.case.names] if without_background else self.case.names

    @property
    def chance(self) -> float:
        """The background alone can be right."""
        return min(0.3, 1 / self.classes)

    def read_labels(self, source: Path, images: Mapping[str, Path]) -> Labels[Path]:
        if is_yaml(source):
            entries = beside_images(images, "masks", ".png")
        elif source.is_file():
            raise InputError(f"{source}: this model's labels are a folder with a PNG mask for each image")
        else:
            entries = files_in(source, ".png")
        return Labels(str(source), pair_with_images(source, entries, images))

    def keep(self, sample: Sample, trace: Trace) -> Predictions:
        decode = self.pipeline.decode
        chosen = np.clip(first(trace["decode"]), -1, self.classes).astype(np.int16)
        shares = np.sort(distribution(decode.scores(trace), 2, decode.probabilities), 2)
        lead = np.rint(np.clip(shares[..., -1] - shares[..., -2], 0, 1) * _LEVELS).astype(np.uint8)
        blobs = [zlib.compress(array.tobytes(), 1) for array in (chosen, lead)]
        return Predictions.of(sample.size, self._tally(chosen.ravel()) / chosen.size, blobs)

    def score(self, results: Mapping[str, Predictions], labels: Labels[Path], weights: Array | None = None) -> Scores:
        common, labelled, union = np.zeros((3, len(results), self.classes))
        for row, (truth, chosen) in enumerate(self._labelled_pixels(results, labels)):
            common[row], labelled[row] = self._tally(truth[truth == chosen]), self._tally(truth)
            union[row] = labelled[row] + self._tally(chosen) - common[row]
        # Only labelled classes count, so that both sides are averaged over the same ones.
        classes = {}
        for label in np.flatnonzero(labelled.any(0)):
            images, drawn = int(np.count_nonzero(labelled[:, label])), None
            if weights is not None:
                drawn = ratio(
                    common[:, label] @ weights, (union[:, label] @ weights) * (labelled[:, label] @ weights > 0)
                )
            classes[self.names[label]] = Score(
                float(common[:, label].sum() / union[:, label].sum()), drawn, images, images
            )
        right = Score(float(common.sum() / max(labelled.sum(), 1)))
        return Scores({"mIoU": mean_of(list(classes.values())), "pixel accuracy": right}, classes=classes)

    def _labelled_pixels(
        self, results: Mapping[str, Predictions], labels: Labels[Path]
    ) -> Iterator[tuple[Array, Array]]:
        """For each image, the true and the chosen class of each source pixel that has a label."""
        shape = np.delete(self.pipeline.decode.shape, [0, self.pipeline.decode.axis])
        white = meaning_of_white(labels.truths.values(), self.classes)
        for name, kept in results.items():
            truth = read_mask(labels.truths[name], kept.size, self.classes, white)
            blank = Sample(name, Path(), np.empty((*kept.size, 0), np.uint8))
            chosen = self.pipeline.source_classes(blank, {"decode": {"decode": _chosen(kept).reshape(shape)}})
            yield truth[truth >= 0], chosen[truth >= 0]

    def confusions(self, results: Mapping[str, Predictions], labels: Labels[Path]) -> Iterator[set[tuple[int, int]]]:
        for truth, chosen in self._labelled_pixels(results, labels):
            yield {(int(label), int(self._tally(chosen[truth == label]).argmax())) for label in np.unique(truth)}

    def agreement(self, reference: Predictions, target: Predictions) -> Agreement:
        ours, _, changed, lead = self._changes(reference, target)
        counts = {"kept": len(ours) - len(lead), "reclassified": len(lead)}
        weight = np.count_nonzero(changed | (ours != reference.rows(1).argmax()))
        return Agreement(cost=float(lead.sum()), weight=float(weight), counts=counts)

    def presence(self, kept: Predictions) -> Array:
        return kept.rows(1)[:, 0]

    def drop_terms(self, reference: Predictions, target: Predictions) -> Array:
        """By class, as shares of the image: what the changed pixels lose, what either side gives it, and its own area.

        A changed pixel loses the square of the lead that its class had: near an edge, either class is as often right.
        """
        ours, theirs, changed, lead = self._changes(reference, target)
        lost, area = self._tally(ours[changed], lead**2) + self._tally(theirs[changed], lead**2), self._tally(ours)
        return np.array([[lost, area + self._tally(theirs[changed]), area]]) / len(ours)

    def expected_drop(self, drop_terms: Array) -> float:
        """A class with only a few pixels counts for less: they are likely to be the reference's own mistake."""
        lost, union, area = drop_terms.sum(0)
        seen = area > 0
        return (
            float(np.average(lost[seen] / union[seen], weights=np.minimum(area[seen], self.noticed)))
            if seen.any()
            else 0.0
        )

    def _changes(self, reference: Predictions, target: Predictions) -> tuple[Array, Array, Array, Array]:
        ours, theirs = _chosen(reference), _chosen(target)
        return ours, theirs, ours != theirs, _lead(reference)[ours != theirs]

    def _tally(self, classes: Array, weights: Array | None = None) -> Array:
        return np.bincount(classes + 1, weights, self.classes + 2)[1:-1]


def _chosen(kept: Predictions) -> Array:
    return np.frombuffer(zlib.decompress(kept.blobs[0]), np.int16)


def _lead(kept: Predictions) -> Array:
    return np.frombuffer(zlib.decompress(kept.blobs[1]), np.uint8) / _LEVELS
