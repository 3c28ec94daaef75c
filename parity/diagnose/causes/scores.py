"""Decoding for networks without boxes: a classifier's best classes, and a class for each pixel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.core.tensors import Array, first
from parity.diagnose.causes.base import Cause, Observation
from parity.diagnose.causes.decode import sigmoid
from parity.stages.base import Stage
from parity.stages.classes import TopFive
from parity.stages.distributions import distribution
from parity.stages.pixels import PixelClasses

_Replay = tuple[Stage, Callable[[Array], Array], Cause]
"""A stage that reproduces the fault when the network's output goes through the function first."""


def explain_scores(seen: Sequence[Observation]) -> list[Cause] | None:
    stage = seen[0].pipeline.stages["decode"]
    for other, change, cause in _of_classes(stage) if isinstance(stage, TopFive) else _of_pixels(stage):
        traces = [{"engine": {"": change(first(one.given["engine"]).astype(np.float32))}} for one in seen]
        if not any(
            other.compare(other.reference(one.sample, trace), one.actual, one.sample, trace).problem
            for one, trace in zip(seen, traces, strict=True)
        ):
            return [cause]
    return None


def _of_classes(stage: TopFive) -> Iterator[_Replay]:
    def shares(output: Array) -> Array:
        return distribution(output.ravel(), 0, stage.probabilities)

    as_given, fix = replace(stage, probabilities=True), "Apply one softmax to logits, and nothing to probabilities."
    for words, change in (
        ("softmax", lambda x: distribution(shares(x), 0, False)),
        ("sigmoid", lambda x: sigmoid(shares(x))),
    ):
        yield as_given, change, Cause(stage.name, "double-sigmoid", f"a {words} is applied to probabilities", fix)
    yield as_given, np.asarray, Cause(stage.name, "decode-formula", "scores are logits, not probabilities", fix)
    yield as_given, sigmoid, Cause(stage.name, "decode-formula", "a sigmoid is used instead of the softmax", fix)


def _of_pixels(stage: Stage) -> Iterator[_Replay]:
    if not isinstance(stage, PixelClasses):
        return
    order = (0, 2, 3, 1) if stage.axis == 1 else (0, 3, 1, 2)
    message = f"the {list(stage.shape)} output is read with its classes {'last' if stage.axis == 1 else 'first'}"
    cause = Cause(stage.name, "output-layout", message, "Index the buffer by the shape that the engine reports.")
    yield stage, lambda x: x.reshape([x.shape[i] for i in order]).transpose(np.argsort(order)), cause
    if stage.probabilities:
        cause = Cause(stage.name, "double-sigmoid", "a sigmoid is applied to probabilities", "Remove the sigmoid.")
        yield stage, sigmoid, cause
    elif stage.threshold is not None:
        cause = Cause(
            stage.name, "score-threshold", "logits are cut at 0.5", "Cut logits at 0, or probabilities at 0.5."
        )
        yield stage, lambda x: x - 0.5, cause
