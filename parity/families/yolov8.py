"""YOLOv8, and every detector with its output: `[1, 4+classes, anchors]`."""

from parity.core.case import Case
from parity.core.tensors import TensorSpec
from parity.families.ultralytics import UltralyticsFamily
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead


class YoloV8(UltralyticsFamily):
    name = "yolov8"
    stages = ("preprocess", "engine", "decode", "nms", "restore")

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        shape = outputs[0].sizes
        return len(outputs) == 1 and len(shape) == 3 and 4 < shape[1] < shape[2]

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> DetectionPipeline:
        assert case.imgsz
        return DetectionPipeline(case, case.imgsz, DecodedHead(tuple(output.sizes for output in outputs)))


FAMILY = YoloV8
