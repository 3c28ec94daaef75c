"""YOLOv8 with instance masks: `[1, 4+classes+E, anchors]` or `[1, boxes, 6+E]`, and prototypes `[1, E, h, w]`."""

from parity.core.case import Case
from parity.core.detections import PLAIN, Columns
from parity.families import grids
from parity.families.rows import AnchorFreeFamily
from parity.stages.heads import DecodedHead, Head
from parity.stages.instances import InstancePipeline
from parity.stages.ranked_heads import RowsHead


class YoloV8Seg(AnchorFreeFamily):
    name = "yolov8-seg"
    stages = ("preprocess", "engine", "decode", "nms", "restore", "masks")

    def extras(self, case: Case, shapes: grids.Shapes) -> tuple[int, Columns] | None:
        return (shapes[1][1], PLAIN) if [len(shape) for shape in shapes] == [3, 4] else None

    def around(self, case: Case, size: tuple[int, int], head: Head, shapes: grids.Shapes) -> InstancePipeline:
        assert isinstance(head, DecodedHead | RowsHead)
        return InstancePipeline(case, size, head, shapes[1])


FAMILY = YoloV8Seg
