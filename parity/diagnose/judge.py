"""Scoring variants of a network against the reference's own results, which needs no labels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from parity.accuracy.estimate import Estimator, estimate_drop
from parity.accuracy.metric import Predictions
from parity.core.progress import track
from parity.core.results import Agreement, Drop
from parity.core.tensors import Array, Sample, Tensors, Trace, to_numpy
from parity.graph.convert import emulate_rounding
from parity.graph.model import Graph
from parity.graph.session import Session
from parity.models.reference import Reference

Example: TypeAlias = tuple[Sample, Trace]
"""A sample, and the reference's finished trace on it."""


@dataclass
class Tally:
    """One variant's results so far."""

    estimator: Estimator
    agreement: Agreement = field(default_factory=Agreement)
    drop_terms: list[Array] = field(default_factory=list)

    def add(self, sample: Sample, reference: Trace, expected: Predictions, outputs: Iterable[Array]) -> None:
        """`expected` is what the estimator keeps of `reference`."""
        engine = dict(zip(reference["engine"], outputs, strict=True))
        actual, metric = self.estimator.keep(sample, reference | {"engine": engine}), self.estimator.metric
        self.agreement += metric.agreement(expected, actual)
        self.drop_terms.append(metric.drop_terms(expected, actual))

    @cached_property
    def estimate(self) -> Drop:
        """Once every result is in."""
        return estimate_drop(self.estimator.metric, [[terms] for terms in self.drop_terms])

    @property
    def drop(self) -> float:
        return self.estimate.value


class Judge:
    """Emulates graphs on a fixed set of examples, each graph once."""

    def __init__(self, reference: Reference, examples: Sequence[Example], device: str = "cpu") -> None:
        self.pipeline, self.examples, self.device = reference.pipeline, examples, device
        self.estimator = Estimator(reference)
        self._expected = [self.estimator.keep(sample, trace) for sample, trace in examples]
        self._tallies: dict[str, Tally] = {}

    def __call__(self, graph: Graph, task: str) -> Tally:
        if graph.digest not in self._tallies:
            run, tally = self._emulator(graph), Tally(self.estimator)
            for (sample, trace), expected, feeds in zip(
                track(task, self.examples), self._expected, self.feeds(graph), strict=True
            ):
                tally.add(sample, trace, expected, map(to_numpy, run(feeds).values()))
            self._tallies[graph.digest] = tally
        return self._tallies[graph.digest]

    def feeds(self, graph: Graph) -> list[Tensors]:
        return [graph.named(trace[self.pipeline.before.name]) for _, trace in self.examples]

    def _emulator(self, graph: Graph) -> Callable[[Tensors], Tensors]:
        if self.device == "cpu":
            # Q/DQ as written, since fused INT8 kernels differ between CPUs; the float operators are still optimised.
            return Session(emulate_rounding(graph), entries={"session.disable_quant_qdq": "1"}).run
        from parity.graph.replay import Replay

        return Replay(graph, self.device).run  # type: ignore[return-value]
