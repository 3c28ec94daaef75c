"""What each layer costs to run."""

import math

from onnx import helper

from parity.core.tensors import Tensors
from parity.graph.model import WEIGHTED, Graph
from parity.graph.nodes import attributes
from parity.graph.session import Session


def multiply_adds(graph: Graph, feeds: Tensors) -> dict[str, int]:
    """For each Conv, ConvTranspose, Gemm and MatMul on activations. Shapes are read from a run, as some are dynamic."""
    nodes = [node for node in graph.nodes if node.op_type in WEIGHTED and node.output[0] in graph.activations]
    model = graph.draft()
    for name in dict.fromkeys(name for node in nodes for name in (*node.input[:2], node.output[0])):
        model.graph.node.append(helper.make_node("Shape", [name], [f"{name}/shape"]))
        model.graph.output.add(name=f"{name}/shape")
    shapes = Session(Graph(model, graph.weights), literal=True).run(feeds)
    counts = {}
    for node in nodes:
        left, right, result = (shapes[f"{name}/shape"].tolist() for name in (*node.input[:2], node.output[0]))
        if node.op_type.startswith("Conv"):
            counts[node.name] = math.prod(result if node.op_type == "Conv" else left) * math.prod(right[1:])
        else:
            counts[node.name] = math.prod(result) * left[0 if attributes(node).get("transA") else -1]
    return counts
