"""Choosing each tensor's range: a narrower one rounds more finely, and clips more."""

import numpy as np

from parity.core.tensors import Array
from parity.diagnose.repair.observe import Observed
from parity.graph.integers import Ranges
from parity.graph.model import Graph
from parity.graph.placement import Form, useful_range

_SHARES = np.linspace(0.05, 1, 39)[:, None]
_NEAR = 0.7
"""An input of a Concat that fills this much of the output's range is rounded once, to that range, and not twice."""


def choose_ranges(graph: Graph, seen: Observed, form: Form, caution: float) -> Ranges:
    """Each has the least squared error, where that of clipping counts `caution` times: peaks matter most."""
    ranges = {}
    for name, tails in seen.tails.items():
        useful = useful_range(graph, name)
        if np.isfinite(useful).all():  # Logits. Another input may well score higher than any of these.
            ranges[name] = useful
            continue
        lows, highs = (np.clip(np.concatenate(side), *useful) for side in (tails.lows, tails.highs))
        low, high = min(float(lows.min()), 0.0), max(float(highs.max()), 0.0)
        ranges[name] = -_end(-lows, high, tails.count / caution, form), _end(highs, -low, tails.count / caution, form)
    for node in reversed(graph.nodes) if form.whole_convolutions else ():
        if node.op_type == "Concat" and (whole := ranges.get(node.output[0])):
            for name in (name for name in node.input if name in ranges):
                low, high = ranges[name]
                if len(graph.consumers[name]) == 1 or high - low > _NEAR * (whole[1] - whole[0]):
                    ranges[name] = whole
    return ranges


def _end(tail: Array, other_end: float, count: float, form: Form) -> float:
    """`tail` holds the largest of `count` values."""
    ends = _SHARES * max(float(tail.max()), 0.0)
    # The tail tells nothing of the many values below its own lowest.
    ends = ends[ends[:, 0] >= min(np.median(tail), ends.max())]
    span = 2 * np.maximum(ends, other_end) if form.symmetric else ends + other_end
    errors = count * (span[:, 0] / 255) ** 2 / 12 + (np.maximum(tail - ends, 0) ** 2).sum(1)
    return float(ends[errors.argmin(), 0])
