"""Which layers are themselves wrong. docs/limits.md gives the rules."""

import numpy as np

from parity.core.case import QUANTISED, Precision
from parity.core.stats import Stats
from parity.core.tensors import Tensors
from parity.graph.adapted import adapted
from parity.graph.attention import masked_scores
from parity.graph.model import WEIGHTED, is_quantised_operator
from parity.graph.pairing import Pair, span_of
from parity.measure.layers.bias_shifts import BiasShifts
from parity.measure.layers.reader import LayerReader
from parity.verdict import limits

_MASK = 1e30
"""Attention masks hold the lowest float32 on purpose; in a half type that is minus infinity, which does as well."""

_REWRITTEN_ERROR, _REWRITTEN_WEIGHTED_ERROR = 0.01, 0.1
"""In a quantised graph, what nodes that are written differently may be off by with their activations left in float.
Weights may have been clipped, and a bias that is added apart may have been corrected."""


class LayerJudge:
    """Sets each layer's limit from a faultless emulation of the first image."""

    def __init__(self, reader: LayerReader, precision: Precision) -> None:
        self._reader, self.precision = reader, precision
        self._expected: dict[str, Stats] = {}
        self._masked = masked_scores(reader.reference.graph)
        self._first: dict[str, Stats] = {}
        self._miswritten: set[str] = set()
        self.adapted = adapted(reader.pairs) if precision in QUANTISED else set()
        """Layers whose weights a quantiser changed on purpose. The target's drop judges them."""
        self.shifts = BiasShifts(reader.pairs)

    def learn(self, feeds: Tensors, first: dict[str, Stats]) -> None:
        self._first = first
        # A layer that is written differently has a reason of its own to be off, and is no sign of TF32.
        rewritten = {pair.reference for pair in self._reader.pairs if pair.difference and pair.difference.text}
        beyond = sum(limits.finite_error(s) > self.limit(name, s) for name, s in first.items() if name not in rewritten)
        if self.precision == "fp32" and self._reader.engine.device != "cpu" and beyond > min(1, len(first) // 4):
            self.precision = "tf32"  # One layer among many is a fault; GPU runtimes use TF32 throughout or not at all.
        if self.precision != "fp32":
            self._expected = self._reader.emulated(feeds, first, self.precision)
        if self.precision in QUANTISED:
            self._find_miswritten(feeds)

    def _find_miswritten(self, feeds: Tensors) -> None:
        """The emulation ran the target's own graph, so it excuses what that graph has wrong."""
        reader, pairs = self._reader, {pair.tensor: pair for pair in self._reader.pairs}
        compared = {pair.tensor for pair in reader.pairs if pair.reference in self._first}
        if not (doubtful := [pairs[tensor] for tensor in compared if not pairs[tensor].proven]):
            return
        errors = reader.unrounded(feeds, self._first)
        for pair in doubtful:
            span = span_of(pairs, pair, compared)
            if any(one.tensor in self.adapted or is_quantised_operator(one.op) for one in span):
                continue  # No float form of it is known, against which its own rounding could be told from a fault.
            near = [*span, *(pairs[source] for source in pair.sources if pair.op == "Add" and pair.difference)]
            least = limits.FLOOR[self.precision] if pair.difference and pair.difference.text else _REWRITTEN_ERROR
            least = _REWRITTEN_WEIGHTED_ERROR if any(one.op in WEIGHTED for one in near) else least
            if limits.finite_error(errors.get(pair.reference or "")) > least + 2 * sum(one.coarseness for one in span):
                self._miswritten.add(pair.tensor)

    def limit(self, name: str, stats: Stats) -> float:
        return limits.relative_limit(stats, limits.finite_error(self._expected.get(name)), self.precision)

    def is_wrong(self, pair: Pair, accumulated: Stats, isolated: Stats | None) -> bool:
        stats = isolated or accumulated
        if stats.reference_peak > _MASK or (stats.reference_nonfinite and not isolated):
            return False
        # A product can make NaN of a mask's infinity; sums and choices cannot.
        infinite = self.precision == "fp16" or stats.actual_nonfinite  # Some exporters write minus infinity itself.
        if infinite and pair.reference in self._masked and not (pair.op == "Mul" and stats.actual_nonfinite):
            return False
        if isolated and stats.actual_nonfinite and not stats.reference_nonfinite:
            return True
        if pair.tensor in self.adapted:
            return False
        cause = pair.difference.cause if pair.difference and pair.difference.text else None
        if self.precision in QUANTISED and pair.difference and pair.difference.shift:
            return self.shifts.is_wrong(pair)
        if self.precision in QUANTISED and (cause or pair.tensor in self._miswritten):
            return (cause == "weights" and pair.op in WEIGHTED) or pair.tensor in self._miswritten
        if isolated is None:
            return cause is not None and limits.finite_error(stats) > limits.FLOOR[self.precision]
        name = pair.reference or ""
        if cause == "weights" and self._shows_other_constants(name, isolated):
            return True
        # Clipping varies from image to image, so a quantised layer is held to the image that was emulated.
        stats = self._first.get(name, stats) if self.precision in QUANTISED else stats
        return limits.finite_error(stats) > self.limit(name, stats)

    def _shows_other_constants(self, name: str, isolated: Stats) -> bool:
        """Stored values that rounding cannot explain need less proof: one channel or element, however wide the rest."""
        if self.precision == "tf32" and limits.finite_error(isolated) > limits.FLOOR["fp32"]:
            return True  # The file holds FP32 values, whatever the runtime rounds them to.
        stats, expected, floor = self._first.get(name, isolated), self._expected.get(name), limits.FLOOR[self.precision]
        if stats.max_error > limits.MARGIN * (expected.max_error if expected else 0) + floor * stats.reference_peak:
            return True
        healthy = np.array(expected.channel_errors if expected else 0)
        return bool((np.array(stats.channel_errors) > limits.MARGIN * healthy + floor * stats.reference_rms).any())
