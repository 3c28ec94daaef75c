"""What a kind of pipeline is scored by."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct

from parity.core import cache
from parity.core.case import Case
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Trace
from parity.io.labels import Labels
from parity.stages.base import Pipeline


class Predictions(Struct, array_like=True, gc=False):
    """All that is held of one side's results on one image."""

    size: tuple[int, int]
    table: bytes
    """Rows of float32, which mean what the metric says."""
    blobs: tuple[bytes, ...] = ()
    """Compressed masks."""
    spoilt: str = ""
    """The first stage whose output was NaN or infinite. A metric cannot see that: such a score is no detection."""

    @classmethod
    def of(cls, size: tuple[int, int], rows: Array, blobs: Sequence[bytes] = ()) -> "Predictions":
        return cls(size, rows.astype(np.float32, copy=False).tobytes(), tuple(blobs))

    def rows(self, columns: int) -> Array:
        return np.frombuffer(self.table, np.float32).reshape(-1, columns)


@dataclass(frozen=True)
class Score:
    value: float
    draws: Array | None = None
    """The same figure on each resampling of the images; NaN where that leaves nothing to score."""
    count: int = 0
    images: int = 0
    """How many images bear on it."""
    drop_interval: tuple[float, float] | None = None
    """In place of `draws`, for a figure that is estimated without labels."""


@dataclass
class Scores:
    """One side's figures, by name."""

    figures: dict[str, Score]
    """The headline first. Those with draws are held to the limit."""
    sizes: dict[str, Score] = field(default_factory=dict)
    classes: dict[str, Score] = field(default_factory=dict)

    @property
    def headline(self) -> float:
        return next(iter(self.figures.values())).value


@dataclass(frozen=True)
class EstimatorError:
    """Standard errors of a drop that is estimated without labels, as `benchmarks.verdicts` shows them."""

    relative: float = 0.0
    """As a share of the drop, however many inputs there are."""
    luck: float = 0.0
    """Times the square root of the drop. A change may happen to fit the labels better, or worse."""
    per_input: float = 0.5
    """How much one input's drop usually differs from the mean, as a share of it."""
    per_view: float = 0.0
    """Times the square root of the drop for each view, where a view gives only one result and most lose nothing."""
    counted: bool = False
    """The drop terms are counts of changes and of results. To see no change in a few then proves little."""


class Metric(ABC):
    """Scores the results of one type of pipeline."""

    figures: ClassVar[tuple[str, ...]]
    """The names of its figures, the headline first."""
    demo_labels: ClassVar[str]
    """Where the labels lie in a folder of generated scenes."""
    noticed = 0.5
    """The `presence` at which the reference has clearly found a class."""
    glimpsed = 0.5
    """The same, for a class that the labels bear out."""
    classes: int
    estimator_error = EstimatorError()
    lowest_score = 0.0
    """Under `estimation_case`, results with a lower score are not kept."""

    def __init__(self, pipeline: Pipeline, case: Case) -> None:
        self.pipeline, self.case = pipeline, case

    @property
    def given_names(self) -> Sequence[str]:
        return self.case.names

    @property
    def names(self) -> list[str]:
        """A distinct name for each class."""
        given = self.given_names
        if len(given) != self.classes:
            return [f"class {index}" for index in range(self.classes)]
        uses = Counter(given)
        return [name if uses[name] == 1 else f"{name} ({index})" for index, name in enumerate(given)]

    @property
    def chance(self) -> float:
        """A reference that scores no more than this does not fit the labels."""
        return 0.02

    def evaluation_case(self) -> Case:
        """The conventions under which accuracy is measured."""
        return self.case

    def estimation_case(self) -> Case:
        """The conventions under which the drop is estimated without labels. They may be cheaper to run."""
        return self.evaluation_case()

    def notes(self) -> list[str]:
        """What a reader must know of how the figures were measured."""
        return []

    @abstractmethod
    def read_labels(self, source: Path, images: Mapping[str, Path]) -> Labels[Any]: ...

    def digest(self, truth: Any) -> str:
        """A hash of one image's labels."""
        return cache.digest(truth)

    @abstractmethod
    def keep(self, sample: Sample, trace: Trace) -> Predictions:
        """What scoring needs of a finished trace."""

    @abstractmethod
    def score(self, results: Mapping[str, Predictions], labels: Labels[Any], weights: Array | None = None) -> Scores:
        """`weights` is `[images, draws]`: how often each image occurs in each resampling."""

    @abstractmethod
    def agreement(self, reference: Predictions, target: Predictions) -> Agreement: ...

    @abstractmethod
    def presence(self, kept: Predictions) -> Array:
        """For each class, how strongly it shows in this image, from 0 to 1."""

    def confidences(self, kept: Predictions) -> Array:
        """Rows of class and score, for results that a deployment keeps or drops by their score."""
        return np.empty((0, 2))

    def scores_by_size(self, reference: Predictions, target: Predictions, lowest: float) -> Array:
        """For each object that the reference scores above `lowest`: its size from 0 to 2, and both sides' scores."""
        return np.empty((0, 3))

    def confusions(self, results: Mapping[str, Predictions], labels: Labels[Any]) -> Iterable[set[tuple[int, int]]]:
        """For each image, the labelled classes, each paired with the class that the results clearly give there."""
        return ()

    @abstractmethod
    def drop_terms(self, reference: Predictions, target: Predictions) -> Array:
        """Rows from which `expected_drop` estimates the loss of accuracy without labels."""

    def expected_drop(self, drop_terms: Array) -> float:
        """From the `drop_terms` of all inputs. By default each row is a cost and a weight."""
        cost, weight = drop_terms.sum(0)
        return float(cost / weight) if weight else 0.0

    def remarks(self, drop_terms: Array) -> list[str]:
        """Further figures of the whole set, as notes."""
        return []

    def estimated_figure(self, drop_terms: Array) -> str:
        """The name of the figure that `expected_drop` is of."""
        return next(iter(self.figures), "output error")


def mean_of(scores: Sequence[Score]) -> Score:
    """The mean over classes. In each draw, a class with nothing to score is left out."""
    if not scores:
        return Score(0.0)
    value = float(np.mean([score.value for score in scores]))
    if scores[0].draws is None:
        return Score(value)
    draws = np.array([score.draws for score in scores])
    return Score(value, ratio(np.nansum(draws, 0), np.isfinite(draws).sum(0)))


def ratio(part: Array, whole: Array) -> Array:
    """NaN where `whole` is zero."""
    return part / np.where(whole > 0, whole, np.nan)
