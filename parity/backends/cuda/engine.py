"""A graph with its convolutions in our kernel, and the rest replayed in strict FP32."""

from collections.abc import Mapping, Sequence

import torch

from parity.backends.base import Engine, LayerInfo, Probe
from parity.backends.cuda import runtime
from parity.backends.cuda.convolution import Convolutions
from parity.core.tensors import DeviceArray, Tensors, to_numpy
from parity.graph.lower import to_qdq
from parity.graph.model import WEIGHTED, Graph
from parity.graph.replay import Replay, Visit


class CudaEngine(Engine):
    on_device = True

    def __init__(self, graph: Graph) -> None:
        self.graph = to_qdq(graph)
        self.inputs, self.precision, self.device = graph.inputs, graph.precision, runtime.DEVICE
        convolutions = Convolutions()
        self._replay = Replay(self.graph, runtime.DEVICE, operators=convolutions.operators)
        self._precisions = convolutions.precisions
        ours = list(self._precisions.values())
        weighted = sum(node.op_type in WEIGHTED for node in self.graph.nodes)
        integer = f" ({ours.count('int8')} in INT8)" if self.precision == "int8" else ""
        self.notes = (
            f"{len(ours)} of {weighted} weighted layers run in Parity's kernel{integer}; the rest in PyTorch",
        )
        self.emulated = self.precision == "int8" and "int8" not in ours

    def run_on_device(self, feeds: Mapping[str, DeviceArray], visit: Visit | None = None) -> dict[str, torch.Tensor]:
        """As `run`, but the feeds may lie on the GPU and the outputs stay there."""
        with torch.no_grad():
            return self._replay.run(feeds, visit)

    def run(self, feeds: Tensors) -> Tensors:
        return {name: to_numpy(tensor) for name, tensor in self.run_on_device(feeds).items()}

    def probe(self, tensors: Sequence[str]) -> Probe:
        wanted = set(tensors)

        def read(feeds: Tensors) -> dict[str, DeviceArray]:
            seen: dict[str, DeviceArray] = {}
            outputs = self.run_on_device(
                feeds, lambda name, value: seen.update({name: value} if name in wanted else {})
            )
            return outputs | seen

        return read

    def layer_info(self) -> dict[str, LayerInfo]:
        return {name: LayerInfo(precision) for name, precision in self._precisions.items()}
