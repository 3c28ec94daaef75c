"""The same quantised arithmetic, with unsigned codes for activations."""

import numpy as np
from onnx import TensorProto, numpy_helper

from parity.core.tensors import Array
from parity.graph.model import Graph
from parity.graph.nodes import drop_unused, keep_only
from parity.graph.quantisers import quantisers


def with_unsigned_activations(graph: Graph) -> Graph:
    """Each INT8 Q/DQ pair as UINT8, with 128 added to its zero point; the same object if there is none."""
    zeros: dict[str, Array | None] = {}
    for one in quantisers(graph):
        paired = one.quantise is not None and len(one.dequantise) == len(graph.consumers[one.codes]) > 0
        if one.activation and paired and one.element_type == TensorProto.INT8:
            nodes = [node for node in (one.quantise, *one.dequantise) if node is not None]
            own = {node.name: graph.constant(node.input[2]) if node.input[2:] else None for node in nodes}
            if all(zero is not None for zero in own.values()):
                zeros |= own
    if not zeros:
        return graph
    model = graph.draft()
    for node in model.graph.node:
        if (zero := zeros.get(node.name)) is not None:
            node.input[2] = f"{node.name}/unsigned_zero_point"
            shifted = np.asarray(zero.astype(np.int16) + 128, np.uint8)
            model.graph.initializer.append(numpy_helper.from_array(shifted, node.input[2]))
            keep_only(node.attribute, {"axis", "block_size"})
    del model.graph.value_info[:]
    drop_unused(model.graph)
    return Graph(model, graph.weights)
