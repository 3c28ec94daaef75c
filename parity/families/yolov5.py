"""Classic YOLOv5, with anchor boxes and objectness: `[1, anchors, 5+classes]`, or the raw maps behind it."""

from parity.core.case import Case
from parity.core.tensors import TensorSpec
from parity.families import grids
from parity.families.ultralytics import UltralyticsFamily
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import Head, ObjectnessHead


def _is_decoded(case: Case, shapes: grids.Shapes) -> bool:
    """Some exports add the raw maps after the rows."""
    rows, maps = shapes[0], shapes[1:]
    if len(rows) != 3 or rows[2] <= 5 or (maps and not grids.anchor_maps(case, maps)):
        return False
    return rows[1] / grids.anchor_boxes(case) in grids.cell_counts(case)


class YoloV5(UltralyticsFamily):
    name = "yolov5"
    stages = ("preprocess", "engine", "decode", "nms", "restore")

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        shapes = grids.shapes_of(outputs)
        return _is_decoded(case, shapes) or grids.anchor_maps(case, shapes) is not None

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> DetectionPipeline:
        assert case.imgsz
        shapes = grids.shapes_of(outputs)
        head: Head = ObjectnessHead(shapes[:1]) if len(shapes[0]) == 3 else grids.anchor_head(case, shapes, "square")
        grids.require_classes(case, head)
        return DetectionPipeline(case, case.imgsz, head)


FAMILY = YoloV5
