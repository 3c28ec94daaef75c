"""YOLOv8, and every detector with its output: `[1, 4+classes, anchors]`, or the raw maps behind it."""

from parity.core.case import Case
from parity.core.tensors import TensorSpec
from parity.families import grids
from parity.families.ultralytics import UltralyticsFamily
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead, DistributionHead, Head


def decoded_head(case: Case, shape: tuple[int, ...], extras: int = 0) -> DecodedHead | None:
    if len(shape) != 3 or shape[1] <= 4 + extras:
        return None
    cells = grids.cell_counts(case)
    # More classes than anchors is rare, and must not be a head with anchor boxes, whose rows lie the other way.
    fitting = shape[1] < shape[2] or (shape[2] in cells and shape[1] / grids.anchor_boxes(case) not in cells)
    return DecodedHead((shape,), extras) if fitting else None


def _raw_head(case: Case, shapes: grids.Shapes) -> DistributionHead | None:
    if {len(shape) for shape in shapes} != {4} or len({shape[1] for shape in shapes}) != 1:
        return None
    channels, strides = shapes[0][1], grids.strides_of(case, [shape[2:] for shape in shapes])
    bins, rest = divmod(channels - len(case.names), 4) if case.names else (grids.USUAL_BINS, 0)
    fitting = strides and not rest and 4 < 4 * bins < channels and grids.raw_kind(case, channels) != "anchors"
    return DistributionHead(shapes, strides, bins) if fitting else None


def _head(case: Case, outputs: tuple[TensorSpec, ...]) -> Head | None:
    shapes = grids.shapes_of(outputs)
    return decoded_head(case, shapes[0]) if len(shapes) == 1 else _raw_head(case, shapes)


class YoloV8(UltralyticsFamily):
    name = "yolov8"
    stages = ("preprocess", "engine", "decode", "nms", "restore")

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        return _head(case, outputs) is not None

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> DetectionPipeline:
        head = _head(case, outputs)
        assert case.imgsz and head
        grids.require_classes(case, head)
        return DetectionPipeline(case, case.imgsz, head)


FAMILY = YoloV8
