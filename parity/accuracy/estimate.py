"""The drop that labels would show, estimated without them."""

from collections.abc import Sequence

import numpy as np

from parity.accuracy.bootstrap import draw_weights, margin
from parity.accuracy.metric import Metric
from parity.core.results import Drop
from parity.core.tensors import Array


def estimate_drop(metric: Metric, terms: Sequence[Sequence[Array]], confidence: float = 0.9) -> Drop:
    """`terms` holds, for each input, the `Metric.drop_terms` of each of its views."""
    by_input = [np.concatenate(views) for views in terms]
    rows, lengths = np.concatenate(by_input), [len(part) for part in by_input]
    value = metric.expected_drop(rows)
    draws = [metric.expected_drop(rows.repeat(column.repeat(lengths), 0)) for column in draw_weights(len(terms)).T[:40]]
    half = margin(np.array(draws), len(terms), (1 - confidence) / 2) if len(terms) > 1 else value
    return Drop(
        metric=next(iter(metric.figures), "output error"),
        value=value,
        low=max(value - half, 0.0),
        high=min(value + half, 1.0),
        confidence=confidence,
        inputs=len(terms),
        views=sum(map(len, terms)),
    )
