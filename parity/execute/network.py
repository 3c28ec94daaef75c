"""A target's engine as a stage of the pipeline."""

import time
from collections.abc import Sequence
from statistics import median

from parity.backends.base import Engine
from parity.core.tensors import Sample, Tensors, Trace
from parity.models.adapter import Adapter

_TIMED_RUNS = 10


class EngineStage:
    """Takes the reference's inputs and gives its outputs, whatever the engine's own names, layout and batch."""

    def __init__(self, engine: Engine, adapter: Adapter, source: str) -> None:
        """`source` is the stage that makes the network's input."""
        self.engine, self.adapter, self.source = engine, adapter, source
        self.concurrent = engine.concurrent and engine.device == "cpu"
        self.batch = adapter.batch or 1
        """How many inputs every run takes."""
        self._seconds: list[float] = []

    def __call__(self, sample: Sample, trace: Trace) -> Tensors:
        return self.run([trace[self.source]])[0]

    def run(self, feeds: Sequence[Tensors]) -> list[Tensors]:
        """One batch, with each of `feeds` in a slot of its own."""
        inputs, start = self.adapter.inputs(feeds), time.perf_counter()
        outputs = self.engine.run(inputs)
        self._seconds.append((time.perf_counter() - start) / max(self.batch, len(feeds)))
        return [self.adapter.outputs(outputs, slot, one) for slot, one in enumerate(feeds)]

    def latency_ms(self, feeds: Tensors) -> float | None:
        """For one input. On the CPU it is the median of the runs so far; on a GPU it leaves out the copies."""
        if self.engine.emulated:
            return None
        if not (self.engine.on_device and self.engine.device == "cuda"):
            return round(1000 * median(self._seconds[1:] or self._seconds), 3)  # The first run also sets it up.
        import torch

        inputs = {name: torch.tensor(array, device="cuda") for name, array in self.adapter.inputs([feeds]).items()}
        seconds = []
        for _ in range(_TIMED_RUNS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            self.engine.run_on_device(inputs)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return round(1000 * median(seconds) / self.batch, 3)
