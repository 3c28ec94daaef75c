"""Which kernel ONNX Runtime gives each node of a quantised graph, read from the graph that its optimiser writes."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx
from msgspec import Struct
from onnx import NodeProto

from parity.graph.model import QUANTISERS, WEIGHTED, Graph
from parity.graph.nodes import attributes
from parity.graph.session import Session

_FLOAT_FROM_INTEGERS = frozenset({"DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulIntegerToFloat", "QAttention"})
_INT8_ACCURACY_LEVEL = 4
_AROUND = QUANTISERS | {"Reshape", "Transpose", "Cast"}
"""What the optimiser puts around a kernel."""


class Kernel(Struct, frozen=True):
    op: str
    integer: bool
    on_cpu: bool
    """Another provider was asked for, and has no such kernel."""


def kernels(graph: Graph, open_session: Callable[[Path], Session]) -> dict[str, Kernel]:
    """By node of `graph`. `open_session` opens it or its operator form, and writes the optimised graph to a path."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimised.onnx")
        on_cpu = open_session(path).left_to_cpu()
        nodes = list(onnx.load(path, load_external_data=False).graph.node)
    by_name, made_by = {node.name: node for node in nodes}, {name: node for node in nodes for name in node.output}
    codes: set[str] = set()
    for node in nodes:
        if _makes_codes(node, codes):
            codes.update(node.output)

    def kernel_of(node: NodeProto) -> NodeProto | None:
        """A fusion keeps the name of its main node, or else the name of the last tensor."""
        if node.name in by_name:
            return by_name[node.name]
        while (found := made_by.get(node.output[0])) is None:
            readers = graph.consumers.get(node.output[0])
            if not readers or readers[0].op_type in WEIGHTED:
                return None
            node = readers[0]
        while found.op_type in _AROUND and found.input[0] in made_by:
            found = made_by[found.input[0]]
        return found

    working = (n for n in graph.nodes if n.op_type not in QUANTISERS and not graph.activations.isdisjoint(n.output))
    found = ((node.name, kernel_of(node)) for node in working)
    return {name: Kernel(k.op_type, _is_integer(k, codes), k.name in on_cpu) for name, k in found if k is not None}


def _makes_codes(node: NodeProto, codes: set[str]) -> bool:
    op = node.op_type
    if op == "QGemm":  # Without a scale for its output, it gives floats.
        return len(node.input) > 7
    if op in ("DequantizeLinear", "Cast", "Shape") or op in _FLOAT_FROM_INTEGERS:
        return False
    return op in QUANTISERS or op.startswith("QLinear") or not codes.isdisjoint(node.input[:1])


def _is_integer(node: NodeProto, codes: set[str]) -> bool:
    if node.op_type == "MatMulNBits":
        return attributes(node).get("accuracy_level") == _INT8_ACCURACY_LEVEL
    named = node.op_type in _FLOAT_FROM_INTEGERS or node.op_type == "QGemm" or node.op_type.endswith("Integer")
    return named or node.output[0] in codes
