"""What a stage is, and how stages make a pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import numpy as np

from parity.compare.detections import describe
from parity.core.results import Agreement
from parity.core.stats import Meter
from parity.core.tensors import Array, DeviceArray, Sample, ShapeRange, Tensors, Trace

if TYPE_CHECKING:
    import torch

Execute: TypeAlias = Callable[..., Sequence[Array]]
"""Runs a stage's `Program` on some backend: arrays in, arrays out, both in order."""

Output: TypeAlias = Literal["image", "detections", "masks", "top classes", "pixel classes", "tensors"]
"""What a stage gives. `image` is the network's input, and `tensors` anything that only its shape describes."""


@dataclass(frozen=True)
class ProgramInput:
    name: str
    dtype: str
    shapes: ShapeRange

    @classmethod
    def fixed(cls, name: str, dtype: str, *shape: int) -> "ProgramInput":
        return cls(name, dtype, ShapeRange(shape, shape, shape))


@dataclass(frozen=True)
class Program:
    """A stage's arithmetic as one PyTorch module, which exports to ONNX for the other runtimes.

    No output's shape depends on the data, since TensorRT cannot always build such a graph.
    """

    module: "torch.nn.Module"
    inputs: tuple[ProgramInput, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    """One stage's output on one sample, against what it should have been."""

    problem: str | None
    """What is wrong, or `None` if the difference is no fault."""
    summary: str = ""
    severity: float = 0.0
    """Orders the samples of one stage, worst last."""
    pairs: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    """Expected and actual values that correspond, by part, to be measured."""
    empty: bool = False
    """There was nothing on either side."""

    @classmethod
    def misshapen(cls, got: Array, expected: object) -> "Comparison":
        return cls(f"the tensor is {list(got.shape)}, expected {expected}", severity=np.inf)


class Stage(ABC):
    """A step before or after the network. Subclasses are frozen dataclasses, so `repr` keys their caches."""

    name: ClassVar[str]
    reads: ClassVar[tuple[str, ...] | None] = None
    """The earlier stages whose outputs it reads. `None` stands for all of them."""
    output: ClassVar[Output] = "tensors"

    def arguments(self, sample: Sample, trace: Trace) -> Sequence[Any] | None:
        """What a user's function for this stage is called with, if that is not the output of the stage before."""
        return None

    @abstractmethod
    def reference(self, sample: Sample, trace: Trace) -> Tensors:
        """The right output for the earlier outputs in `trace`."""

    @abstractmethod
    def program(self) -> Program: ...

    @abstractmethod
    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        """The stage's output, with its arithmetic done by `execute`."""

    @abstractmethod
    def compare(self, expected: Tensors, actual: Tensors, sample: Sample, trace: Trace) -> Comparison:
        """Judge `actual`, which was computed from the same `trace` as `expected`."""


def eager(program: Program, device: str = "cpu") -> Execute:
    """Execute a program in PyTorch."""
    import torch

    module = program.module.to(device)

    def execute(*arrays: Array) -> list[Array]:
        with torch.inference_mode():
            outputs = module(*(torch.asarray(a if a.flags.writeable else a.copy(), device=device) for a in arrays))
        return [output.cpu().numpy() for output in outputs]

    return execute


class Pipeline(ABC):
    """The stages around one network, and what its results mean."""

    before: Stage
    after: tuple[Stage, ...]
    unit: ClassVar[str]
    """What the final results are made of, in the plural."""
    notes: tuple[str, ...] = ()
    """What a reader must know of which model was checked."""

    @property
    def stages(self) -> dict[str, Stage]:
        """Every stage but the engine, by name."""
        return {stage.name: stage for stage in (self.before, *self.after)}

    @property
    def order(self) -> list[str]:
        return [self.before.name, "engine", *(stage.name for stage in self.after)]

    def earlier(self, stage: str) -> list[str]:
        return self.order[: self.order.index(stage)]

    def reads(self, stage: str) -> list[str]:
        """The earlier stages whose outputs this one reads."""
        declared = self.stages[stage].reads if stage in self.stages else None
        return self.earlier(stage) if declared is None else list(declared)

    def output(self, stage: str) -> Output:
        return self.stages[stage].output if stage in self.stages else "tensors"

    def arguments(self, stage: str, sample: Sample, trace: Trace) -> list[Any]:
        """What a user's function for this stage is called with. Arrays are copies, which it may change."""
        given = self.stages[stage].arguments(sample, trace) if stage in self.stages else None
        if given is None:
            earlier = self.earlier(stage)
            given = list(trace[earlier[-1]].values()) if earlier else [sample.image]
        return [value.copy() if isinstance(value, np.ndarray) else value for value in given]

    def finish(self, sample: Sample, trace: Trace) -> Trace:
        """`trace`, completed by the reference's stages from its last one on. It must reach the engine or later."""
        done = max(self.order.index(name) for name in trace)
        finished = dict(trace)
        for stage in self.after[done - 1 :]:
            finished[stage.name] = stage.reference(sample, finished)
        return finished

    def trace(self, sample: Sample, feeds: Tensors, outputs: Tensors) -> Trace:
        """The finished trace of a network that made `outputs` of `feeds`."""
        return self.finish(sample, {self.before.name: feeds, "engine": outputs})

    def parts(self, outputs: dict[str, DeviceArray]) -> dict[str, DeviceArray]:
        """The network's outputs cut into parts of unlike range, such as boxes and scores, to be judged apart."""
        return outputs

    def aligned(self, wanted: dict[str, DeviceArray], got: dict[str, DeviceArray]) -> dict[str, DeviceArray]:
        """The network's outputs `got`, ready to be compared with `wanted` element by element."""
        return got

    def measure(self, meter: Meter, wanted: dict[str, DeviceArray], got: dict[str, DeviceArray], image: str) -> None:
        """Add each part of two sides' network outputs to `meter`, as one image."""
        got = self.aligned(wanted, got)
        for (name, part), other in zip(self.parts(wanted).items(), self.parts(got).values(), strict=True):
            meter.add(name, part, other)
        meter.finish_image(image)

    @abstractmethod
    def agreement(self, reference: Trace, target: Trace) -> Agreement:
        """How far the target's final results are from the reference's, on one sample."""

    def describe(self, agreement: Agreement) -> str:
        """What changed, in a few words."""
        return describe(agreement.counts)

    @abstractmethod
    def distortion(self, reference: Sequence["torch.Tensor"], outputs: Sequence["torch.Tensor"]) -> "torch.Tensor":
        """A smooth stand-in for `agreement`'s cost, from the network's outputs: a scalar with a gradient."""
