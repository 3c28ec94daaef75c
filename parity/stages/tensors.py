"""The pipeline of a network that is judged by its tensors alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from parity.core.errors import InputError, UnsupportedError
from parity.core.results import Agreement
from parity.core.tensors import Array, Sample, Tensors, Trace
from parity.io.samples import TensorSample
from parity.stages.base import Comparison, Execute, Pipeline, Program, Stage

if TYPE_CHECKING:
    from torch import Tensor

_CHANGED = 0.05
"""An output that is further off than this is counted as changed."""


@dataclass(frozen=True)
class Inputs(Stage):
    """A sample's arrays as they are stored, batch axis and all. Every target gets the same ones."""

    name = "inputs"
    names: tuple[str, ...]

    def reference(self, sample: Sample, trace: Trace) -> Tensors:
        assert isinstance(sample, TensorSample)
        arrays = sample.tensors
        if arrays.keys() != set(self.names):
            raise InputError(f"{sample.path} holds {', '.join(arrays)}, but the first file {', '.join(self.names)}")
        return {name: arrays[name] for name in self.names}

    def program(self) -> Program:
        raise UnsupportedError("stored inputs are read, not computed")

    def run(self, execute: Execute, sample: Sample, trace: Trace) -> Tensors:
        return self.reference(sample, trace)

    def compare(self, expected: Tensors, actual: Tensors, sample: Sample, trace: Trace) -> Comparison:
        same = len(actual) == len(expected) and all(map(np.array_equal, expected.values(), actual.values()))
        return Comparison(None, "the same") if same else Comparison("they are not the stored inputs", severity=1)


class TensorPipeline(Pipeline):
    unit = "outputs"
    after = ()

    def __init__(self, before: Stage) -> None:
        self.before = before

    def agreement(self, reference: Trace, target: Trace) -> Agreement:
        """The error of the worst output, since nothing says which one matters."""
        errors = list(map(_error, reference["engine"].values(), target["engine"].values()))
        parts = {f"output {index}": Agreement(cost=error, weight=1) for index, error in enumerate(errors)}
        counts = {"changed" if max(errors) > _CHANGED else "kept": 1}
        return Agreement(cost=max(errors), weight=1, counts=counts, parts=parts)

    def describe(self, agreement: Agreement) -> str:
        return ", ".join(f"{name} is off by {part.loss:.2g}" for name, part in agreement.parts.items())

    def distortion(self, reference: Sequence["Tensor"], outputs: Sequence["Tensor"]) -> "Tensor":
        import torch

        pairs = ((wanted.float(), got.float()) for wanted, got in zip(reference, outputs, strict=True))
        return torch.stack([(got - x).abs().sum() / x.abs().sum().clamp(min=1e-30) for x, got in pairs]).sum()


def _error(wanted: Array, got: Array) -> float:
    """Up to 1: the error's norm over the signal's, or for whole numbers the share that differs."""
    if got.shape != wanted.shape:
        return 1.0
    if wanted.dtype.kind != "f":
        return float(np.mean(wanted != got))
    error = np.linalg.norm(got.astype(np.float64) - wanted) / max(float(np.linalg.norm(wanted)), 1e-30)
    return float(error) if error < 1 else 1.0
