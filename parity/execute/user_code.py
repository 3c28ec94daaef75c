"""The user's own program as a subject: its dumps, or its code for some stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from parity.backends.cuda.candidate import KernelCandidate, is_kernel
from parity.core.errors import InputError, ParityError, one_line
from parity.core.results import Target
from parity.core.tensors import Sample, StageFunction, Tensors, Trace, as_floats, to_numpy
from parity.execute.dump_layout import DumpLayout
from parity.execute.plan import CANDIDATES, DUMPS, TargetPlan
from parity.execute.subject import RuntimeSubject, Subject
from parity.execute.user_tensors import expected_specs, shaped
from parity.io.code import load_object
from parity.io.dumps import DumpFolder
from parity.models.reference import Reference
from parity.stages.base import Pipeline


@dataclass(frozen=True)
class PythonCandidate:
    """Calls a function with the arguments that docs/cpp-port.md lists. It gets copies, and its result is copied."""

    label: str
    function: Callable[..., Any]
    pipeline: Pipeline
    name: str

    def __call__(self, sample: Sample, trace: Trace) -> Tensors:
        try:
            result = self.function(*self.pipeline.arguments(self.name, sample, trace))
        except (Exception, SystemExit) as error:  # The user's code.
            raise ParityError(f"{self.label} raised {one_line(error)} on {sample.path}") from error
        if not isinstance(result, Mapping):
            several = self.name == "engine" and isinstance(result, tuple | list)
            result = dict(enumerate(result)) if several else {self.name: result}
        try:
            return {str(key): np.array(to_numpy(x) if hasattr(x, "detach") else x) for key, x in result.items()}
        except ValueError as error:
            raise InputError(f"{self.label}: what it returned for {sample.path} is not an array") from error


def load_candidate(reference: Reference, pipeline: Pipeline, name: str) -> StageFunction:
    spec = reference.case.candidates[name]
    if name not in reference.job.functions and is_kernel(spec):
        if name == "engine":
            raise InputError(f"{spec}: a kernel can replace any stage except the engine")
        return KernelCandidate(spec, pipeline.stages[name])
    if not callable(function := reference.job.functions.get(name) or load_object(spec)):
        raise InputError(f"{spec} is not a function")
    return PythonCandidate(spec, function, pipeline, name)


class _UserSubject(Subject):
    @cached_property
    def _example(self) -> Trace:
        """It gives the shapes."""
        return self.reference.trace(self.reference.samples[0])


class CodeSubject(_UserSubject):
    def describe(self) -> Target:
        return Target(name=self.plan.name, status="error", backend=CANDIDATES, device="your code")

    def stage(self, pipeline: Pipeline, name: str) -> StageFunction:
        function, stage = load_candidate(self.reference, pipeline, name), pipeline.stages.get(name)
        return lambda sample, trace: as_floats(
            shaped(stage, self._example[name], function(sample, trace), f"your {name} on {sample.name}")
        )


class DumpSubject(_UserSubject):
    def __init__(self, reference: Reference, plan: TargetPlan) -> None:
        super().__init__(reference, plan)
        self.folder = DumpFolder(Path(str(reference.case.dumps)).expanduser(), plan.stages)
        self.layout = DumpLayout(reference, self.folder)
        self.adapter = self.layout.adapter
        self.reference = reference.told(self.adapter.settings)

    def describe(self) -> Target:
        notes = [f"of your network: {words}" for words in [self.adapter.description] if words]
        if self.adapter.stage != "engine":
            notes.append("the engine's detections stand for nms; an nms dump replaces them, and decode is not read")
        return Target(name=self.plan.name, status="error", backend=DUMPS, device="your program", notes=notes)

    def dumped(self, sample: str) -> list[str]:
        """The stages that have a dump. That of an engine with NMS inside stands for nms, unless a later one does."""
        stages = self.folder.stages(sample)
        if self.adapter.stage == "engine" or "engine" not in stages:
            return stages
        order, found = self.reference.pipeline.order, {*stages, self.adapter.stage} - {"engine", "decode"}
        return [name for name in order if name in found]

    @property
    def stages(self) -> tuple[str, ...]:
        """The final ones. Earlier dumps are in the program's own geometry, which later stages might not share."""
        order = self.reference.pipeline.order
        return tuple(order[order.index("restore") :] if "restore" in order else order[-1:])

    def stage(self, pipeline: Pipeline, name: str) -> StageFunction:
        if absent := next((one for one in self.reference.samples.names if name not in self.dumped(one)), None):
            raise InputError(f"{self.folder.path}: the gate needs every image's {name}, and {absent} has none")
        return lambda sample, trace: as_floats(self.read(pipeline, sample, name, self._example[name]))

    def read(self, pipeline: Pipeline, sample: Sample, name: str, expected: Tensors) -> Tensors:
        """A stage's dump, under the names and in the layout of `expected`."""
        stage = pipeline.stages.get(name)
        from_engine = name == "engine" or (name == self.adapter.stage and name not in self.folder.stages(sample.name))
        if from_engine and (outputs := self.layout.outputs(sample)):
            adapted = self.adapter.outputs(outputs)
            return adapted if name == "engine" else {name: adapted[name]}
        tensors = self.folder.read(sample.name, name, expected_specs(stage, expected))
        tensors = shaped(stage, expected, tensors, self.folder.source(sample.name, name))
        return self.layout.inputs(tensors) if name == pipeline.before.name else tensors


def open_subject(reference: Reference, plan: TargetPlan) -> Subject:
    kinds: dict[str, Callable[[Reference, TargetPlan], Subject]] = {DUMPS: DumpSubject, CANDIDATES: CodeSubject}
    return kinds.get(plan.backend, RuntimeSubject.of_file)(reference, plan)
