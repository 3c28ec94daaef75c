"""What a model's outputs are for, where it fits no family: choosing labels or tokens, embedding, or the user's own."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.core.errors import InputError, one_line
from parity.core.results import Agreement
from parity.core.tensors import Array, Tensors, TensorSpec, Trace, first
from parity.io.signature import is_mask
from parity.stages.base import Stage
from parity.stages.distributions import are_probabilities, distribution, moved_probability
from parity.stages.tensors import TensorPipeline

if TYPE_CHECKING:
    from torch import Tensor

LABELS, NEXT_TOKEN, EMBEDDINGS, OUTPUTS = METRICS = "labels", "next-token", "embeddings", "outputs"

_SCORES, _VECTORS = re.compile("logit|prob|softmax", re.I), re.compile("embed|pooler|hidden_state", re.I)
_CACHE = re.compile("present|past")
_LEAST_VOCABULARY, _MOST_UNNAMED_LABELS = 5000, 100
_IMAGENET_CLASSES = (1000, 1001)
_LEAST = 1e-30
_LEAST_COSINE = 0.98


def metric_of(feeds: Tensors, outputs: Tensors) -> str:
    """A task is chosen only if every output is of it, since the others would go unjudged."""
    outputs = {name: array for name, array in outputs.items() if not _CACHE.match(name)}
    tokens = any(array.dtype.kind in "iu" and array.ndim == 2 for array in feeds.values())
    if not outputs or not all(array.dtype.kind == "f" and array.ndim in (2, 3) for array in outputs.values()):
        return OUTPUTS
    main = first(outputs)
    classes, lone = main.shape[-1], len(outputs) == 1
    if lone and tokens and main.ndim == 3 and classes >= _LEAST_VOCABULARY:
        return NEXT_TOKEN
    if all(map(_VECTORS.search, outputs)):
        return EMBEDDINGS
    few = tokens and classes <= _MOST_UNNAMED_LABELS
    likely = lone and main.ndim == 2 and (are_probabilities(main, 1) or few or classes in _IMAGENET_CLASSES)
    named = all(map(_SCORES.search, outputs)) and (tokens or main.ndim == 2)
    return LABELS if classes > 1 and (likely or named) else OUTPUTS


class TaskPipeline(TensorPipeline):
    """Judges the outputs whose names fit its task, or else the first."""

    named: re.Pattern[str]

    def __init__(self, before: Stage, outputs: Sequence[TensorSpec]) -> None:
        super().__init__(before)
        self.judged = [spec for spec in outputs if self.named.search(spec.name)] or [outputs[0]]
        for spec in self.judged:
            if not spec.dtype.startswith("float") or not spec.shape:
                raise InputError(f"the output {spec.name} holds no scores or vectors; use --metric {OUTPUTS}")

    def unpadded(self, feeds: Tensors, output: Array) -> Array:
        """For each row along the last axis of `output`, whether it belongs to a real token."""
        masks = (mask for name, mask in feeds.items() if is_mask(name) and mask.shape == output.shape[:-1])
        return next(masks, np.ones(output.shape[:-1])) != 0

    def outputs(self, trace: Trace) -> list[Array]:
        """A deployment may lack some."""
        outputs = trace["engine"]
        return [outputs[spec.name] for spec in self.judged if spec.name in outputs] or [first(outputs)]


class LabelPipeline(TaskPipeline):
    """Scores along the last axis: for each input, or for each of its tokens."""

    unit, named = "labels", _SCORES

    def __init__(self, before: Stage, outputs: Sequence[TensorSpec], probabilities: bool) -> None:
        super().__init__(before, outputs)
        self.probabilities, self.classes = probabilities, max(self.judged[0].sizes[-1], 2)

    def shares(self, feeds: Tensors, trace: Trace) -> list[Array]:
        """For each judged output, a row of probabilities for each choice."""
        return [distribution(x[self.unpadded(feeds, x)], 1, self.probabilities) for x in self.outputs(trace)]

    def agreement(self, reference: Trace, target: Trace) -> Agreement:
        """The probability that moves to other choices. Unlike a flip, it shows a small fault on any input."""
        total, feeds = Agreement(), reference.get(self.before.name, {})
        for before, after in zip(self.shares(feeds, reference), self.shares(feeds, target), strict=True):
            after = after if after.shape == before.shape else np.zeros_like(before)
            flips = int(((before.argmax(1) != after.argmax(1)) | ~after.any(1)).sum())
            divergence = max(float((before * (np.log(before + _LEAST) - np.log(after + _LEAST))).sum()), 0.0)
            parts = {"flips": Agreement(cost=flips, weight=len(before))}
            parts["KL"] = Agreement(cost=divergence, weight=len(before))
            counts = {"kept": len(before) - flips, "reclassified": flips}
            moved = float(np.maximum(before - after, 0).sum())
            total += Agreement(
                cost=moved, weight=len(before), counts={k: n for k, n in counts.items() if n}, parts=parts
            )
        return total

    def describe(self, agreement: Agreement) -> str:
        flips, count = agreement.counts.get("reclassified", 0), sum(agreement.counts.values())
        text = f"{flips:,} of {count:,} {self.unit} flip ({flips / max(count, 1):.1%})"
        return text + (f", KL {agreement.parts['KL'].loss:.2g}" if "KL" in agreement.parts else "")

    def distortion(self, reference: Sequence["Tensor"], outputs: Sequence["Tensor"]) -> "Tensor":
        judged = [index for index, x in enumerate(reference) if x.ndim == len(self.judged[0].shape)] or [0]
        moved = [moved_probability(reference[i].float(), outputs[i].float(), -1, self.probabilities) for i in judged]
        # A confident model's probabilities hardly move, so its scores count too.
        return sum(moved, super().distortion(*([side[i] for i in judged] for side in (reference, outputs))))


class TokenPipeline(LabelPipeline):
    unit = "next tokens"


class EmbeddingPipeline(TaskPipeline):
    unit, named = "embeddings", _VECTORS

    def vectors(self, feeds: Tensors, trace: Trace) -> list[Array]:
        """For each judged output, its rows at length 1. A text's tokens are averaged, as sentence embeddings are."""
        found = []
        for output in self.outputs(trace):
            if output.ndim == 3 and any(map(is_mask, feeds)):
                output = (output * self.unpadded(feeds, output)[..., None]).sum(1)
            rows = output.reshape(len(output) if output.ndim > 3 else -1, -1 if output.ndim > 3 else output.shape[-1])
            found.append(np.nan_to_num(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), _LEAST)))
        return found

    def agreement(self, reference: Trace, target: Trace) -> Agreement:
        feeds = reference.get(self.before.name, {})
        return cosine_agreement(self.vectors(feeds, reference), self.vectors(feeds, target))

    def describe(self, agreement: Agreement) -> str:
        return f"mean cosine {1 - agreement.loss:.4f}"


