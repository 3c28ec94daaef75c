"""YOLOv8 with instance masks: `[1, 4+classes+E, anchors]` and prototypes `[1, E, h, w]`."""

from parity.core.case import Case
from parity.core.tensors import TensorSpec
from parity.families import grids
from parity.families.ultralytics import UltralyticsFamily
from parity.families.yolov8 import decoded_head
from parity.stages.heads import DecodedHead
from parity.stages.instances import InstancePipeline


def _head(case: Case, outputs: tuple[TensorSpec, ...]) -> DecodedHead | None:
    shapes = grids.shapes_of(outputs)
    return decoded_head(case, shapes[0], shapes[1][1]) if [len(shape) for shape in shapes] == [3, 4] else None


class YoloV8Seg(UltralyticsFamily):
    name = "yolov8-seg"
    stages = ("preprocess", "engine", "decode", "nms", "restore", "masks")

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        return _head(case, outputs) is not None

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> InstancePipeline:
        head = _head(case, outputs)
        assert case.imgsz and head
        grids.require_classes(case, head)
        return InstancePipeline(case, case.imgsz, head, outputs[1].sizes)


FAMILY = YoloV8Seg
