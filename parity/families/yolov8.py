"""YOLOv8, and every detector with its output: `[1, 4+classes, anchors]`, the raw maps behind it, or the best boxes."""

from parity.core.case import Case
from parity.core.detections import PLAIN, Columns
from parity.families import grids
from parity.families.rows import AnchorFreeFamily
from parity.stages.heads import DistributionHead, Head


def _raw_head(case: Case, shapes: grids.Shapes) -> DistributionHead | None:
    if {len(shape) for shape in shapes} != {4} or len({shape[1] for shape in shapes}) != 1:
        return None
    channels, strides = shapes[0][1], grids.strides_of(case, [shape[2:] for shape in shapes])
    bins, rest = divmod(channels - len(case.names), 4) if case.names else (grids.USUAL_BINS, 0)
    fitting = strides and not rest and 4 < 4 * bins < channels and grids.raw_kind(case, channels) != "anchors"
    return DistributionHead(shapes, strides, bins) if fitting else None


class YoloV8(AnchorFreeFamily):
    name = "yolov8"

    def extras(self, case: Case, shapes: grids.Shapes) -> tuple[int, Columns] | None:
        return None if case.decode.keypoints else (0, PLAIN)

    def head(self, case: Case, shapes: grids.Shapes) -> Head | None:
        return super().head(case, shapes) if len(shapes) == 1 else _raw_head(case, shapes)


FAMILY = YoloV8
