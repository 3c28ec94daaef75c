"""The reference: the model, its pipeline and its inputs."""

import copy
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import numpy as np
from msgspec import structs

from parity.backends.torch import Forward
from parity.core import cache
from parity.core.case import Calibrator, Case, Precision
from parity.core.errors import InputError, ParityError, one_line
from parity.core.progress import announce
from parity.core.recent import Recent
from parity.core.tensors import DeviceArray, Sample, ShapeRange, Tensors, TensorSpec, Trace, to_numpy
from parity.core.words import shapes_text
from parity.families import FAMILIES
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.graph.modules import ModulePairs, pair_modules
from parity.graph.quantise import quantise
from parity.graph.session import Session
from parity.graph.storage import cached_graph
from parity.io.samples import Samples
from parity.models.inputs import all_samples, calibration_samples
from parity.models.job import Job, merge
from parity.models.weights import Weights
from parity.stages.base import Pipeline, Stage

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")


def _shared(make: "Callable[[Reference], T]") -> T:
    """A `cached_property` that a reference's variants and threads share."""

    def get(self: "Reference") -> T:
        if make.__name__ not in self._made:
            with self._making:
                if make.__name__ not in self._made:
                    self._made[make.__name__] = make(self)
        return self._made[make.__name__]

    return cast(T, property(get, doc=make.__doc__))


