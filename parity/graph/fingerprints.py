"""A few hundred sampled values, enough to tell which tensor of another graph holds the same data."""

from functools import cache
from typing import NamedTuple

import numpy as np

from parity.core.tensors import Array, DeviceArray, Tensors
from parity.graph.model import Graph
from parity.graph.segments import Segments

_SAMPLES = 512


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    values: Array


@cache
def _positions(size: int) -> Array:
    return np.arange(size) if size <= _SAMPLES else np.random.default_rng(0).integers(size, size=_SAMPLES)


def fingerprint(tensor: Array) -> Fingerprint:
    return Fingerprint(tensor.shape, tensor.flat[_positions(tensor.size)].astype(np.float64))


def first_slot(tensor: DeviceArray, slots: int) -> DeviceArray:
    """The first sample's part of a batch. The batch may be merged with the next axis, as with attention heads."""
    return tensor[: len(tensor) // slots] if slots > 1 and tensor.ndim and len(tensor) % slots == 0 else tensor


def graph_fingerprints(graph: Graph, feeds: Tensors, slots: int = 1) -> dict[str, Fingerprint]:
    """Of every activation that a node makes, in running order. Of a batch, only the first of its `slots` counts."""
    names = [name for name in graph.producer if name in graph.activations]
    tensors = (entry for some in Segments(graph, names)(feeds) for entry in some.items())
    found = {name: fingerprint(first_slot(x, slots)) for name, x in tensors if isinstance(x, np.ndarray)}
    return {name: found[name] for name in names if name in found}


def distances(one: Fingerprint, others: dict[str, Fingerprint]) -> dict[str, float]:
    """The relative distance to each of `others` that has the same shape. All-zero tensors are close to nothing."""
    alike = {name: other.values for name, other in others.items() if other.shape == one.shape}
    if not alike:
        return {}
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(np.stack(list(alike.values())) - one.values, axis=1) / np.linalg.norm(one.values)
    return dict(zip(alike, np.nan_to_num(errors, nan=np.inf).tolist(), strict=True))
