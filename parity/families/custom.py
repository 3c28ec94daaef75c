"""Any other model: tensors from .npz files go in, and its outputs are compared as they are."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.tensors import Sample, ShapeRange, TensorSpec
from parity.families.base import Settings, override_forward
from parity.families.ultralytics import UltralyticsFamily
from parity.graph.model import Graph
from parity.io.samples import Samples, find_samples
from parity.stages.tensors import SUFFIXES, Inputs, TensorPipeline, read_inputs

if TYPE_CHECKING:
    from torch import nn

_USAGE = "give --weights (module:function, .pt2 or .onnx), and .npz files of its inputs as --images"


class Custom(UltralyticsFamily):
    name = "custom"
    stages = ("engine",)

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        """Any outputs do, but not with images for inputs."""
        return case.family.lower() == self.name

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> TensorPipeline:
        return TensorPipeline(self.input_stage(case))

    def input_stage(self, case: Case) -> Inputs:
        if case.images is None:
            raise InputError(_USAGE)
        return Inputs(tuple(read_inputs(self.find_samples(case.images)[0].path)))

    def input_ranges(self, case: Case, samples: Iterable[Sample]) -> list[ShapeRange]:
        """Dynamic wherever the files differ, as in the length of a text."""
        stage = self.input_stage(case)
        files = [[array.shape for array in stage.reference(sample, {}).values()] for sample in samples]
        ranges = []
        for name, shapes in zip(stage.names, zip(*files, strict=True), strict=True):
            if len({len(shape) for shape in shapes}) > 1:
                raise InputError(f"{case.images}: {name} does not have the same number of axes in every file")
            sides = list(zip(*shapes, strict=True))
            ranges.append(ShapeRange(tuple(map(min, sides)), shapes[0], tuple(map(max, sides))))
        return ranges

    def find_samples(self, source: str) -> Samples:
        return find_samples(source, SUFFIXES, lambda path: np.empty((0, 0, 3), np.uint8))

    def sample_photos(self) -> None:
        return None

    def demo_module(self, case: Case) -> "nn.Module":
        raise InputError(_USAGE)

    def demo_scenes(self, split: str, count: int) -> Path:
        raise InputError(_USAGE)

    def module_settings(self, module: "nn.Module") -> Settings:
        return {}

    def graph_settings(self, graph: Graph) -> Settings:
        return {}

    def adapt(self, module: "nn.Module", case: Case) -> "nn.Module":
        """Called by keyword if the files' keys are parameters of its `forward`, and otherwise in the files' order."""
        from torch import Tensor
        from torch.utils._pytree import tree_leaves

        from parity.families.exported import ExportedModule

        signature = module.signature() if isinstance(module, ExportedModule) else inspect.signature(module.forward)
        names, parameters = self.input_stage(case).names, signature.parameters
        named = {name for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        by_keyword, original = named.issuperset(names), type(module).forward
        if not by_keyword and named.intersection(names):
            stray = next(name for name in names if name not in named)
            raise InputError(f"{case.images}: the model takes no {stray!r}; it takes {', '.join(parameters)}")

        def forward(self: "nn.Module", *tensors: Tensor) -> Any:
            outputs = (
                original(self, **dict(zip(names, tensors, strict=True))) if by_keyword else original(self, *tensors)
            )
            return tuple(leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))

        return override_forward(super().adapt(module, case), forward)


FAMILY = Custom
