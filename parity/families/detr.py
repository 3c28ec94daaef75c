"""DETR and its kin: class logits `[1, queries, classes]` and boxes `[1, queries, 4]`, with no NMS."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from parity.core.case import Case
from parity.core.tensors import Tensors, TensorSpec
from parity.families import grids
from parity.families.base import Settings, override_forward
from parity.families.ultralytics import UltralyticsFamily
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import Head
from parity.stages.ranked_heads import QueryHead

if TYPE_CHECKING:
    from torch import Tensor, nn

MOST_QUERIES = 1000
"""More rows than this are anchors, whose boxes need their own formula."""


class Detr(UltralyticsFamily):
    name = "detr"
    stages = ("preprocess", "engine", "decode", "nms", "restore")
    activation: ClassVar[Literal["softmax", "sigmoid"]] = "softmax"
    """Where the number of class names does not tell."""

    def head(self, case: Case, shapes: grids.Shapes) -> Head | None:
        if [len(shape) for shape in shapes] != [3, 3] or not shapes[0][1] == shapes[1][1] <= MOST_QUERIES:
            return None
        if case.imgsz is None or 4 not in (shapes[0][2], shapes[1][2]):
            return None
        boxes_first = shapes[1][2] != 4
        spare = shapes[boxes_first][2] - len(case.names) if case.names else None
        activation = "softmax" if spare == 1 else "sigmoid" if spare == 0 else self.activation
        return QueryHead(shapes, case.imgsz, activation, boxes_first)

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        return self.head(case, grids.shapes_of(outputs)) is not None

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> DetectionPipeline:
        head = self.head(case, grids.shapes_of(outputs))
        assert case.imgsz and head
        grids.require_classes(case, head)
        return DetectionPipeline(case, case.imgsz, head)

    def output_settings(self, case: Case, outputs: Tensors) -> Settings:
        """With sigmoid scores, a query may be found as several classes."""
        head = self.head(case, tuple(array.shape for array in outputs.values()))
        if not isinstance(head, QueryHead):
            return {}
        several = {"multi_label": head.activation != "softmax"}
        return {"decode": several, "gate": several, "nms": {"max_detections": head.shapes[0][1]}}

    def adapt(self, module: "nn.Module", case: Case) -> "nn.Module":
        """Hugging Face's models and the original return a mapping, with much else in it."""
        original = type(module).forward

        def forward(self: "nn.Module", images: "Tensor") -> Any:
            outputs = original(self, images)
            if isinstance(outputs, Mapping) and "pred_boxes" in outputs:
                return outputs["logits" if "logits" in outputs else "pred_logits"], outputs["pred_boxes"]
            return outputs

        return override_forward(super().adapt(module, case), forward)


FAMILY = Detr
