"""Scoring variants of a network against the reference's own results, which needs no labels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from parity.core.progress import track
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Tensors, Trace, to_numpy
from parity.graph.convert import emulate_rounding
from parity.graph.model import Graph
from parity.graph.session import Session
from parity.stages.base import Pipeline

Example: TypeAlias = tuple[Sample, Trace]
"""A sample, and the reference's finished trace on it."""

_RESAMPLES = 40


@dataclass
class Tally:
    """One variant's results so far."""

    pipeline: Pipeline
    agreement: Agreement = field(default_factory=Agreement)
    drop_terms: list[Array] = field(default_factory=list)

    def add(self, sample: Sample, reference: Trace, outputs: Iterable[Array]) -> None:
        engine = dict(zip(reference["engine"], outputs, strict=True))
        with np.errstate(all="ignore"):  # A broken model's outputs may be infinite.
            target = self.pipeline.trace(sample, reference[self.pipeline.before.name], engine)
            self.agreement += self.pipeline.agreement(reference, target)
            self.drop_terms.append(self.pipeline.drop_terms(sample, reference, target))

    @property
    def drop(self) -> float:
        """The estimated loss of accuracy."""
        return self.pipeline.expected_drop(np.concatenate(self.drop_terms))

    @property
    def standard_error(self) -> float:
        """Of `drop`, from drawing the images anew."""
        draws = np.random.default_rng(0).integers(len(self.drop_terms), size=(_RESAMPLES, len(self.drop_terms)))
        return float(
            np.std([self.pipeline.expected_drop(np.concatenate([self.drop_terms[i] for i in d])) for d in draws])
        )


class Judge:
    """Emulates graphs on a fixed set of examples, each graph once."""

    def __init__(self, pipeline: Pipeline, examples: Sequence[Example], device: str = "cpu") -> None:
        self.pipeline, self.examples, self.device = pipeline, examples, device
        self._tallies: dict[str, Tally] = {}

    def __call__(self, graph: Graph, task: str) -> Tally:
        if graph.digest not in self._tallies:
            run, tally = self._emulator(graph), Tally(self.pipeline)
            for (sample, trace), feeds in zip(track(task, self.examples), self.feeds(graph), strict=True):
                tally.add(sample, trace, map(to_numpy, run(feeds).values()))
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
