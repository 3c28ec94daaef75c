"""Any stretch of a graph as a graph of its own, with the inputs that it really gets and the outputs it should give."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper

from parity.core.tensors import Array, Tensors, to_numpy
from parity.graph.model import QUANTISERS, Graph
from parity.graph.nodes import reads
from parity.graph.replay import Replay
from parity.graph.replay.numbers import HALVES


@dataclass(frozen=True)
class Part:
    graph: Graph
    feeds: Tensors
    nodes: tuple[str, ...]
    """Those that compute. Their quantisers, casts and constants come with them."""


class Parts:
    """Runs `graph` once as it is written, and keeps every tensor."""

    def __init__(self, graph: Graph, feeds: Tensors) -> None:
        self.graph, self.feeds = graph, feeds
        replay = Replay(graph)
        with torch.no_grad():
            self._values = replay.constants | replay.execute(
                replay.plan(keep=[*graph.producer, *feeds]), replay.inputs(feeds)
            )
        self._constants = replay.constants.keys()
        self.nodes = [n for n in graph.nodes if n.output[0] in graph.activations and n.op_type not in QUANTISERS]

    def cut(self, nodes: Sequence[NodeProto]) -> Part:
        graph, names = self.graph, {node.name for node in nodes}
        # A quantiser is part of the layer that reads it, since the runtime fuses the two.
        waiting, sources = [name for node in nodes for name in reads(node)], dict[str, None]()
        while waiting:
            maker = graph.producer.get(name := waiting.pop())
            if maker is not None and (maker.op_type in QUANTISERS or name in self._constants):
                waiting += [] if maker.name in names else reads(maker)
                names.add(maker.name)
            elif maker is None or maker.name not in names:
                sources[name] = None
        kept = [node for node in graph.nodes if node.name in names]
        read = {name for node in kept for name in reads(node)}
        ends = {spec.name for spec in graph.outputs}
        outputs = [name for node in nodes for name in node.output if name and (name in ends or name not in read)]
        body, feeds = onnx.GraphProto(name="reduced", node=kept), {}
        for name in sources:
            if name in graph.initializers:
                body.initializer.append(graph.initializers[name])
            elif name not in graph.activations:  # A shape, worked out at run time.
                body.initializer.append(numpy_helper.from_array(self._array(name), name))
            else:
                feeds[self._port(body, name, True)] = self._array(name)
        for name in outputs:
            self._port(body, name, False)
        weights = {name: array for name, array in graph.weights.items() if name in sources}
        return Part(Graph(graph.around(body), weights), feeds, tuple(node.name for node in nodes))

    def _array(self, name: str) -> Array:
        array, kind = to_numpy(self._values[name]), self.graph.element_type(name)
        return (array.astype(helper.tensor_dtype_to_np_dtype(kind)) if kind and kind not in HALVES else array).copy()

    def _port(self, body: onnx.GraphProto, name: str, fed: bool) -> str:
        """Half types are cast at the edge, so that the files beside the graph are plain float32."""
        array, kind, outer = self._array(name), self.graph.element_type(name), name
        if kind in HALVES:
            outer = f"{name}_as_float"
            source, result, to = (outer, name, kind) if fed else (name, outer, TensorProto.FLOAT)
            body.node.append(helper.make_node("Cast", [source], [result], f"{outer}/Cast", to=to))
        ports = body.input if fed else body.output
        ports.append(helper.make_tensor_value_info(outer, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape))
        return outer