def cosine_agreement(reference: Sequence[Array], target: Sequence[Array]) -> Agreement:
    """1 minus the mean cosine, in the worst output."""
    cost = max(map(_cosine_loss, reference, target))
    return Agreement(cost=cost, weight=1, counts={"kept" if cost <= 1 - _LEAST_COSINE else "changed": 1})


def _cosine_loss(reference: Array, target: Array) -> float:
    """Of rows that have length 1, or 0."""
    if reference.shape != target.shape:
        return 1.0
    lost = np.square(reference - target).sum(1) / 2  # Unlike 1 minus their product, it is exact near zero.
    return float(np.where(reference.any(1) == target.any(1), lost, 1).clip(max=1).mean())


class FunctionPipeline(TensorPipeline):
    """Judged by the user's `function(reference_outputs, target_outputs)`: a score or a distance."""

    def __init__(self, before: Stage, name: str, function: Callable[[Tensors, Tensors], Any]) -> None:
        super().__init__(before)
        self.name, self._function = name, function

    def agreement(self, reference: Trace, target: Trace) -> Agreement:
        """How far its value is from that of a perfect target."""
        try:
            perfect, got = (float(self._function(reference["engine"], side["engine"])) for side in (reference, target))
        except Exception as error:  # The user's code.
            raise InputError(
                f"{self.name} must return a number for two dicts of outputs ({one_line(error)})"
            ) from error
        if not np.isfinite(perfect):
            raise InputError(f"{self.name} returns {perfect} for equal outputs; it must return a finite number")
        cost = abs(perfect - got) if np.isfinite(got) else 1.0
        return Agreement(cost=cost, weight=1, counts={"changed" if cost else "kept": 1})

    def describe(self, agreement: Agreement) -> str:
        return f"{self.name} is off by {agreement.loss:.3g}"
