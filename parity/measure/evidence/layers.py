"""Evidence of a layer's error: both histograms, and where in the tensor the error lies."""

import math

import numpy as np

from parity.compare.channels import drowned
from parity.core.evidence import Element, LayerDetail
from parity.core.results import Layer
from parity.core.tensors import Array
from parity.graph.model import Graph
from parity.graph.quantisers import Quantiser, quantiser_behind, quantiser_of
from parity.measure.evidence.pictures import heat_map

WORST_OTHERS = 3
_BINS, _CHANNELS, _HEAT_SIDE, _ELEMENTS = 64, 128, 96, 5


def worst_others(layers: list[Layer], chosen: list[Layer]) -> list[Layer]:
    """A few layers beyond `chosen` that are worth a close look."""
    taken = {id(layer) for layer in chosen}
    others = [layer for layer in layers if id(layer) not in taken and layer.suspicion > (False, 0, 0)]
    return sorted(others, key=lambda layer: layer.suspicion, reverse=True)[:WORST_OTHERS]


def quantiser_on(graph: Graph, tensor: str) -> Quantiser | None:
    """The quantiser that `tensor` comes out of, or else the first that reads it."""
    readers = (node for node in graph.consumers.get(tensor, ()) if node.op_type == "QuantizeLinear")
    return quantiser_behind(graph, tensor) or next((quantiser_of(graph, node.output[0]) for node in readers), None)


def layer_detail(image: str, wanted: Array, got: Array, quantiser: Quantiser | None = None) -> LayerDetail:
    """Of two tensors of one shape, not empty."""
    shape = wanted.shape
    wanted, got = (np.atleast_1d(side).astype(np.float32, copy=False) for side in (wanted, got))
    with np.errstate(all="ignore"):
        errors = np.abs(got - wanted)
    if not np.isfinite(errors).all():  # The same infinity on both sides, as in an attention mask, is no error.
        errors = np.where(wanted == got, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
    clip = step = None
    if quantiser and quantiser.scale is not None and (held := quantiser.range) and np.isfinite(held).all():
        clip = float(np.min(held)), float(np.max(held))
        step = None if quantiser.is_float else float(quantiser.scale.max())
    finite = [side[np.isfinite(side)] for side in (wanted, got)]
    span = _span(finite)
    counts = [np.histogram(side.astype(np.float64), _BINS, span)[0].tolist() for side in finite]
    channels = _channels(wanted, errors) if errors.ndim > 2 else []
    if lost := drowned(channels, step):  # The larger errors of the channels that are sound would hide them.
        errors = np.where(np.isin(np.arange(errors.shape[1]), lost).reshape(-1, *[1] * (errors.ndim - 2)), errors, 0)
    plane = errors.reshape(-1, *errors.shape[-2:]).max(0) if errors.ndim > 2 else None
    return LayerDetail(
        image=image,
        shape=shape,
        span=span,
        reference_counts=counts[0],
        actual_counts=counts[1],
        clip=clip,
        step=step,
        channels=channels,
        heat=heat_map(plane, _HEAT_SIDE) if plane is not None and plane.size > 1 else None,
        worst=_worst(wanted, got, errors),
    )


def _span(sides: list[Array]) -> tuple[float, float]:
    ends = [float(end) for side in sides if side.size for end in (side.min(), side.max())] or [0.0]
    low, high = min(ends), max(ends)
    margin = 0.0 if high > low else max(abs(low), 1.0) / 2
    return low - margin, high + margin


def _channels(wanted: Array, errors: Array) -> list[tuple[int, float, float]]:
    def rms(tensor: Array) -> Array:
        rows = np.where(np.isfinite(tensor), tensor, 0).reshape(*tensor.shape[:2], -1)
        return np.sqrt(np.einsum("ijk,ijk->j", rows, rows, dtype=np.float64) * rows.shape[1] / rows.size)

    error, signal = rms(errors), rms(wanted)
    share, run = error / np.maximum(signal, 1e-30), math.ceil(len(error) / _CHANNELS)
    shown = (start + int(share[start : start + run].argmax()) for start in range(0, len(error), run))
    return [(index, float(f"{error[index]:.4g}"), float(f"{signal[index]:.4g}")) for index in shown]


def _worst(wanted: Array, got: Array, errors: Array) -> list[Element]:
    def value(number: np.floating) -> float | str:
        return float(number) if np.isfinite(number) else str(number)

    left, found = errors.flatten(), list[Element]()
    while len(found) < _ELEMENTS and left[place := left.argmax()] > 0:
        left[place] = 0
        index = tuple(map(int, np.unravel_index(place, errors.shape)))
        found.append(Element(index=index, reference=value(wanted[index]), actual=value(got[index])))
    return found
