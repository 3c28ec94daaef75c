"""The contract that every runtime meets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias

from parity.core.case import Case, Precision
from parity.core.tensors import DeviceArray, ShapeRange, StageFunction, Tensors, TensorSpec
from parity.graph.model import Graph
from parity.stages.base import Execute, Stage

if TYPE_CHECKING:
    import torch

    from parity.graph.modules import ModulePairs

Probe: TypeAlias = Callable[[Tensors], Mapping[str, DeviceArray]]
"""Feeds in; the outputs and those of the wanted tensors that the runtime can show out, valid until the next call."""

Stream: TypeAlias = Callable[[Tensors], Iterator[Mapping[str, DeviceArray]]]
"""A `Probe` that gives its tensors a few at a time, in running order."""


class Source(Protocol):
    """The model, in each form that a backend may build from."""

    deployed: Graph | None
    """The user's ONNX file, or a repaired graph. It must run as it is."""
    native_file: Path | None
    """The user's file or folder, if it is in the backend's own format. Then nothing is to be built."""

    @property
    def module(self) -> "torch.nn.Module | None":
        """The reference in FP32 on the CPU; `None` if it is an ONNX file. Copy it before changing it."""

    @property
    def graph(self) -> Graph:
        """The reference as a float graph."""

    @property
    def module_pairs(self) -> "ModulePairs": ...

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The reference's, as an export would name them. This needs no export."""

    def graph_at(self, precision: Precision) -> Graph:
        """The graph to deploy: the user's ONNX file if there is one, else `graph` converted or quantised."""

    def calibration_feeds(self) -> Sequence[Tensors]: ...

    def input_ranges(self) -> list[ShapeRange]:
        """For each input, the shapes that it will be run at. Where the case gives no range, all three are equal."""


@dataclass(frozen=True)
class LayerInfo:
    """How a runtime really ran a node."""

    precision: str | None = None
    fused: str | None = None


class RuntimeFault(NamedTuple):
    """A fault of the runtime's own, and not of the graph that it was given."""

    message: str
    fix: str
    cause: str = "unknown"


class Engine(ABC):
    """A network, ready to run."""

    graph: Graph | None
    """What it was built from; `None` for a file that cannot be looked into."""
    inputs: tuple[TensorSpec, ...]
    precision: Precision
    precision_stated: bool = True
    """False where nothing says what it runs at. Its precision is then inferred from its error."""
    device: str = "cpu"
    """`cpu` or `cuda`."""
    emulated: bool = False
    concurrent: bool = False
    """Several threads may use one of its probes at once, and what a call returns stays valid."""
    on_device: ClassVar[bool] = False
    """It has `run_on_device`."""
    runs_the_module: ClassVar[bool] = False
    """It is the reference's own PyTorch module, and takes whatever batch that does."""
    notes: tuple[str, ...] = ()

    @property
    def loosest_precision(self) -> Precision:
        """On a GPU, a runtime may use TF32 where FP32 was asked for."""
        return "tf32" if self.precision == "fp32" and self.device != "cpu" else self.precision

    @abstractmethod
    def run(self, feeds: Tensors) -> Tensors:
        """The untouched model's outputs, in order, as fresh host arrays. `feeds` are named and typed as `inputs`."""

    @abstractmethod
    def probe(self, tensors: Sequence[str]) -> Probe:
        """A way to read these tensors of `graph`. Those that the runtime cannot show are left out of the result."""

    def stream(self, tensors: Sequence[str]) -> Stream:
        """`probe`, for a runtime that need not hold all of the tensors at once."""
        probe = self.probe(tensors)
        return lambda feeds: iter([probe(feeds)])

    def run_on_device(self, feeds: Mapping[str, DeviceArray]) -> Mapping[str, DeviceArray]:
        """`run`, with torch tensors on `device` in and out. The outputs are valid until the next run."""
        raise NotImplementedError

    def layer_names(self) -> Sequence[str]:
        """For an engine with no `graph`: what `probe` can show, in running order. These are paired by value."""
        return ()

    def batch_for(self, images: int) -> int:
        """How many of this many images one run takes, where the batch is dynamic."""
        return images

    def layer_info(self) -> dict[str, LayerInfo]:
        """By node of `graph`, where the runtime tells."""
        return {}

    def explain(self, feeds: Sequence[Tensors]) -> RuntimeFault | None:
        """A fault of this runtime's own that the feeds bring out and that probing would hide."""
        return None


class Backend(ABC):
    """A runtime. Its module imports nothing heavy until `missing` or later."""

    name: ClassVar[str]
    precisions: ClassVar[tuple[Precision, ...]]
    runs_onnx: ClassVar[bool] = True
    """It builds from an ONNX graph, so it can run the user's, and a faulty export is its concern."""
    by_default: ClassVar[bool] = True
    """It joins a run that names no backend."""

    def __init__(self, case: Case) -> None:
        self.case = case

    @classmethod
    def reads(cls, path: Path) -> bool:
        """Whether the content of this file or folder is in the runtime's own format. The runtime may be missing."""
        return False

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        """The files that such a model is made of."""
        return [path]

    @classmethod
    def file_precision(cls, path: Path) -> Precision | None:
        """What such a model is written in, if that can be read without running it."""
        return None

    @classmethod
    def file_settings(cls, path: Path) -> dict[str, Any]:
        """What such a model tells of itself, as keys of a case file."""
        return {}

    @abstractmethod
    def missing(self) -> str | None:
        """Why it cannot run on this machine, or `None` if it can."""

    @abstractmethod
    def describe(self) -> str:
        """Its version and device, in a few words."""

    @abstractmethod
    def default_precisions(self) -> tuple[Precision, ...]:
        """What the main job checks when no precision is asked for."""

    @abstractmethod
    def engine(self, source: Source, precision: Precision) -> Engine:
        """Raises `UnsupportedError` if it has no way to run this model at this precision."""

    @abstractmethod
    def stage(self, stage: Stage) -> StageFunction:
        """Raises `UnsupportedError` if it has no way to run this stage."""


class ProgramBackend(Backend):
    """A backend that runs any stage by executing the stage's program."""

    def stage(self, stage: Stage) -> StageFunction:
        return partial(stage.run, self.compile(stage))

    @abstractmethod
    def compile(self, stage: Stage) -> Execute: ...
