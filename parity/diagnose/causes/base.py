"""What every stage's inquiry is given, and what it answers."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from parity.core.tensors import Sample, Tensors, Trace
from parity.stages.base import Pipeline
from parity.stages.geometry import Placement
from parity.stages.preprocess import Preprocess


@dataclass(frozen=True)
class Cause:
    stage: str
    name: str
    """A row of docs/causes.md, or `unknown`."""
    message: str
    fix: str = ""
    fitted: dict[str, Any] = field(default_factory=dict)

    @property
    def explains(self) -> bool:
        """It is named, or is one of several that fit."""
        return self.name != "unknown" or "rivals" in self.fitted


@dataclass(frozen=True)
class Observation:
    """What a target made of one sample, from the earlier outputs in `given`."""

    sample: Sample
    pipeline: Pipeline
    """It inverts the geometry that the target applied to this sample."""
    given: Trace
    actual: Tensors
    previous: Tensors | None = None
    """Its output for the sample before."""


def distinct(causes: Iterable[Cause]) -> list[Cause]:
    """The first cause of each name and stage."""
    found: dict[tuple[str, str], Cause] = {}
    for cause in causes:
        found.setdefault((cause.stage, cause.name), cause)
    return list(found.values())


@dataclass(frozen=True)
class _Placed(Preprocess):
    fixed: Placement

    def placement(self, source: tuple[int, int]) -> Placement:
        return self.fixed


def placed(pipeline: Pipeline, placement: Placement) -> Pipeline:
    """`pipeline`, with its later stages undoing `placement` instead of the reference's."""
    assert isinstance(pipeline.before, Preprocess)
    other, before = copy.copy(pipeline), _Placed(pipeline.before.settings, placement.canvas, placement)
    other.after = tuple(
        replace(stage, preprocess=before) if hasattr(stage, "preprocess") else stage  # type: ignore[type-var]
        for stage in pipeline.after
    )
    return other


def dtype_cause(stage: str, description: str) -> Cause:
    fix = "Take the buffer's type from the engine, and convert halves to float instead of reinterpreting their bytes."
    return Cause(stage, "buffer-dtype", f"the buffer holds {description}", fix)


def stale_cause(stage: str, what: str = "the output is that of the image before") -> Cause:
    fix = "Clear buffers and counters for each image, and wait for the stream before reading its results."
    return Cause(stage, "nondeterminism", what, fix)
