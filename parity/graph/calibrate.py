"""Choosing the range of each activation from sample inputs, in one pass and with flat memory."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from parity.core.case import Calibrator
from parity.core.errors import InputError
from parity.core.progress import track
from parity.core.tensors import Array, Tensors
from parity.graph.model import Graph
from parity.graph.session import Session

PERCENTILE = 99.99
STEPS = 127
"""INT8 steps from zero to the end of the range."""

_BINS = 8192
"""The range doubles as larger values come, so at least half of these are in use."""
_ENTROPY_BINS = 2048


class Histogram:
    """The magnitudes that one tensor has taken. Without `counting` it keeps only the largest."""

    def __init__(self, counting: bool = True) -> None:
        self.peak = 0.0
        self.width = 0.0
        self.counts = np.zeros(_BINS if counting else 0)

    def add(self, values: Array) -> None:
        peak = max(float(values.max(initial=0)), -float(values.min(initial=0)))
        if not np.isfinite(peak):
            return self.add(values[np.isfinite(values)])
        self.peak = max(self.peak, peak)
        if not peak:
            self.counts[:1] += values.size
        elif len(self.counts):
            import cv2

            self.width = self.width or peak * 1.001 / _BINS
            while peak >= self.width * _BINS:
                self.counts = np.pad(self.counts.reshape(-1, 2).sum(1), (0, _BINS // 2))
                self.width *= 2
            end = self.width * _BINS
            signed = cv2.calcHist([values.reshape(1, -1)], [0], None, [2 * _BINS], [-end, end]).ravel()
            self.counts += signed[_BINS:] + signed[_BINS - 1 :: -1]
        return None

    def limit(self, calibrator: Calibrator) -> float:
        """The magnitude that the largest quantised value stands for."""
        if calibrator == "minmax" or not self.peak:
            return self.peak
        return self.percentile(PERCENTILE) if calibrator == "percentile" else self._entropy()

    def percentile(self, percent: float) -> float:
        below = self.counts.cumsum()
        return min(self.peak, (int(np.searchsorted(below, below[-1] * percent / 100)) + 1) * self.width)

    def _entropy(self) -> float:
        """As TensorRT: the cut of a 2048-bin histogram that loses least, by KL divergence, when merged to 128 bins."""
        bins = np.minimum((np.arange(_BINS) + 0.5) * self.width / self.peak * _ENTROPY_BINS, _ENTROPY_BINS - 1)
        counts = np.bincount(bins.astype(int), self.counts, _ENTROPY_BINS)
        counts[0] = counts[1]  # Zeros are exact at any scale, and after a ReLU they would outweigh the rest.
        if not counts.any():
            return self.peak
        mass, filled, own = (np.append(0, np.cumsum(x)) for x in (counts, counts > 0, _xlogx(counts)))
        cuts = np.arange(STEPS + 1, _ENTROPY_BINS + 1)
        edges = -(-cuts[:, None] * np.arange(STEPS + 2) // (STEPS + 1))
        merged, used = np.diff(mass[edges]), np.diff(filled[edges])
        tail, last = mass[-1] - mass[cuts], counts[cuts - 1]
        log_q = np.log(np.where(merged > 0, merged, 1) / np.maximum(used, 1))
        cross = (merged * log_q).sum(1) + tail * log_q[:, -1]
        divergence = (own[cuts - 1] + _xlogx(last + tail) - cross) / mass[-1]
        divergence += np.log(np.maximum(mass[cuts], 1) / mass[-1])
        divergence[(last == 0) & (tail > 0)] = np.inf
        return float(cuts[::-1][divergence[::-1].argmin()] * self.peak / _ENTROPY_BINS)


def _xlogx(x: Array) -> Array:
    return x * np.log(np.where(x > 0, x, 1))


def observe(
    graph: Graph, tensors: Iterable[str], feeds: Collection[Tensors], counting: bool = True
) -> Iterator[Mapping[str, Histogram]]:
    """Run a float graph on each feed in turn, and yield the same histograms after each."""
    if not len(feeds):
        raise InputError("calibration needs at least one image")
    histograms = {name: Histogram(counting) for name in tensors}
    inner = [name for name in histograms if name in graph.producer]
    part = graph.computing(inner)
    session = Session(part) if inner else None
    for feed in track("Calibrating", feeds):
        seen = feed | (session.run(part.named(feed)) if session else {})
        for name, histogram in histograms.items():
            histogram.add(seen[name])
        del seen  # Or two images' tensors would be held at once.
        yield histograms


def calibrate(
    graph: Graph, tensors: Iterable[str], feeds: Sequence[Tensors], calibrator: Calibrator = "minmax"
) -> dict[str, float]:
    """The range of each tensor."""
    *_, histograms = observe(graph, tensors, feeds, counting=calibrator != "minmax")
    return {name: histogram.limit(calibrator) for name, histogram in histograms.items()}
