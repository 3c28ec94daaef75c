"""Class scores as probabilities, for the pipelines that end in an arg-max."""

from typing import TYPE_CHECKING

import numpy as np

from parity.core.tensors import Array

if TYPE_CHECKING:
    from torch import Tensor


def are_probabilities(scores: Array, axis: int) -> bool:
    """Whether a softmax, or for a lone channel a sigmoid, made these."""
    summed = scores.shape[axis] == 1 or np.allclose(scores.sum(axis), 1, atol=1e-3)
    return bool(summed and scores.min() >= 0 and scores.max() <= 1)


def distribution(scores: Array, axis: int, probabilities: bool) -> Array:
    """Probabilities along `axis`, where a lone channel stands for two classes. Zero where a score is not finite."""
    scores = scores.astype(np.float32, copy=False)
    if scores.shape[axis] == 1:
        scores = np.concatenate([1 - scores if probabilities else np.zeros_like(scores), scores], axis)
    if not probabilities:
        with np.errstate(invalid="ignore"):
            scores = np.exp(scores - scores.max(axis, keepdims=True))
            scores /= scores.sum(axis, keepdims=True)
    return np.nan_to_num(scores, posinf=0, neginf=0)


def moved_probability(reference: "Tensor", actual: "Tensor", axis: int, probabilities: bool) -> "Tensor":
    """The total variation between two sets of scores, summed over every other axis."""
    lone = reference.shape[axis] == 1
    if not probabilities:
        reference, actual = (scores.sigmoid() if lone else scores.softmax(axis) for scores in (reference, actual))
    return (actual - reference).abs().sum() / (1 if lone else 2)
