"""Any other model: tensors, text or photos go in, and its outputs are judged by its task or as they are."""

import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.core.case import Case
from parity.core.errors import InputError, one_line, unknown
from parity.core.tensors import Sample, ShapeRange, Tensors, TensorSpec, first
from parity.families.base import Settings, override_forward
from parity.families.model_inputs import ModelInputs
from parity.families.ultralytics import UltralyticsFamily
from parity.io.code import load_object, names_code
from parity.io.samples import Samples, TensorSample
from parity.stages import tasks
from parity.stages.base import Stage
from parity.stages.distributions import are_probabilities
from parity.stages.preprocess import Preprocess
from parity.stages.tensors import Inputs, TensorPipeline

if TYPE_CHECKING:
    from torch import nn

_USAGE = "give --weights: an .onnx or .pt2 file, a Hugging Face model, or module:function"
_USUAL_SIZE = 224, 224


class Custom(UltralyticsFamily):
    name = "custom"
    stages = ("engine",)

    def __init__(self) -> None:
        self._found: dict[tuple[object, ...], Samples | None] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # Another process finds the inputs for itself.

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        """Any outputs do, so it is never suggested in place of another family."""
        return case.family.lower() == self.name

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> TensorPipeline:
        before, metric = self.input_stage(case), case.metric or tasks.OUTPUTS
        if names_code(metric):
            return tasks.FunctionPipeline(before, metric.rpartition(":")[2], load_object(metric))
        if (metric := metric.lower()) not in tasks.METRICS:
            raise unknown("metric", metric, tasks.METRICS)
        if metric in (tasks.LABELS, tasks.NEXT_TOKEN):
            kind = tasks.LabelPipeline if metric == tasks.LABELS else tasks.TokenPipeline
            return kind(before, outputs, case.decode.probabilities)
        return tasks.EmbeddingPipeline(before, outputs) if metric == tasks.EMBEDDINGS else TensorPipeline(before)

    def tensors(self, case: Case, source: str | None) -> Samples | None:
        """The inputs at `source`, or generated ones. `None` if the model is to run on photos."""
        if case.weights is None:
            raise InputError(_USAGE)
        if (key := (case.weights, source)) not in self._found:
            inputs = ModelInputs(case)
            photos = inputs.on_photos and (case.images or self.sample_photos())
            self._found[key] = None if photos else inputs.find(source)
        return self._found[key]

    def input_stage(self, case: Case) -> Stage:
        example = self._example(case)
        return Inputs(tuple(example)) if example else Preprocess(case.preprocess, case.imgsz or _USUAL_SIZE)

    def _example(self, case: Case) -> Tensors:
        sample = samples[0] if (samples := self.tensors(case, case.images)) else None
        return sample.tensors if isinstance(sample, TensorSample) else {}

    def output_settings(self, case: Case, outputs: Tensors) -> Settings:
        scores = first(outputs)
        normalised = scores.ndim > 1 and scores.shape[-1] > 1 and scores.size and are_probabilities(scores, -1)
        return {"metric": tasks.metric_of(self._example(case), outputs), "decode": {"probabilities": bool(normalised)}}

    def input_ranges(self, case: Case, samples: Iterable[Sample]) -> list[ShapeRange] | None:
        """Dynamic wherever the files differ, as in the length of a text."""
        if not isinstance(stage := self.input_stage(case), Inputs):
            return None
        files = [[array.shape for array in stage.reference(sample, {}).values()] for sample in samples]
        ranges = []
        for name, shapes in zip(stage.names, zip(*files, strict=True), strict=True):
            if len({len(shape) for shape in shapes}) > 1:
                raise InputError(f"{case.images}: {name} does not have the same number of axes in every file")
            sides = list(zip(*shapes, strict=True))
            ranges.append(ShapeRange(tuple(map(min, sides)), shapes[0], tuple(map(max, sides))))
        return ranges

    def demo_module(self, case: Case) -> "nn.Module":
        raise InputError(_USAGE)

    def demo_scenes(self, split: str, count: int) -> Path:
        raise InputError(_USAGE)

    def adapt(self, module: "nn.Module", case: Case) -> "nn.Module":
        """Called by keyword if the files' keys are parameters of its `forward`, and otherwise in the files' order."""
        from torch import Tensor
        from torch.utils._pytree import tree_leaves

        from parity.families.exported import ExportedModule

        signature = module.signature() if isinstance(module, ExportedModule) else inspect.signature(module.forward)
        names, parameters = tuple(self._example(case)), signature.parameters
        named = {name for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        by_keyword, original = bool(names) and named.issuperset(names), type(module).forward
        if not by_keyword and named.intersection(names):
            stray = next(name for name in names if name not in named)
            raise InputError(
                f"{case.images or 'the deployment'}: the model takes no {stray!r}; it takes {', '.join(parameters)}"
            )

        def forward(self: "nn.Module", *tensors: Tensor) -> Any:
            try:
                outputs = (
                    original(self, **dict(zip(names, tensors, strict=True))) if by_keyword else original(self, *tensors)
                )
            except Exception as error:  # The user's model.
                if case.images or names:
                    raise
                raise InputError(
                    f"if it does not take photos, give --inputs or --input-shapes ({one_line(error)})"
                ) from error
            if hasattr(outputs, "to_tuple") and isinstance(
                outputs, Mapping
            ):  # Hugging Face's, whose exports keep names.
                outputs = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
                vars(self)["output_names"], outputs = list(outputs), list(outputs.values())
            return tuple(leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))

        return override_forward(super().adapt(module, case), forward)


FAMILY = Custom
