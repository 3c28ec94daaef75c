"""Reading the family from the model. Each rule needs evidence beyond a shape that other models have too."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from parity.core.case import Case
from parity.families import FAMILIES, archives, grids
from parity.families.ultralytics import names_in
from parity.graph.model import Graph

if TYPE_CHECKING:
    from torch import nn

NO_FAMILY = "custom"

_BY_TASK = {"segment": "yolov8-seg", "pose": "yolov8-pose", "obb": "yolov8-obb", "classify": "classifier"}
_BY_HEAD = {
    "RTDETRDecoder": "rt-detr",
    r"Segment\d*": "yolov8-seg",
    r"Pose\d*": "yolov8-pose",
    r"OBB\d*": "yolov8-obb",
    "Classify": "classifier",
}
_BY_CLASS = {
    r"transformers\..*\.(RTDetr|DFine)\w*ForObjectDetection": "rt-detr",
    r"transformers\..*\.(\w*Detr|TableTransformer|Yolos)ForObjectDetection|.*\.DETR": "detr",
    r"transformers\..*ForImageClassification": "classifier",
    r"torchvision\.models\.(?!detection|segmentation|video|optical_flow|feature_extraction)\w+\.\w+": "classifier",
    r"transformers\..*ForSemanticSegmentation|segmentation_models_pytorch\..*": "unet",
    r"yolox\.models\.yolox\.YOLOX": "yolox",
}
_USUAL_SIDE = 640
_IMAGENET_CLASSES = (1000, 1001)


def recognise(model: "Path | Graph | nn.Module") -> str:
    """The family's name, or `NO_FAMILY` for a model that is to be compared as tensors.

    A checkpoint is not loaded. If its class names do not tell, the answer is empty: load it, and ask again.
    """
    if isinstance(model, Graph):
        return _of_graph(model)
    if not isinstance(model, Path):
        return _of_module(model)
    if model.suffix.lower() == ".onnx":
        return _of_graph(Graph.load(model, with_weights=False))
    content = archives.pickled(model)
    return _of_yolo(archives.yolo_classes(content), b"one2one_cv2" in content) or ""


def _of_yolo(classes: Collection[str], two_heads: bool) -> str | None:
    """`classes` are dotted names."""
    names = {name.rpartition(".")[2] for name in classes if name.startswith("ultralytics.nn.")}
    for pattern, family in _BY_HEAD.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return family
    if "DetectionModel" in names or not names.isdisjoint({"Detect", "v10Detect"}):
        return "yolo26" if two_heads else "yolov8"
    return "yolov5" if "models.yolo.Detect" in classes else None


def _of_module(module: "nn.Module") -> str:
    from parity.families.classic_layers import AnchorOutput

    layers = list(module.modules())
    classes = {f"{base.__module__}.{base.__name__}" for layer in layers for base in type(layer).__mro__}
    if family := _of_yolo(classes, any(getattr(layer, "one2one_cv2", None) is not None for layer in layers)):
        return family
    if any(isinstance(layer, AnchorOutput) for layer in layers):
        return "yolov5"
    if isinstance(getattr(module, "pretrained_cfg", None), dict):  # timm's, which may have had its head removed.
        return "classifier" if getattr(module, "num_classes", 0) else NO_FAMILY
    return recognise_class([f"{base.__module__}.{base.__name__}" for base in type(module).__mro__])


def recognise_class(names: Collection[str]) -> str:
    """By the dotted names of a model's class and its bases."""
    matching = (family for pattern, family in _BY_CLASS.items() if any(re.fullmatch(pattern, name) for name in names))
    return next(matching, NO_FAMILY)


def _of_graph(graph: Graph) -> str:
    if len(graph.inputs) != 1 or len(graph.inputs[0].shape) != 4 or 3 not in graph.inputs[0].shape[1::2]:
        return NO_FAMILY
    operators, outputs = {node.op_type for node in graph.nodes}, graph.outputs
    if "names" in graph.metadata and graph.metadata.get("task") in (*_BY_TASK, "detect"):  # Ultralytics' export.
        if "GridSample" in operators:
            return "rt-detr"
        head = graph.metadata.get("head", "")  # A checkpoint that does not tell its task is exported as `detect`.
        if by_head := next((family for pattern, family in _BY_HEAD.items() if re.fullmatch(pattern, head)), None):
            return by_head
        return _BY_TASK.get(graph.metadata["task"], "yolo26" if graph.metadata.get("end2end") == "True" else "yolov8")
    shape, names = graph.inputs[0].shape, names_in(graph)
    height, width = (side or _USUAL_SIDE for side in (shape[2:] if shape[1] == 3 else shape[1:3]))
    case = Case("", imgsz=(height, width), names=tuple(names))
    last = next((node.op_type for node in graph.nodes if outputs[0].name in node.output), "")
    first_operators = {node.op_type for node in graph.consumers.get(graph.inputs[0].name, ())}
    sizes, named = outputs[0].sizes, {output.name for output in outputs}
    if len(sizes) == 3 and outputs[0].shape[2] is None and {"Sigmoid", "Softmax"} <= operators:  # Any input size.
        outputs = (replace(outputs[0], shape=(*sizes[:2], max(grids.cell_counts(case)))), *outputs[1:])
    is_dense = len(sizes) == 3 and (outputs[0].sizes[2] in grids.cell_counts(case) or sizes[1] == 4 + len(names))
    evidence = {
        "rt-detr": "pred_boxes" in named and {"GridSample", "TopK"} <= operators,
        "detr": "pred_boxes" in named,
        "yolov8-seg": is_dense,
        "yolov8": (is_dense and not _ends_in_extras(graph)) or len(sizes) == 4,
        "yolo26": {"TopK", "Mod"} <= operators and "GridSample" not in operators,
        "yolov5": len(sizes) == 3 and "Sigmoid" in operators,
        "yolox": "Slice" in first_operators,
        "classifier": last == "Softmax"
        or sizes[1:2] == (len(case.names),)
        or max(sizes, default=0) in _IMAGENET_CLASSES,
        "unet": last == "Softmax" or (len(case.names) > 1 and len(case.names) in sizes),
    }
    fitting = (name for name, shown in evidence.items() if shown and FAMILIES.load(name)().fits(case, outputs))
    return next(fitting, NO_FAMILY)


def _ends_in_extras(graph: Graph) -> bool:
    """Whether the last Concat joins key points or angles to the boxes and scores. They would pass for classes."""
    node = graph.producer.get(graph.outputs[0].name)
    while node is not None and node.op_type in ("Cast", "Identity", "QuantizeLinear", "DequantizeLinear"):
        node = graph.producer.get(node.input[0])
    if node is None or node.op_type != "Concat":
        return False
    joined = [getattr(graph.producer.get(name), "op_type", "") for name in node.input]
    if joined[0] == "Concat":
        joined[:1] = [getattr(graph.producer.get(name), "op_type", "") for name in graph.producer[node.input[0]].input]
    return "Sigmoid" in joined and joined[-1] != "Sigmoid"
