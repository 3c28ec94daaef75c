"""Running images through the reference's pipeline, a target's, or a mix of the two."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from parity.accuracy.metric import Predictions
from parity.backends.base import Engine
from parity.commands.gate.data import GateData
from parity.commands.gate.own_program import own_stages
from parity.commands.target import Deployment, open_target
from parity.core.devices import cores, gpu_missing
from parity.core.errors import InputError
from parity.core.results import Target
from parity.core.tensors import Sample, StageFunction, Tensors, Trace, all_finite
from parity.core.threads import MOST_LANES, ahead
from parity.execute.plan import CANDIDATES, DUMPS, TargetPlan
from parity.graph.session import threads_per_session
from parity.models.reference import Reference

Side: TypeAlias = tuple[str, ...]
"""The stages that are the target's own; the others are the reference's."""

REFERENCE: Side = ()

Work: TypeAlias = tuple[str, tuple[Side, ...]]
"""An image's name, and the sides to run it through."""

Runner: TypeAlias = Callable[[Iterable[Work]], Iterator[list[Predictions]]]


class Measurer:
    """One target, open beside the reference."""

    def __init__(self, data: GateData, plan: TargetPlan | None) -> None:
        self.data, self.plan = data, plan
        self._lanes = min(cores(), MOST_LANES)
        self._lane, self._copying = threading.local(), threading.Lock()
        self.engine: Engine | None = None
        self.own: dict[str, StageFunction] = {}
        if plan and plan.backend in (DUMPS, CANDIDATES):
            self.target = Target(name=plan.name, status="error", backend=plan.backend, device="your program")
            self.own = own_stages(data.evaluated, plan)
        elif plan:
            with threads_per_session(cores() // self._lanes if plan.backend == "onnxruntime" else 0):
                self._open(plan)
        self.side: Side = tuple(name for name in data.evaluated.pipeline.order if name in self.own)

    def _open(self, plan: TargetPlan) -> None:
        data = self.data
        backend, self.engine, self.target = open_target(data.reference, plan)
        stages = ("engine",) if data.case.gate.engine_only else plan.stages
        deployment = Deployment(data.evaluated, backend, self.engine, stages)
        deployment.run_engine(data.reference.example)  # A runtime may start only on first use.
        self.own = {name: partial(deployment.run_stage, name) for name in ("engine", *deployment.own)}
        self.target.notes += [f"{name} is the reference's: {why}" for name, why in deployment.unsupported.items()]

    def runner(self, side: Side) -> Runner:
        """Sides that share a runner share one reading of each image, and their common stages."""
        in_lanes = self.engine is not None and self.engine.device == "cpu" and self.target.backend == "onnxruntime"
        if gpu_missing():
            return self._side_by_side if in_lanes or not side else self._in_turn
        if in_lanes and "engine" in side:
            return self._side_by_side
        from parity.commands.gate.batches import can_batch

        return self._in_batches if can_batch(self, side) else self._in_turn

    def _side_by_side(self, work: Iterable[Work]) -> Iterator[list[Predictions]]:
        threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else cores()
        try:
            yield from ahead(lambda one: self._keep(self._read(one[0]), one[1], self._own_copy), work, self._lanes)
        finally:
            if "torch" in sys.modules:
                sys.modules["torch"].set_num_threads(threads)

    def _in_turn(self, work: Iterable[Work]) -> Iterator[list[Predictions]]:
        """For runtimes that serve one thread. Images are still read ahead."""
        for sample, sides in ahead(lambda one: (self._read(one[0]), one[1]), work, self._lanes):
            yield self._keep(sample, sides, lambda: self.data.evaluated)

    def _in_batches(self, work: Iterable[Work]) -> Iterator[list[Predictions]]:
        from parity.commands.gate.batches import Batches

        return Batches(self).run(work)

    def _read(self, name: str) -> Sample:
        return self.data.reference.samples.named(name)

    def _keep(self, sample: Sample, sides: Sequence[Side], reference: Callable[[], Reference]) -> list[Predictions]:
        pipeline, kept = self.data.evaluated.pipeline, []
        done: dict[tuple[bool, ...], Tensors] = {}
        for side in sides:
            trace: Trace = {}
            for name in pipeline.order:
                path = tuple(stage in side for stage in (*trace, name))
                if path not in done:
                    with np.errstate(all="ignore"):  # A broken model's outputs may be infinite.
                        if name in side:
                            done[path] = self.own[name](sample, trace)
                        elif name == "engine":
                            done[path] = reference().forward(trace[pipeline.before.name])
                        else:
                            done[path] = pipeline.stages[name].reference(sample, trace)
                    if name == "engine" and not side and not all_finite(done[path]):
                        raise InputError(f"the reference's own output is NaN or infinite on {sample.path}")
                trace[name] = done[path]
            kept.append(self.data.metric.keep(sample, trace))
            kept[-1].spoilt = next((name for name in side if not all_finite(trace[name])), "")
        return kept

    def _own_copy(self) -> Reference:
        """A module may hold state between its layers, so threads never share one."""
        if not hasattr(self._lane, "reference"):
            with self._copying, threads_per_session(cores() // self._lanes):
                self._lane.reference = self.data.evaluated.variant(own_model=True)
                if self._lane.reference.module is not None:
                    import torch

                    torch.set_num_threads(cores() // self._lanes)
        return self._lane.reference