class Reference:
    """What every target is compared with. It never changes: each part is made when it is first needed."""

    def __init__(self, job: Job) -> None:
        self.job, self.family = job, job.family
        self._made: dict[str, Any] = {}
        self._making = threading.RLock()
        self._recent = Recent()
        self.samples = all_samples(job.case, self.family)[: job.case.limit]
        deployed = job.artifact.settings(self.family) if job.artifact else self.family.dump_settings(job.case)
        ending = {"decode": deployed.get("decode", {})}  # A deployment with raw heads needs a reference with them.
        self.weights = Weights(job, job.case_with(ending))
        self._told = merge(ending, self.weights.settings())
        fixed = self.weights.graph is not None and all(self.weights.graph.inputs[0].shape[1:])
        if deployed.get("imgsz") and not fixed:
            self._told = merge(self._told, {"imgsz": deployed["imgsz"]})
        self._declared = job.case_with(self._told)
        """The case before the model has run."""
        self.input_stage = self.family.input_stage(self._declared)

    @cached_property
    def case(self) -> Case:
        """With what the model's outputs show of how to decode them."""
        return self.job.case_with(merge(self._told, self.family.output_settings(self._declared, self.example_outputs)))

    def variant(self, samples: Samples | None = None, case: Case | None = None) -> "Reference":
        """The same model on other inputs, or with other conventions after the engine."""
        outputs, other = self.output_specs, copy.copy(self)
        vars(other).pop("samples_key", None)
        other.samples, other.case = samples or self.samples, case or self.case
        other.pipeline = self.family.pipeline(case, outputs) if case else self.pipeline
        return other

    def told(self, settings: dict[str, Any]) -> "Reference":
        """With conventions after the engine that a deployment has shown, save those that the user has stated."""
        if not settings:
            return self
        unstated = {
            name: {key: value for key, value in table.items() if key not in self.job.settings.get(name, {})}
            for name, table in settings.items()
        }
        tables = {name: structs.replace(getattr(self.case, name), **table) for name, table in unstated.items()}
        other = self.variant(case=structs.replace(self.case, **tables))
        other.job = dataclasses.replace(self.job, options=merge(self.job.options, unstated))
        vars(other.job)["artifact"] = self.job.artifact  # It may have loaded a large graph.
        return other

    @property
    def module(self) -> "nn.Module | None":
        return self.weights.module

    @cached_property
    def pipeline(self) -> Pipeline:
        self.require_family(self.output_specs, self.case.weights or "the model")
        return self.family.pipeline(self.case, self.output_specs)

    def require_family(self, outputs: tuple[TensorSpec, ...], what: str) -> None:
        if self.family.fits(self.case, outputs):
            return
        others = [name for name in FAMILIES.names() if FAMILIES.load(name)().fits(self.case, outputs)]
        shapes = shapes_text(outputs)
        hint = f"try --model {' or '.join(others)}" if others else self.family.misfit(self.case, outputs)
        if others and outputs != self.output_specs and self.case.weights:  # The reference does fit the family.
            hint = f"it looks like {' or '.join(others)}, so check that it was exported from {self.case.weights}"
        hint = hint or "to compare its tensors alone, give --model custom"
        raise InputError(f"{what} outputs {shapes}, which is not what {self.family.name} outputs; {hint}")

    @cached_property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        """A size is left open only if it differs between the samples."""
        seen = [{name: array.shape for name, array in self.example_outputs.items()}]
        for sample in self.samples[1:] if any(shapes.min != shapes.max for shapes in self._sample_ranges or ()) else ():
            seen.append({name: array.shape for name, array in self.outputs(self.feeds(sample)).items()})
        sizes = {name: map(set, zip(*(shapes[name] for shapes in seen), strict=True)) for name in seen[0]}
        return tuple(
            TensorSpec(name, array.dtype.name, tuple(size.pop() if len(size) == 1 else None for size in sizes[name]))
            for name, array in self.example_outputs.items()
        )

    @cached_property
    def example_outputs(self) -> Tensors:
        return self.outputs(self.example)

    @cached_property
    def _sample_ranges(self) -> list[ShapeRange] | None:
        def samples() -> Iterator[Sample]:
            yield from self.samples
            yield from calibration_samples(self.case, self.family)

        return self.family.input_ranges(self.case, samples())

    @cached_property
    def example(self) -> Tensors:
        return self.feeds(self.samples[0])

    @property
    def export_feeds(self) -> Tensors:
        """`example`, under the names that Parity and YOLO give an export's inputs."""
        return {"images" if name == "preprocess" else name: array for name, array in self.example.items()}

    @cached_property
    def samples_key(self) -> str:
        """Changes with the images and with the conventions of any stage."""
        return cache.digest(self.input_stage, self.pipeline.after, self.case.metric, self.samples.key)

    def feeds(self, sample: Sample) -> Tensors:
        return self.input_stage.reference(sample, {})

    def graph_feeds(self, feeds: Tensors) -> Tensors:
        """`feeds` under the names of the float graph's inputs."""
        return self.graph.named(feeds)

    def trace(self, sample: Sample) -> Trace:
        """Every stage's right output."""
        feeds = self.feeds(sample)
        outputs = self.outputs(feeds)
        if not all(array.size and np.isfinite(array).all() for array in outputs.values()):
            raise InputError(f"the reference's own output is empty, NaN or infinite on {sample.path}")
        return self.pipeline.trace(sample, feeds, outputs)

    def outputs(self, feeds: Tensors) -> Tensors:
        """The reference network's outputs, from the cache if it has them."""
        key = cache.digest(self.weights.key, *feeds, *feeds.values())  # Names too: they say which input is which.

        def save(folder: Path) -> None:
            np.savez(folder / "outputs.npz", **self.forward(feeds))  # type: ignore[arg-type]

        def load() -> Tensors:
            with np.load(cache.folder("outputs", key, save) / "outputs.npz") as stored:
                return dict(stored)

        return self._recent.get(key, load if self.weights.key else lambda: self.forward(feeds))

    def forward(self, feeds: Tensors) -> Tensors:
        """Run the reference network in strict FP32."""
        if self.weights.graph:
            feeds = self.graph_feeds(feeds)
            for spec in self.graph.inputs:
                if spec.shape and spec.name in feeds and not spec.accepts(shape := feeds[spec.name].shape):
                    raise InputError(
                        f"{self._declared.weights} takes an input of {list(spec.shape)}, not {list(shape)}"
                    )
            return self.float_session.run(feeds)
        run = self._forward
        try:
            return {name: to_numpy(tensor) for name, tensor in run.named(feeds).items()}
        except Exception as error:  # The user's model.
            shapes = ", ".join(str(list(array.shape)) for array in feeds.values())
            advice = self.family.size_advice(self.module, self._declared.imgsz)
            raise InputError(f"the reference cannot run on an input of {shapes}: {one_line(error)}{advice}") from error

    def forward_on_device(self, feeds: dict[str, DeviceArray]) -> list[DeviceArray]:
        """A PyTorch reference's outputs, left where they are."""
        return self._forward(feeds)

    @_shared
    def _forward(self) -> Forward:
        assert self.module is not None
        return Forward(self.module)

    @_shared
    def float_session(self) -> Session:
        return Session(self.graph)

    @_shared
    def graph(self) -> Graph:
        if self.weights.graph:
            return self.weights.graph
        feeds = self.export_feeds
        ranges = dict(zip(feeds, self.input_ranges(), strict=True))

        def build() -> Graph:
            from parity.graph.export import export

            assert self.module is not None
            announce("exporting to ONNX")
            outputs = [spec.name for spec in self.output_specs]
            return export(self.module, feeds, outputs, self.case.export, ranges)

        tools = [cache.version(name) for name in ("onnx", "onnxscript", "onnxslim")]
        key = cache.digest(self.weights.key, ranges, self.case.export, tools)
        return cached_graph("exported", key, build) if self.weights.key else build()

    @_shared
    def module_pairs(self) -> ModulePairs:
        def pair() -> ModulePairs:
            assert self.module is not None
            announce("pairing modules with tensors")
            return pair_modules(self.module, self.graph, self.graph_feeds(self.example))

        if self.weights.graph:
            return ModulePairs({}, {}, 0, [])
        return self.remember("modules", ModulePairs, pair, *self.example.values())

    def remember(self, kind: str, shape: type[T], build: Callable[[], T], *parts: object) -> T:
        """A value that follows from the model, its float graph and `parts`."""
        if self.weights.key is None:
            return build()
        return cache.value(kind, cache.digest(self.weights.key, self.graph.digest, *parts), shape, build)

    def converted(self, precision: Precision, calibrator: Calibrator | None = None) -> Graph:
        """The float graph at another precision."""
        if precision == "fp16" or precision == "bf16":
            return to_float_type(self.graph, precision)
        if precision == "fp32" or precision == "tf32":
            return self.graph
        method, feeds = calibrator or self.case.calibrator, self.calibration_feeds()
        key = cache.digest(self.graph.digest, precision, method, self.input_stage, feeds.samples.key)
        return cached_graph("calibrated", key, lambda: quantise(self.graph, feeds, precision, method))

    def calibration_feeds(self) -> "Feeds":
        return Feeds(calibration_samples(self.case, self.family), self.input_stage, self.graph_feeds)

    def input_ranges(self) -> list[ShapeRange]:
        if self.case.shapes is None:
            fixed = [ShapeRange(array.shape, array.shape, array.shape) for array in self.example.values()]
            return self._sample_ranges or fixed
        if len(self.example) != 1 or self.case.imgsz is None:
            raise ParityError("[shapes] is for a network that takes one image")
        if outside := ShapeRange(*(corner[1:] for corner in structs.astuple(self.case.shapes))).excludes(
            self.case.imgsz
        ):
            raise InputError(f"the input size under [shapes]: {outside}; widen the range or change --imgsz")
        last = self.case.preprocess.layout == "nhwc"
        corners = self.case.shapes.min, self.case.shapes.opt, self.case.shapes.max
        return [ShapeRange(*((n, h, w, 3) if last else (n, 3, h, w) for n, h, w in corners))]


class Feeds(Sequence[Tensors]):
    """Samples as the network gets them, each made when it is asked for."""

    def __init__(self, samples: Samples, stage: Stage, name: Callable[[Tensors], Tensors]) -> None:
        self.samples, self._stage, self._name = samples, stage, name

    def __len__(self) -> int:
        return len(self.samples)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...
    @overload
    def __getitem__(self, index: slice) -> "Feeds": ...
    def __getitem__(self, index: int | slice) -> "Tensors | Feeds":
        if isinstance(index, slice):
            return Feeds(self.samples[index], self._stage, self._name)
        return self._name(self._stage.reference(self.samples[index], {}))
