"""Planting faults in ONNX files."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def convolutions(model):
    return [node for node in model.graph.node if node.op_type == "Conv"]


def change_weights(model, node, change):
    """A copy of `model` in which `node` alone has `change(weights)`."""
    edited = onnx.ModelProto()
    edited.CopyFrom(model)
    stored = next(tensor for tensor in edited.graph.initializer if tensor.name == node.input[1])
    values = numpy_helper.to_array(stored)
    edited.graph.initializer.append(numpy_helper.from_array(change(values).astype(values.dtype), "changed"))
    next(other for other in edited.graph.node if other.output == node.output).input[1] = "changed"
    return edited


def insert_after(model, node, steps):
    """A copy of `model` with `(name, op, constant)` steps between `node` and its consumers."""
    edited = onnx.ModelProto()
    edited.CopyFrom(model)
    place = next(index for index, other in enumerate(edited.graph.node) if other.name == node.name)
    source = edited.graph.node[place].output[0] = "before_steps"
    for offset, (name, op, constant) in enumerate(steps, 1):
        result = node.output[0] if offset == len(steps) else f"{name}_output"
        edited.graph.initializer.append(numpy_helper.from_array(np.float32(constant), f"{name}_constant"))
        edited.graph.node.insert(place + offset, helper.make_node(op, [source, f"{name}_constant"], [result], name))
        source = result
    return edited


def saved(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name
