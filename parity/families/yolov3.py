"""YOLOv3 as Darknet defines it: a raw map for each level, decoded outside the network."""

from parity.core.case import Case
from parity.core.tensors import TensorSpec
from parity.families import grids
from parity.families.ultralytics import UltralyticsFamily
from parity.stages.detection import DetectionPipeline


class YoloV3(UltralyticsFamily):
    name = "yolov3"
    stages = ("preprocess", "engine", "decode", "nms", "restore")

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        return grids.anchor_maps(case, grids.shapes_of(outputs)) is not None

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> DetectionPipeline:
        assert case.imgsz
        head = grids.anchor_head(case, grids.shapes_of(outputs), "exp")
        grids.require_classes(case, head)
        return DetectionPipeline(case, case.imgsz, head)


FAMILY = YoloV3
