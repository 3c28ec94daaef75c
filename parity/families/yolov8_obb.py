"""YOLOv8 with oriented boxes: `[1, 4+classes+1, anchors]` or `[1, boxes, 7]`, each ending in the angle."""

from parity.core.case import Case
from parity.core.detections import Columns
from parity.families import grids
from parity.families.rows import AnchorFreeFamily
from parity.stages.detection import OrientedPipeline


class YoloV8Obb(AnchorFreeFamily):
    name = "yolov8-obb"
    pipeline_type = OrientedPipeline

    def extras(self, case: Case, shapes: grids.Shapes) -> tuple[int, Columns] | None:
        """An angle looks like one more class. So it takes the number of class names to tell, or the user's word."""
        columns = Columns(angle=True)
        if len(shapes) != 1 or len(shapes[0]) != 3 or case.decode.keypoints:
            return None
        counted = shapes[0][1] == 5 + len(case.names) or shapes[0][2] == columns.width
        return (1, columns) if (counted if case.names else case.family.lower() == self.name) else None


FAMILY = YoloV8Obb
