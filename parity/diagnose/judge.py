"""Scoring variants of a network against the reference's own results, which needs no labels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from parity.accuracy.estimate import Estimator, estimate_drop
from parity.accuracy.metric import Metric, Predictions
from parity.core.progress import track
from parity.core.results import Agreement, Drop
from parity.core.tensors import Sample, Tensors, Trace, to_numpy
from parity.graph.convert import emulate_rounding
from parity.graph.model import Graph
from parity.graph.session import Session
from parity.models.reference import Reference

Example: TypeAlias = tuple[Sample, Trace]
"""A sample, and the reference's finished trace on it."""

AS_WRITTEN = {"session.disable_quant_qdq": "1"}
"""Has ONNX Runtime compute Q/DQ in float, since fused INT8 kernels differ between CPUs. The rest is still optimised."""


@dataclass
class Tally:
    """How far one variant's results are from the reference's."""

    estimate: Drop
    agreement: Agreement
    latency_ms: float | None = None

    @classmethod
    def of(cls, metric: Metric, expected: Iterable[Predictions], actual: Iterable[Predictions]) -> "Tally":
        terms, agreement = [], Agreement()
        for pair in zip(expected, actual, strict=True):
            terms.append([metric.drop_terms(*pair)])
            agreement += metric.agreement(*pair)
        return cls(estimate_drop(metric, terms), agreement)

    @property
    def drop(self) -> float:
        return self.estimate.value


Measure: TypeAlias = Callable[[Graph, str], Tally]
"""Runs a graph on the search inputs. The text names the task in the progress display."""


class Judge:
    """A `Measure` that emulates each graph, once."""

    def __init__(self, reference: Reference, examples: Sequence[Example], device: str = "cpu") -> None:
        self.pipeline, self.examples, self.device = reference.pipeline, examples, device
        self.estimator = Estimator(reference)
        self.expected = [self.estimator.keep(sample, trace) for sample, trace in examples]
        self._tallies: dict[str, Tally] = {}

    def __call__(self, graph: Graph, task: str) -> Tally:
        if graph.digest not in self._tallies:
            run = self._emulator(graph)

            def kept(example: Example, feeds: Tensors) -> Predictions:
                sample, trace = example
                engine = dict(zip(trace["engine"], map(to_numpy, run(feeds).values()), strict=True))
                return self.estimator.keep(sample, trace | {"engine": engine})

            actual = map(kept, track(task, self.examples), self.feeds(graph))
            self._tallies[graph.digest] = Tally.of(self.estimator.metric, self.expected, actual)
        return self._tallies[graph.digest]

    def feeds(self, graph: Graph) -> list[Tensors]:
        return [graph.named(trace[self.pipeline.before.name]) for _, trace in self.examples]

    def _emulator(self, graph: Graph) -> Callable[[Tensors], Tensors]:
        if self.device == "cpu":
            return Session(emulate_rounding(graph), entries=AS_WRITTEN).run
        from parity.graph.replay import Replay

        return Replay(graph, self.device).run  # type: ignore[return-value]
