"""Rounding a layer's weights so that its output changes least, and correcting its bias for what is left."""

from dataclasses import replace

import numpy as np

from parity.core.tensors import Array
from parity.diagnose.repair.observe import LayerInputs
from parity.graph.integers import Grid, IntegerWeights
from parity.graph.quantise import WeightedLayer

_DAMPING = 0.02
"""Of the mean variance, added to each. It keeps the rounding from relying on what the calibration inputs lack."""
_ROWS_PER_WEIGHT = 2
"""With fewer rows than this for each weight of a channel, their covariance is mostly chance."""


def nearest(layer: WeightedLayer, limit: int) -> IntegerWeights:
    others = tuple(axis for axis in range(layer.values.ndim) if axis != layer.axis)
    peak = np.abs(layer.values).max(others, keepdims=True)
    scale = (np.where(peak > 1e-20, peak, 1e-20) / limit).astype(np.float32)
    return IntegerWeights(np.rint(layer.values / scale).astype(np.int8), scale.squeeze(others))


def learned(layer: WeightedLayer, limit: int, seen: LayerInputs | None, centred: bool) -> IntegerWeights:
    """Weights are rounded one at a time, and those still to come make up for each one's error, as in GPTQ.

    With `centred`, the bias will take up the mean error.
    """
    plain = nearest(layer, limit)
    if seen is None or seen.products is None or seen.rows < _ROWS_PER_WEIGHT * len(seen.products):
        return plain
    assert layer.axis is not None
    covariance = seen.products.astype(np.float64) - centred * np.outer(seen.total, seen.total) / seen.rows
    variances = covariance.diagonal().copy()
    covariance[np.diag_indices_from(covariance)] += (
        _DAMPING * max(variances.mean(), 0) + 1e-5 * seen.products.diagonal() + 1e-20
    )
    order = np.argsort(variances, kind="stable")  # Rounded from the last, so the strongest inputs come first.
    try:
        factor = np.linalg.cholesky(covariance[np.ix_(order, order)])
    except np.linalg.LinAlgError:
        return plain
    feedback = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
    exact = np.ascontiguousarray((_matrix(layer, layer.values) / plain.scale[:, None]).T[order])
    errors, codes = np.zeros_like(exact), np.zeros(exact.shape, np.int8)
    for at in reversed(range(len(order))):
        codes[order[at]] = rounded = np.rint(exact[at] + feedback[at, at + 1 :] @ errors[at + 1 :]).clip(-limit, limit)
        errors[at] = exact[at] - rounded
    shaped = codes.T.reshape(np.moveaxis(layer.values, layer.axis, 0).shape)
    return IntegerWeights(np.ascontiguousarray(np.moveaxis(shaped, 0, layer.axis)), plain.scale)


def corrected(layer: WeightedLayer, weights: IntegerWeights, seen: LayerInputs | None, grid: Grid) -> IntegerWeights:
    """With the change of bias that gives each output channel its float mean again. `grid` is the input's."""
    if seen is None or not seen.rows:
        return weights
    values = np.concatenate(seen.values)
    mean = np.reshape(seen.total, (values.shape[1], -1)) / seen.rows
    held_mean = mean + (grid.rounded(values) - values).mean(0)[:, None]
    exact, held = _matrix(layer, layer.values), _matrix(layer, weights.codes) * weights.scale[:, None]

    def output(matrix: Array, inputs: Array) -> Array:
        by_group = inputs.reshape(-1, matrix.shape[1])
        return (matrix * by_group.repeat(len(matrix) // len(by_group), 0)).sum(1)

    return replace(weights, correction=output(exact, mean) - output(held, held_mean))


def _matrix(layer: WeightedLayer, values: Array) -> Array:
    """A row for each output channel."""
    assert layer.axis is not None
    return np.moveaxis(values, layer.axis, 0).reshape(values.shape[layer.axis], -1)
