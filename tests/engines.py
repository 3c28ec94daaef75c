"""Stand-ins for finished engines: a graph with one fault, at some precision, run by ONNX Runtime for its outputs."""

import numpy as np
from onnx import helper, numpy_helper

from parity.diagnose.infer.observed import Observed
from parity.graph.calibrate import calibrate
from parity.graph.convert import emulate_rounding, replace_nodes, to_float_type
from parity.graph.model import Graph
from parity.graph.quantise import default_layers, insert, prepare
from parity.graph.session import Session


def with_constant(graph, node, slot, change):
    """`change` applied to a layer's weights (slot 1) or bias (slot 2)."""
    model = graph.draft()
    values = np.asarray(change(graph.constant(graph.by_name[node].input[slot])), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(values, f"{node}/changed{slot}"))
    next(other for other in model.graph.node if other.name == node).input[slot] = f"{node}/changed{slot}"
    return Graph(model, graph.weights)


def with_node(graph, node, op, inputs, **attributes):
    """Another operator in place of a node."""
    model = graph.draft()
    new = helper.make_node(op, inputs, graph.by_name[node].output, node, **attributes)
    replace_nodes(model.graph, [new if other.name == node else other for other in model.graph.node])
    return Graph(model, graph.weights)


def with_activation(graph, layer, op, **attributes):
    """Another activation in place of a layer's ReLU or SiLU."""
    output = graph.by_name[layer].output[0]
    last = next(node for node in graph.consumers[output] if node.op_type in ("Relu", "LeakyRelu", "Mul"))
    return with_node(graph, last.name, op, [output], **attributes)


def with_clip(graph, layer, limit):
    """One layer's input is clipped, as by a range that is too small."""
    model = graph.draft()
    ends = {f"{layer}/low": -limit, f"{layer}/high": limit}
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(value), name) for name, value in ends.items())
    node = next(other for other in model.graph.node if other.name == layer)
    clip = helper.make_node("Clip", [node.input[0], *ends], [f"{layer}/clipped"], f"{layer}/Clip")
    node.input[0] = clip.output[0]
    model.graph.node.append(clip)
    return Graph(model, graph.weights)


def in_half(graph, precision="fp16"):
    return emulate_rounding(to_float_type(graph, precision))


def ranges_of(graph, feeds, calibrator="minmax"):
    graph = prepare(graph)
    return calibrate(graph, [layer.activation for layer in default_layers(graph)], feeds, calibrator)


def in_int8(graph, ranges, precision="int8"):
    graph = prepare(graph, precision)
    return insert(graph, default_layers(graph), ranges, precision)


def observe(reference, engine, samples):
    session = Session(engine, literal=True)
    fed = [(sample, reference.feeds(sample)) for sample in samples]
    return [Observed(sample, feeds, session.run(engine.named(feeds))) for sample, feeds in fed]
