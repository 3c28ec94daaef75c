"""YOLOX: `[1, cells, 5+classes]`, with each box still relative to its cell, or already in pixels."""

from math import prod

from parity.core.case import Case
from parity.core.tensors import Tensors, TensorSpec, first
from parity.families import grids
from parity.families.base import Settings
from parity.families.ultralytics import UltralyticsFamily
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import CellHead, ObjectnessHead

_LEVELS = (8, 16, 32), (8, 16, 32, 64)


def _cell_head(case: Case, shapes: grids.Shapes) -> CellHead | None:
    for strides in [case.decode.strides] if case.decode.strides else _LEVELS:
        levels = tuple(grids.grid(case, stride) for stride in strides)
        if [shape[1:-1] for shape in shapes] == [(sum(map(prod, levels)),)] and shapes[0][2] > 5:
            return CellHead(shapes, strides, levels)
    return None


class YoloX(UltralyticsFamily):
    name = "yolox"
    stages = ("preprocess", "engine", "decode", "nms", "restore")

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        head = _cell_head(case, grids.shapes_of(outputs))
        return head is not None and (case.family.lower() == self.name or len(case.names) in (0, head.classes))

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> DetectionPipeline:
        shapes = grids.shapes_of(outputs)
        head = _cell_head(case, shapes) if case.decode.raw else ObjectnessHead(shapes)
        assert case.imgsz and head
        grids.require_classes(case, head)
        return DetectionPipeline(case, case.imgsz, head)

    def output_settings(self, case: Case, outputs: Tensors) -> Settings:
        """Decoded centres cover the input, and so lie in its middle on average."""
        rows = first(outputs)
        return {"decode": {"raw": bool(rows[..., :2].mean() < min(case.imgsz or (0,)) / 4)}}


FAMILY = YoloX
