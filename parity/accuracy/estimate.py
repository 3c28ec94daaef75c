"""The drop that labels would show, estimated without them."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from parity.accuracy.choice import metric_for
from parity.accuracy.metric import Metric, Predictions
from parity.core.results import Drop
from parity.core.tensors import Array, Sample, Trace
from parity.models.reference import Reference

_GROUPS = 12
"""The inputs are left out in this many groups at most, to see how much the estimate depends on them."""
_PRIOR_INPUTS = 3
"""The metric's usual scatter counts as much as the scatter seen among this many inputs."""


def estimate_drop(metric: Metric, terms: Sequence[Sequence[Array]], confidence: float = 0.9) -> Drop:
    """`terms` holds, for each input, the `Metric.drop_terms` of each of its views.

    The interval allows for the choice of inputs and for the estimator's own error.
    """
    by_input = [np.concatenate(views) for views in terms]
    rows, error = np.concatenate(by_input), metric.estimator_error
    value, z = metric.expected_drop(rows), NormalDist().inv_cdf((1 + confidence) / 2)
    factor = math.exp(z * math.hypot(_scatter(metric, by_input, value), error.relative))
    views = sum(map(len, terms))
    luck = z * math.sqrt(value * (error.luck**2 + error.per_view**2 / views))
    low, high = value - math.hypot(value - value / factor, luck), value + math.hypot(value * factor - value, luck)
    if error.counted:
        least, most = _wilson(value, float(rows[:, 1].sum()), z)
        low, high = min(low, least), max(high, most)
    return Drop(
        metric=metric.estimated_figure(rows),
        value=value,
        low=low,
        high=min(high, 1.0),
        counted=error.counted,
        confidence=confidence,
        inputs=len(terms),
        views=views,
    )


def _wilson(share: float, count: float, z: float) -> tuple[float, float]:
    """The interval of a share of `count` results."""
    centre, half = share * count + z * z / 2, z * math.sqrt(count * share * max(1 - share, 0) + z * z / 4)
    return (centre - half) / (count + z * z), (centre + half) / (count + z * z)


def _scatter(metric: Metric, by_input: Sequence[Array], value: float) -> float:
    """The standard error that comes of the choice of inputs, as a share of `value`, by the jackknife."""
    groups, usual = min(len(by_input), _GROUPS), metric.estimator_error.per_input**2 / len(by_input)
    if groups < 2 or value <= 0:
        return math.sqrt(usual)
    others = ([rows for place, rows in enumerate(by_input) if place % groups != out] for out in range(groups))
    seen = (groups - 1) * np.var([metric.expected_drop(np.concatenate(rows)) for rows in others]) / value**2
    return math.sqrt(((groups - 1) * min(seen, 1.0) + _PRIOR_INPUTS * usual) / (groups - 1 + _PRIOR_INPUTS))


class Estimator:
    """Estimates the drop of a network's outputs, between the reference's other stages."""

    def __init__(self, reference: Reference) -> None:
        self.metric = metric_for(reference.pipeline, reference.case)
        self._pipeline = reference.family.pipeline(self.metric.estimation_case(), reference.output_specs)

    def keep(self, sample: Sample, trace: Trace) -> Predictions:
        """`trace` must reach the engine. What it holds after that is not used."""
        with np.errstate(all="ignore"):  # A broken model's outputs may be infinite.
            finished = self._pipeline.trace(sample, trace[self._pipeline.before.name], trace["engine"])
            return self.metric.keep(sample, finished)

    def drop_terms(self, sample: Sample, reference: Trace, target: Trace) -> Array:
        return self.metric.drop_terms(self.keep(sample, reference), self.keep(sample, target))

    def expected_drop(self, drop_terms: Array) -> float:
        return self.metric.expected_drop(drop_terms)
