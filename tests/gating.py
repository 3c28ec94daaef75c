"""A small labelled data set and a bundled detector as files, for the gate's tests."""

import json
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from parity.demo.scenes import CLASSES
from parity.models.job import Job
from parity.models.reference import Reference


@cache
def bundled():
    return Reference(Job.of())


def scenes(count):
    return bundled().family.demo_scenes("val", count)


def detector(folder, name="float.onnx", scores=None):
    """The bundled YOLOv8, with each class's score multiplied by its entry of `scores`."""
    model = onnx.ModelProto()
    model.CopyFrom(bundled().graph.model)
    helper.set_model_props(model, {"names": repr(dict(enumerate(CLASSES)))})
    if scores is not None:
        output = model.graph.output[0].name
        next(node for node in model.graph.node if output in node.output).output[0] = "whole"
        factors = np.float32([1, 1, 1, 1, *scores]).reshape(1, -1, 1)
        model.graph.initializer.append(numpy_helper.from_array(factors, "factors"))
        model.graph.node.append(helper.make_node("Mul", ["whole", "factors"], [output], "rescore"))
    onnx.save(model, folder / name)
    return folder / name


def options(folder, count=32):
    """A healthy export against itself."""
    model, data = detector(folder), scenes(count)
    paths = {"weights": model, "onnx": model, "images": data / "images", "labels": data / "annotations.json"}
    return paths | {"out": folder / "out"}


def flags(given):
    return [word for key, value in given.items() for word in (f"--{key.replace('_', '-')}", str(value))]


def saved_results(folder):
    return json.loads((folder / "out" / "results.json").read_text())
