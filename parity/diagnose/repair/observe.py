"""One pass over the calibration inputs: how far each tensor reaches, and what each layer is fed."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from parity.core.errors import InputError
from parity.core.progress import track
from parity.core.tensors import Array, Tensors
from parity.graph.model import Graph
from parity.graph.nodes import attributes
from parity.graph.quantise import WeightedLayer
from parity.graph.segments import Segments

_ROWS, _KEPT_ROWS = 8192, 2048
"""Of a layer's input, over all calibration inputs: the places that are read, and those of which the values are kept."""
_TAIL, _BLOCK = 256, 32
_BUDGET = 1 << 27
"""Of entries in all layers' covariances, which bounds memory and time. The widest layers go without."""


@dataclass
class LayerInputs:
    """Random places of a layer's input. A row holds all that one output value is computed from."""

    rows: int = 0
    total: Array | float = 0.0
    products: Array | None = None
    """The sum of each row's outer product with itself."""
    values: list[Array] = field(default_factory=list)
    """Some of the places, as `[places, channels]`."""


@dataclass
class Tails:
    """A tensor's lowest and highest values on each input."""

    count: int = 0
    """Of all its values."""
    lows: list[Array] = field(default_factory=list)
    highs: list[Array] = field(default_factory=list)

    def add(self, array: Array) -> None:
        values = array.ravel() if array.size else np.zeros(1, np.float32)
        # Sorting all would take longer than the network does. Values far apart are seldom both among the highest.
        blocks = values.reshape(math.gcd(len(values), _BLOCK) if len(values) > _BLOCK * _TAIL * 8 else 1, -1)
        lows, highs = blocks.min(0), blocks.max(0)
        if not np.isfinite([lows.min(), highs.max()]).all():
            return self.add(values[np.isfinite(values)])
        kept = min(_TAIL, len(lows))
        self.lows.append(np.partition(lows, kept - 1)[:kept].copy())
        self.highs.append(np.partition(highs, -kept)[-kept:].copy())
        self.count += len(values)
        return None


@dataclass
class Observed:
    tails: dict[str, Tails]
    inputs: dict[str, LayerInputs]


def observe(
    graph: Graph, tensors: Collection[str], layers: Sequence[WeightedLayer], feeds: Sequence[Tensors]
) -> Observed:
    if not len(feeds):
        raise InputError("calibration needs at least one image")
    tails, readers = defaultdict[str, Tails](Tails), defaultdict(list)
    inputs, room = dict[str, LayerInputs](), _BUDGET
    for layer in sorted((layer for layer in layers if _has_rows(graph, layer)), key=_width):
        readers[layer.activation].append(layer)
        room -= (size := 0 if attributes(graph.by_name[layer.name]).get("group", 1) > 1 else _width(layer)) ** 2
        inputs[layer.name] = LayerInputs(products=np.zeros((size, size), np.float32) if size and room >= 0 else None)
    segments, random = Segments(graph, [name for name in tensors if name in graph.producer]), np.random.default_rng(0)
    for feed in track("Calibrating", feeds):
        for part in chain([feed], segments(feed)):
            for name, array in ((name, array) for name, array in part.items() if name in tensors):
                tails[name].add(array)
                for layer in readers[name] if array.size else ():
                    rows = np.nan_to_num(
                        _rows(graph, layer, array, math.ceil(_ROWS / len(feeds)), random), False, 0, 0, 0
                    )
                    seen = inputs[layer.name]
                    seen.values.append(rows[: math.ceil(_KEPT_ROWS / len(feeds)), :, rows.shape[2] // 2].copy())
                    rows = rows.reshape(len(rows), -1)
                    seen.rows, seen.total = seen.rows + len(rows), seen.total + rows.sum(0, np.float64)
                    if seen.products is not None:
                        seen.products += rows.T @ rows
    return Observed(dict(tails), inputs)


def _width(layer: WeightedLayer) -> int:
    return layer.values.size // layer.values.shape[layer.axis or 0]


def _has_rows(graph: Graph, layer: WeightedLayer) -> bool:
    node = graph.by_name[layer.name]
    return layer.axis is not None and node.op_type != "ConvTranspose" and not attributes(node).get("transA")


def _rows(graph: Graph, layer: WeightedLayer, array: Array, count: int, random: np.random.Generator) -> Array:
    """`[places, channels, taps of the kernel]`. A kernel is centred on its place, with zeros outside the image."""
    node = graph.by_name[layer.name]
    if node.op_type != "Conv":
        rows = array.reshape(-1, array.shape[-1])
        return rows[random.permutation(len(rows))[:count], :, None]
    kernel, sides = np.array(layer.values.shape[2:]), np.array(array.shape[2:])
    taps = (np.indices(kernel.tolist()).reshape(len(kernel), -1).T - kernel // 2) * attributes(node).get("dilations", 1)
    places = random.choice(sides.prod(), min(count, sides.prod()), replace=False)
    at = np.transpose(np.unravel_index(places, sides))[:, None] + taps
    flat = np.ravel_multi_index(tuple(at.transpose(2, 0, 1)), sides, mode="clip")
    image = array[random.integers(len(array))].reshape(array.shape[1], -1)
    return np.ascontiguousarray((image[:, flat] * ((at >= 0) & (at < sides)).all(2)).transpose(1, 0, 2))
