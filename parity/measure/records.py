"""What is kept of each input once it has gone through the reference and the targets."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct, field

from parity.accuracy.choice import metric_for
from parity.accuracy.metric import Predictions
from parity.compare.stats import CpuMeter
from parity.compare.stats_sums import Sums
from parity.core.devices import gpu_missing
from parity.core.results import Agreement
from parity.core.tensors import Array, DeviceArray, Sample, Tensors, Trace, all_finite
from parity.execute.chain import Route
from parity.execute.executor import CACHED_INPUTS, Executor, Work
from parity.execute.subject import Subject
from parity.models.reference import Reference
from parity.stages.base import Pipeline

if TYPE_CHECKING:
    from parity.execute.device import DeviceExecutor


class Side(NamedTuple):
    """A target, and the stages that are its own. The others are the reference's."""

    target: str = ""
    stages: tuple[str, ...] = ()


REFERENCE = Side()
Item: TypeAlias = tuple[str, tuple[Side, ...], int]
"""An input's name, the sides to run it through, and which view of it."""


class Record(Struct, array_like=True):
    """One side on one input."""

    predictions: Predictions
    expected: Predictions | None = None
    """The reference's. This and what follows are there only where the side was compared with it."""
    drop_terms: Array | None = None
    agreement: Agreement = field(default_factory=Agreement)
    errors: dict[str, Sums] = {}
    """Of each part of the network's outputs."""


def output_errors(
    pipeline: Pipeline, expected: dict[str, DeviceArray], actual: dict[str, DeviceArray], name: str
) -> dict[str, Sums]:
    if all(isinstance(tensor, np.ndarray) or not tensor.is_cuda for tensor in actual.values()):
        pipeline.measure(meter := CpuMeter(), expected, actual, name)
        return meter.sums()
    from parity.backends.cuda.meter import GpuMeter

    pipeline.measure(on_gpu := GpuMeter(), expected, actual, name)
    return on_gpu.sums()


class Recorder:
    """Runs any sides of some subjects in one pass, which reads each input and runs the reference once.

    For the gate it keeps each side's predictions, so that the reference's can come from the cache. Otherwise it is
    `comparing`: it measures each side against the reference while both sides' outputs are at hand.
    """

    def __init__(self, reference: Reference, subjects: Iterable[Subject], comparing: bool) -> None:
        self.reference, self.comparing = reference, comparing
        self.subjects = {subject.plan.name: subject for subject in subjects}
        self.metric = metric_for(reference.pipeline, reference.case)
        self.case = self.metric.estimation_case() if comparing else self.metric.evaluation_case()
        """The conventions under which predictions are kept."""
        self.pipeline = reference.variant(case=self.case).pipeline
        self._routes: dict[Side, list[Route]] = {}

    def routes(self, side: Side) -> list[Route]:
        """At the scoring conventions. When comparing, then its baseline, and both at the deployment's conventions."""
        if side == REFERENCE:
            return self._routes.setdefault(side, [Route(self.pipeline)])
        if side not in self._routes:
            subject, deployed = self.subjects[side.target], self.reference.pipeline
            routes = self._routes[side] = [subject.route(self.pipeline, side.stages)]
            if self.comparing:
                routes += subject.baseline(self.pipeline), subject.route(deployed, side.stages)
                routes += subject.baseline(deployed), Route(deployed)
        return self._routes[side]

    def groups(self, sides: Iterable[Side]) -> list[list[Side]]:
        """The sides that can share a pass: those that the GPU takes in batches, and the others."""
        found: dict[bool, list[Side]] = {}
        for side in sides:
            found.setdefault(self._on_device(side), []).append(side)
        return list(found.values())

    def records(self, items: Iterable[Item], sides: Sequence[Side]) -> Iterator[list[Record]]:
        """For each item, a record of each of its sides. `sides` are all that the items name."""
        items = list(items)
        routes = {its: [route for side in its for route in self.routes(side)] for its in {item[1] for item in items}}
        by_name = {name: its for name, its, _ in items}

        def reduce(sample: Sample, traces: list[Trace]) -> list[Record]:
            its, left = by_name.get(sample.name) or items[0][1], iter(traces)  # Views all have the same sides.
            return [self._record(sample, side, [next(left) for _ in self.routes(side)]) for side in its]

        executor = self._device_executor if all(map(self._on_device, sides)) else self._executor
        work = (Work(name, routes[its], index) for name, its, index in items)
        return executor.run(work, [route for side in sides for route in self.routes(side)], reduce)

    def compare(self, sample: Sample, expected: Trace, actual: Trace, agreement: Agreement) -> Record:
        """From two finished traces at the scoring conventions."""
        ours, theirs = self.metric.keep(sample, expected), self.metric.keep(sample, actual)
        record = Record(theirs, ours, self.metric.drop_terms(ours, theirs), agreement)
        if not self.metric.classes:  # Its predictions are whole tensors, and nothing reads them again.
            ours.blobs = theirs.blobs = ()
        return record

    def of_outputs(self, sample: Sample, feeds: Tensors, expected: Tensors, actual: Tensors) -> Record:
        """From network outputs that were got in another way, between the reference's stages."""
        with np.errstate(all="ignore"):
            scored, deployed = (
                [pipeline.trace(sample, feeds, side) for side in (expected, actual)]
                for pipeline in (self.pipeline, self.reference.pipeline)
            )
            return self.compare(sample, scored[0], scored[1], self.reference.pipeline.agreement(*deployed))

    def _record(self, sample: Sample, side: Side, traces: list[Trace]) -> Record:
        if len(traces) == 1:
            record = Record(self.metric.keep(sample, traces[0]))
        else:
            (scored, baseline, actual, expected, whole), pipeline = traces, self.reference.pipeline
            record = self.compare(sample, baseline, scored, pipeline.agreement(expected, actual))
            wanted = self.subjects[side.target].comparable(whole["engine"], actual["engine"])
            record.errors = output_errors(pipeline, wanted, actual["engine"], sample.name)
        spoilt = (name for name in self.routes(side)[0].own if not all_finite(traces[0][name]))
        record.predictions.spoilt = next(spoilt, "")
        return record

    def _on_device(self, side: Side) -> bool:
        """For a few inputs, compiling the kernels would take longer than they save."""
        if gpu_missing() or (self.comparing and len(self.reference.samples) <= CACHED_INPUTS):
            return False
        from parity.execute.device import runs_on_device

        return all(runs_on_device(self.reference, route) for route in self.routes(side))

    @cached_property
    def _executor(self) -> Executor:
        return Executor(self.reference, cached=self.comparing and len(self.reference.samples) <= CACHED_INPUTS)

    @cached_property
    def _device_executor(self) -> "DeviceExecutor":
        from parity.execute.device import DeviceExecutor

        return DeviceExecutor(self.reference)
