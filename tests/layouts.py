"""Files laid out as vendors' converters leave them, made from a reference's own graph."""

import io
import warnings

import numpy as np
import onnx
import torch
from onnx import compose
from torchvision.ops import nms

from parity.graph.model import Graph
from parity.graph.session import Session
from parity.graph.tail import learns, tail_of


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def _exported(function, arrays, prefix):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = [f"x{index}" for index in range(len(arrays))]
        tensors = tuple(map(torch.tensor, arrays))
        torch.onnx.export(_Function(function), tensors, file, input_names=names, opset_version=17, dynamo=False)
    return compose.add_prefix(onnx.load_from_string(file.getvalue()), prefix)


def _merged(first, second, joints):
    first.ir_version = second.ir_version = 8
    return compose.merge_models(first, second, joints)


def last_layers(reference):
    """What the last learned layers give, in running order."""
    graph = reference.graph
    return [name for name in tail_of(graph) if learns(graph, graph.producer[name])]


def ending_in(reference, function, tensors=None, model=None):
    """The reference's graph, or `model`, with `function` of these tensors, or of its outputs, as its outputs."""
    graph = Graph(model) if model else reference.graph
    tensors = tensors or [spec.name for spec in graph.outputs]
    body = graph.computing(tensors)
    values = Session(body).run(body.named(reference.example))
    model = body.copy_model()
    for output in model.graph.output:
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, 1, values[output.name].shape))
    ending = _exported(function, [values[name] for name in tensors], "end/")
    joints = [(tensors[int(value.name[5:])], value.name) for value in ending.graph.input]
    return _merged(model, ending, joints)


def starting_with(reference, function, model=None, like=None):
    """`function` makes the network's input from one that is shaped and typed as `like`."""
    model = model or reference.graph.copy_model()
    front = _exported(function, [next(iter(reference.example.values())) if like is None else like], "front/")
    return _merged(front, model, [(front.graph.output[0].name, model.graph.input[0].name)])


def corners(boxes, axis=1):
    centre, size = boxes.split(2, axis)
    return torch.cat([centre - size / 2, centre + size / 2], axis)


def channels_last(*maps):
    return tuple(level.permute(0, 2, 3, 1) for level in maps)


def suppressed(output, score=0.25, overlap=0.7, most=100, classes=8, across=False):
    """Corners, scores, classes and further values of what NMS keeps of an anchor-free head's output."""
    rows = output[0].T
    scores, labels = rows[:, 4 : 4 + classes].max(1)
    high = scores > score
    boxes, scores, labels, extras = corners(rows[:, :4])[high], scores[high], labels[high], rows[:, 4 + classes :][high]
    kept = nms(boxes if across else boxes + labels[:, None] * 4096.0, scores, overlap)[:most]
    return boxes[kept], scores[kept], labels[kept], extras[kept]


def padded(tensor, rows=100):
    return torch.cat([tensor, tensor.new_zeros((rows, *tensor.shape[1:]))])[:rows].reshape(1, rows, *tensor.shape[1:])


def coarse(array, steps=255):
    """As an INT8 output: in steps over its own range, with the noise of the layers before it."""
    noisy = array + np.random.default_rng(0).normal(size=array.shape) * 0.05 * np.abs(array)
    step = max(np.ptp(array), 1e-6) / steps
    return np.float32(np.rint(noisy.clip(array.min(), array.max()) / step) * step)


def with_sums(*maps, scale=1):
    scores = [level.sigmoid() for level in maps[3:]]
    return [
        x for box, s in zip(maps, scores, strict=False) for x in (box, s, s.sum(1, keepdim=True).clamp(0, 1) * scale)
    ]


def best_rows(output, shift=0):
    scores, classes = output[:, 4:].max(1, keepdim=True)
    return torch.cat([corners(output[:, :4]), scores, classes + shift], 1).transpose(1, 2)


def with_efficient_nms(reference, model=None, most=100):
    """Ends in TensorRT's plugin. Its domain has no operator set, as graph editors leave it."""
    model = ending_in(reference, lambda y: (corners(y[:, :4]).transpose(1, 2), y[:, 4:].transpose(1, 2)), model=model)
    outputs = {"count": (6, [1, 1]), "boxes": (1, [1, most, 4]), "scores": (1, [1, most]), "classes": (6, [1, most])}
    settings = {"score_threshold": 0.3, "iou_threshold": 0.6, "max_output_boxes": most, "background_class": -1}
    settings |= {"box_coding": 0, "score_activation": 0, "plugin_version": "1"}
    inputs = [output.name for output in model.graph.output]
    model.graph.node.append(onnx.helper.make_node("EfficientNMS_TRT", inputs, list(outputs), domain="TRT", **settings))
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, *kind) for name, kind in outputs.items())
    return model
