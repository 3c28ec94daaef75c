"""YOLOv8 with key points: `[1, 4+classes+K*3, anchors]` or `[1, boxes, 6+K*3]`."""

from parity.core.case import Case
from parity.core.detections import Columns
from parity.core.errors import InputError
from parity.families import grids
from parity.families.rows import AnchorFreeFamily
from parity.stages.detection import PosePipeline

_COCO_SIGMAS = tuple(n / 1000 for n in (26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89))


class YoloV8Pose(AnchorFreeFamily):
    name = "yolov8-pose"
    pipeline_type = PosePipeline

    def extras(self, case: Case, shapes: grids.Shapes) -> tuple[int, Columns] | None:
        if len(shapes) != 1 or not case.decode.keypoints:
            return None
        count, values = case.decode.keypoints
        if case.names and len(shapes[0]) == 3 and shapes[0][1] == 4 + len(case.names) != shapes[0][2]:
            return None
        sigmas = case.decode.sigmas or (_COCO_SIGMAS if count == len(_COCO_SIGMAS) else (1 / count,) * count)
        if len(sigmas) != count:
            raise InputError(f"there are {len(sigmas)} `sigmas` under [decode], but {count} key points")
        return count * values, Columns(keypoints=count, point_values=values, sigmas=sigmas)


FAMILY = YoloV8Pose
