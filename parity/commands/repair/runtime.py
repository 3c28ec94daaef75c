"""The runtime that a repair is for: running candidates on it, verifying one, and timing them."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from msgspec import structs

from parity.accuracy.label_fit import require_fit
from parity.accuracy.metric import Predictions
from parity.backends import BACKENDS
from parity.commands.repair.setup import RepairSetup
from parity.core.case import Case, Precision
from parity.core.errors import ParityError, UnsupportedError
from parity.core.progress import announce, track
from parity.core.repair import Verification
from parity.core.results import Target
from parity.core.tensors import Sample, Trace, all_finite
from parity.diagnose.judge import AS_WRITTEN, Tally
from parity.diagnose.repair.cost import float_seconds
from parity.execute.chain import Route
from parity.execute.executor import Executor, Work
from parity.execute.network import EngineStage
from parity.execute.plan import TargetPlan
from parity.execute.subject import RuntimeSubject
from parity.graph.model import Graph
from parity.graph.placement import FORMS, TENSORRT
from parity.graph.quantise import WeightedLayer
from parity.io.labels import Labels
from parity.io.samples import Samples
from parity.io.text import is_yaml
from parity.measure.dataset import DataSet
from parity.models.source import ModelSource

ENOUGH_IMAGES = 30
"""On fewer, an accuracy measured with labels is mostly chance, and the estimate is the steadier figure."""
_CPU_CLOCK_TICKS = 0.1 if sys.platform == "win32" else 0.0
"""In seconds. A shorter CPU time is too coarse to use."""
_TURNS, _RUNS, _TIMING_SECONDS = 10, 4, 3.0


@dataclass
class Verified:
    """A graph after its run on the held-out inputs."""

    graph: Graph
    subject: RuntimeSubject
    target: Target
    figures: Verification


class RepairRuntime:
    def __init__(self, setup: RepairSetup, plan: TargetPlan) -> None:
        self._setup, self._plan, reference = setup, plan, setup.reference
        self.form = FORMS.get(plan.backend, TENSORRT)
        """Other runtimes get the plainest form."""
        self.missing = BACKENDS.load(plan.backend)(reference.case).missing()
        """Why it cannot run here. Its model is then emulated."""
        if self.missing:
            settings = structs.replace(
                reference.case.onnxruntime, providers=("CPUExecutionProvider",), config=AS_WRITTEN
            )
            reference = reference.variant(case=structs.replace(reference.case, onnxruntime=settings))
        self._reference, self._metric = reference, setup.judge.estimator.metric
        self.searches = plan.precision == "int8" and self.form is not TENSORRT
        """It builds a candidate quickly, and runs it faster than an emulation would."""
        self._tallies: dict[str, Tally] = {}

    def open(self, graph: Graph, precision: Precision | None = None) -> RuntimeSubject:
        backend = "onnxruntime" if self.missing else self._plan.backend
        plan = replace(self._plan, backend=backend, precision=precision or self._plan.precision)
        return RuntimeSubject(self._reference, plan, graph)

    def measure(self, graph: Graph, task: str) -> Tally:
        """On the search inputs."""
        if not self.searches:
            return self._setup.judge(graph, task)
        if graph.digest not in self._tallies:
            subject = self.open(graph)
            actual = self._predictions(subject, self._setup.images.search, self._metric.estimation_case(), task)
            tally = self._tallies[graph.digest] = Tally.of(self._metric, self._setup.judge.expected, actual.values())
            tally.latency_ms = min(self._latency(subject) for _ in range(2))
        return self._tallies[graph.digest]

    def prices(self, graph: Graph, layers: Sequence[WeightedLayer], costs: Mapping[str, int]) -> Mapping[str, float]:
        """The time that each layer takes in float or, where that cannot be measured, its multiply-adds."""
        if not self.searches:
            return costs
        backend = BACKENDS.load(self._plan.backend)(self._reference.case)
        return float_seconds(
            graph,
            layers,
            self._setup.feeds[0],
            lambda one: backend.engine(ModelSource(self._reference, one), "fp32").run,
        )

    def verify(self, graph: Graph) -> Verified:
        subject, samples, metric = self.open(graph), self._setup.images.held_out, self._metric
        actual = self._predictions(subject, samples, self._scoring_case, "Verifying on held-out inputs")
        tally, target = Tally.of(metric, self._expected.values(), actual.values()), subject.describe()
        if not tally.agreement.weight:
            raise UnsupportedError(f"there are no {metric.pipeline.unit} on the held-out images; give more images")
        if self.missing:
            target.backend, target.device, target.emulated = self._plan.backend, self.form.runtime, True
            target.notes = [f"verified in emulation, with each rounding as the file has it, since {self.missing}"]
        elif tally.drop > self._reference.case.max_drop:
            feeds = [subject.adapter.inputs([self._reference.feeds(sample)]) for sample in samples[:2]]
            target.notes += (subject.engine.explain(feeds) or ())[:2]
        target.agreement, target.drop = tally.agreement, tally.estimate
        runtime = target.device + (", emulated" if target.emulated else "")
        figures = Verification(
            runtime=runtime, images=len(samples), loss=tally.agreement.loss, estimated_drop=tally.drop
        )
        if any(kept.spoilt for kept in actual.values()):  # A NaN score is no detection, so it may cost nothing here.
            figures.estimated_drop = 1.0
            target.drop = structs.replace(tally.estimate, value=1.0, high=1.0)
            target.notes.append("its outputs hold NaN or infinity, which counts as losing everything")
        if labels := self._labels:
            figures.metric, figures.reference_accuracy = metric.figures[0], self._reference_accuracy
            figures.accuracy = metric.score({x: actual[x] for x in actual if x in labels.truths}, labels).headline
        return Verified(graph, subject, target, figures)

    def time(self, models: Sequence[Verified]) -> float | None:
        """Gives each its latency, and returns the float model's.

        They take turns, and each one's quickest turn counts, so that a busy machine does not decide which is faster.
        """
        if not (timed := [one for one in models if not one.target.emulated]):
            return None
        announce("timing")
        subjects = [one.subject for one in timed]
        with suppress(ParityError):  # A device may have room for the model only at the lower precision.
            in_float = self.open(self._setup.graph, "fp32")
            in_float.start()
            subjects.append(in_float)
        turns: list[list[float]] = []
        deadline = time.perf_counter() + _TIMING_SECONDS
        while len(turns) < _TURNS and (len(turns) < 2 or time.perf_counter() < deadline):
            turns.append([self._latency(subject) for subject in subjects])
        quickest = [min(column) for column in zip(*turns, strict=True)]
        for one, latency in zip(timed, quickest, strict=False):
            one.target.latency_ms = one.figures.latency_ms = latency
        return quickest[-1] if len(quickest) > len(timed) else None

    def _latency(self, subject: RuntimeSubject) -> float:
        stage, feeds = EngineStage(subject.engine, subject.adapter, subject.network.source), self._reference.example
        start, used = time.perf_counter(), time.process_time()
        for _ in range(_RUNS):
            stage.run([feeds])
        seconds, used = time.perf_counter() - start, time.process_time() - used
        case = self._reference.case
        on_cpu = subject.engine.device == "cpu" and not case.onnxruntime.providers and case.openvino.device == "CPU"
        # It took longer than it computed, so other programs had the cores for the rest of the time.
        if on_cpu and _CPU_CLOCK_TICKS < used < seconds:
            return min(round(1000 * used / _RUNS / stage.batch, 3), stage.latency_ms(feeds) or 0.0)
        return stage.latency_ms(feeds) or 0.0

    def _predictions(
        self, subject: RuntimeSubject | None, samples: Samples, case: Case, task: str
    ) -> dict[str, Predictions]:
        """Of the subject's network, or of the reference's, between the reference's stages."""
        reference = self._reference.variant(samples=samples)
        pipeline = reference.variant(case=case).pipeline
        route = subject.route(pipeline, ["engine"]) if subject else Route(pipeline)

        def keep(sample: Sample, traces: list[Trace]) -> Predictions:
            kept = self._metric.keep(sample, traces[0])
            kept.spoilt = next((name for name in route.own if not all_finite(traces[0][name])), "")
            return kept

        work = (Work(name, [route]) for name in track(task, samples.names))
        return dict(zip(samples.names, Executor(reference).run(work, [route], keep), strict=True))

    @cached_property
    def _labels(self) -> Labels[Any] | None:
        case, samples = self._reference.case, self._setup.images.held_out
        if len(samples) < ENOUGH_IMAGES or not (case.labels or case.images is None or is_yaml(case.images)):
            return None
        return DataSet(self._reference.variant(samples=samples)).labels

    @property
    def _scoring_case(self) -> Case:
        return self._metric.evaluation_case() if self._labels else self._metric.estimation_case()

    @cached_property
    def _expected(self) -> dict[str, Predictions]:
        return self._predictions(None, self._setup.images.held_out, self._scoring_case, "reference")

    @cached_property
    def _reference_accuracy(self) -> float:
        labels = self._labels
        assert labels
        expected = {name: kept for name, kept in self._expected.items() if name in labels.truths}
        require_fit(self._metric, labels, expected, scores := self._metric.score(expected, labels))
        return scores.headline
