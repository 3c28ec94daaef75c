"""Checks that need only the file: how its Q/DQ nodes are written."""

from collections import defaultdict

import numpy as np
from onnx import NodeProto, TensorProto

from parity.graph.lower import to_qdq
from parity.graph.model import WEIGHTED, Graph
from parity.graph.nodes import attributes
from parity.graph.quantisers import Quantiser, quantiser_behind, quantisers

_TENSORRT_TYPES = (TensorProto.INT8, TensorProto.FLOAT8E4M3FN, TensorProto.INT4, TensorProto.FLOAT4E2M1)


def wrong_axis(graph: Graph, node: NodeProto) -> str | None:
    """Integer kernels can apply a weight's scales only along its output channels."""
    quantiser = quantiser_behind(graph, node.input[1]) if node.op_type in WEIGHTED else None
    if quantiser is None or quantiser.axis is None or quantiser.scale is None or quantiser.scale.ndim != 1:
        return None
    weight = graph.constant(quantiser.source or quantiser.codes)
    if weight is None:
        return None
    turned = attributes(node).get("transB")
    wanted = {"Conv": 0, "ConvTranspose": 1, "Gemm": 0 if turned else 1}.get(node.op_type, weight.ndim - 1)
    if quantiser.axis % weight.ndim == wanted:
        return None
    return f"the scales of its weights run along axis {quantiser.axis}, but its output channels are axis {wanted}"


def wrong_axes(graph: Graph) -> dict[str, str]:
    """By node."""
    return {node.name: text for node in graph.nodes if (text := wrong_axis(graph, node))}


def tensorrt_objections(graph: Graph) -> list[str]:
    """Why TensorRT would not build this graph's quantisation, each reason with its count and first place."""
    places: dict[str, list[str]] = defaultdict(list)
    for node in graph.nodes:
        if node.op_type.startswith(("QLinear", "QGemm", "DynamicQuantize")) or "Integer" in node.op_type:
            places["operator-form or dynamic INT8 nodes"].append(node.name)
    if not places:
        lowered = to_qdq(graph)
        for quantiser in quantisers(lowered):
            for reason in _objections(quantiser):
                places[reason].append(quantiser.source or quantiser.codes)
        for name in wrong_axes(lowered):
            places["weight scales that do not run along the output channels"].append(name)
    return [f"{reason} ({len(names)}, first {names[0]})" for reason, names in places.items()]


def _objections(quantiser: Quantiser) -> list[str]:
    if quantiser.element_type == TensorProto.INT32:
        return ["INT32 biases"]
    tests = {
        "unsigned or 16-bit codes": quantiser.element_type not in _TENSORRT_TYPES,
        "zero points other than 0": quantiser.zero_point is not None and quantiser.zero_point.any(),
        "scales that are not positive": quantiser.scale is not None and not np.all(quantiser.scale > 0),
        "scales computed at run time": quantiser.scale is None,
        "activations scaled by channel": quantiser.activation and quantiser.axis is not None,
    }
    return [reason for reason, failed in tests.items() if failed]
