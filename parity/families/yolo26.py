"""YOLO26 and YOLOv10: `[1, 300, 6]` from the one-to-one head, or YOLOv8's output from the one-to-many head."""

from parity.core.case import Case
from parity.core.tensors import TensorSpec
from parity.families import grids
from parity.families.rows import rows_head
from parity.families.yolov8 import YoloV8


class Yolo26(YoloV8):
    name = "yolo26"

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        """Only the model's name tells a one-to-many head from YOLOv8's."""
        is_own = case.family.lower() == self.name or rows_head(case, grids.shapes_of(outputs)[0]) is not None
        return is_own and super().fits(case, outputs)


FAMILY = Yolo26
