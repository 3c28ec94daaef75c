"""Rounding without overflow: what a sound deployment at a float precision gives."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from parity.core.case import Precision
from parity.core.tensors import DeviceArray
from parity.graph.model import Graph
from parity.graph.replay.executor import Replay
from parity.graph.replay.numbers import round_to_tf32


class HealthyReplay:
    """Where FP16 would overflow, it keeps FP16's 10 bits with FP32's range.

    A sigmoid or a clamp turns infinity into a wrong finite value, and that error must never count as rounding.
    """

    def __init__(self, graph: Graph, device: str, precision: Precision) -> None:
        self._rounded = Replay(graph, device, precision)

    def run(self, feeds: Mapping[str, DeviceArray]) -> dict[str, Tensor]:
        if self._rounded.rounding != "fp16":
            return self._rounded.run(feeds)
        sums = [torch.zeros((), device=self._rounded.device)]

        def visit(name: str, tensor: Tensor) -> None:
            if tensor.dtype == torch.float32:
                sums.append(tensor.sum())

        outputs = self._rounded.run(feeds, visit)
        if torch.stack([total.to(self._rounded.device) for total in sums]).isfinite().all():
            return outputs
        return self._wide.run(feeds, lambda _, tensor: round_to_tf32(tensor))

    @cached_property
    def _wide(self) -> Replay:
        return Replay(self._rounded.graph, self._rounded.device, "tf32")
