"""Telling a corrected bias from a wrong one in a quantised graph.

Quantisers move biases on purpose, to cancel the mean error that rounding leaves in each channel. Such a shift is no
larger than that error. A wrong bias adds an error of its own, well above what the channel would have without it.
"""

import threading
from collections.abc import Sequence

import numpy as np
from onnx import numpy_helper

from parity.core.tensors import Array, DeviceArray, to_numpy
from parity.graph.constants import stored
from parity.graph.model import WEIGHTED, Graph
from parity.graph.nodes import drop_unused
from parity.graph.pairing import Pair

_WIDESPREAD = 0.25
"""A pass of bias correction moves at least this share of the layers."""

_GROWTH_AMONG_MANY, _GROWTH_ALONE = (6.0, 2.0), (1.25, 1.05)
"""How many times larger a shift may make the error of a channel, and of the layer.
A correction that was fitted on other images can miss on these, and there may be only one."""

_LEAST_VALUES = 8
"""With fewer in a channel, its error can be near zero by chance, and the whole layer is judged as one."""


class BiasShifts:
    def __init__(self, pairs: Sequence[Pair]) -> None:
        self._pairs = [pair for pair in pairs if pair.reference and pair.difference and pair.difference.shift]
        widespread = len(self._pairs) >= max(2, _WIDESPREAD * sum(pair.op in WEIGHTED for pair in pairs))
        self._growth = _GROWTH_AMONG_MANY if widespread else _GROWTH_ALONE
        self._adding = threading.Lock()
        self._sums: dict[str, Array] = {}
        """For each channel: its squared error with and without the shift, and how many values that covers."""

    def add(self, name: str, exact: DeviceArray, seen: DeviceArray) -> None:
        for pair in self._pairs:
            if pair.reference != name or pair.difference is None:
                continue
            shift = np.array(pair.difference.shift, np.float32)[:, None]
            right, got = (to_numpy(side).swapaxes(0, 1) for side in (exact, seen))
            right, got = (side.reshape(len(shift), -1) for side in (right, got))
            # A quantiser's ends, which may stand for a ReLU, do not pass a shift on. NaN stays in.
            free = (got != got.min()) & (got != got.max())
            errors = (np.where(free, error, 0) for error in (got - right, got - right - shift))
            sums = np.array([*(np.square(error).sum(1, dtype=np.float64) for error in errors), free.sum(1)])
            with self._adding:
                self._sums[pair.tensor] = self._sums.get(pair.tensor, 0) + sums

    def corrections(self) -> list[Pair]:
        return [pair for pair in self._pairs if pair.tensor in self._sums and not self.is_wrong(pair)]

    def uncorrected(self, graph: Graph) -> Graph:
        """For blame: with rounding undone, a correction would be left over as an error of its own."""
        shifts = {pair.node: pair.difference.shift for pair in self.corrections() if pair.difference}
        if not shifts:
            return graph
        model = graph.draft()
        for node in (node for node in model.graph.node if node.name in shifts and len(node.input) > 2):
            folded = any(user.op_type == "BatchNormalization" for user in graph.consumers[node.output[0]])
            if not folded and (bias := stored(graph, node.input[2])):
                node.input[2] = f"{node.name}/uncorrected"
                values = bias.values - np.reshape(shifts[node.name], bias.values.shape)
                model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), node.input[2]))
        drop_unused(model.graph)
        return Graph(model, graph.weights)

    def is_wrong(self, pair: Pair) -> bool:
        shifted, plain, count = self._sums[pair.tensor]
        typical = plain.sum() / max(count.sum(), 1)
        # A quiet channel is allowed the layer's typical error.
        allowed = self._growth[0] ** 2 * np.maximum(plain, typical * count)
        by_channel = (shifted <= allowed) | (count < _LEAST_VALUES)
        return not (by_channel.all() and shifted.sum() <= self._growth[1] ** 2 * plain.sum())
