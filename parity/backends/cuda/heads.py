"""Each kind of head, as the table that the decode kernel reads."""

from dataclasses import dataclass
from enum import IntEnum
from functools import singledispatch

from parity.core.errors import UnsupportedError
from parity.stages.function import SplitHead
from parity.stages.heads import AnchorHead, CellHead, DecodedHead, DistributionHead, Head, ObjectnessHead
from parity.stages.ranked_heads import QueryHead, RowsHead


class Formula(IntEnum):
    CENTRE_SIZE = 0
    YOLOV3 = 1
    YOLOV5 = 2
    DISTRIBUTION = 3
    CORNERS = 4
    YOLOX = 5


class Scoring(IntEnum):
    PROBABILITIES = 0
    SIGMOID = 1
    SOFTMAX = 2
    LABELLED = 3


@dataclass(frozen=True)
class Level:
    """A run of anchors that lie at equal steps in one output, from its element `start` on."""

    output: int
    anchors: int
    anchor_step: int
    value_step: int
    start: int = 0
    grid_width: int = 1
    stride: float = 1.0
    anchor_size: tuple[float, float] = (1.0, 1.0)


@dataclass(frozen=True)
class Layout:
    """The fields of `Head` in `decode.cu`."""

    formula: Formula
    classes: int
    levels: tuple[Level, ...]
    bins: int = 1
    objectness: bool = False
    scoring: Scoring = Scoring.PROBABILITIES
    extras: int = 0
    size: tuple[int, int] = (1, 1)
    """The height and width that boxes are fractions of."""
    scores: int | None = None
    """The output that holds the scores, if the boxes' does not."""


@singledispatch
def layout(head: Head) -> Layout:
    raise UnsupportedError(f"there is no CUDA kernel for {type(head).__name__}, this family's head")


@layout.register
def _decoded(head: DecodedHead) -> Layout:
    anchors = head.shapes[0][2]
    return Layout(Formula.CENTRE_SIZE, head.classes, (Level(0, anchors, 1, anchors),), extras=head.extras)


@layout.register
def _objectness(head: ObjectnessHead) -> Layout:
    _, anchors, values = head.shapes[0]
    return Layout(Formula.CENTRE_SIZE, head.classes, (Level(0, anchors, values, 1),), objectness=True)


@layout.register
def _anchored(head: AnchorHead) -> Layout:
    values, levels = 5 + head.classes, []
    for output, ((height, width), stride, sizes) in enumerate(zip(head.grids, head.strides, head.anchors, strict=True)):
        area = height * width
        cell_step, value_step, box_step = {
            "nchw": (1, area, values * area),
            "nhwc": (len(sizes) * values, 1, values),
            "nahwc": (values, 1, values * area),
        }[head.layout]
        for box, size in enumerate(sizes):
            levels.append(Level(output, area, cell_step, value_step, box * box_step, width, stride, size))
    formula = Formula.YOLOV3 if head.formula == "exp" else Formula.YOLOV5
    return Layout(formula, head.classes, tuple(levels), objectness=True, scoring=Scoring.SIGMOID)


@layout.register
def _distributions(head: DistributionHead) -> Layout:
    levels = tuple(
        Level(output, height * width, 1, height * width, 0, width, stride)
        for output, ((_, _, height, width), stride) in enumerate(zip(head.shapes, head.strides, strict=True))
    )
    return Layout(Formula.DISTRIBUTION, head.classes, levels, head.bins, scoring=Scoring.SIGMOID)


@layout.register
def _cells(head: CellHead) -> Layout:
    values, start, levels = head.shapes[0][2], 0, []
    for (height, width), stride in zip(head.grids, head.strides, strict=True):
        levels.append(Level(0, height * width, values, 1, start, width, stride))
        start += height * width * values
    return Layout(Formula.YOLOX, head.classes, tuple(levels), objectness=True)


@layout.register
def _rows(head: RowsHead) -> Layout:
    formula, levels = (
        Formula.CENTRE_SIZE if head.centred else Formula.CORNERS,
        (Level(0, head.shapes[0][1], head.shapes[0][2], 1),),
    )
    return Layout(formula, head.classes, levels, scoring=Scoring.LABELLED, extras=head.extras, size=head.size)


@layout.register
def _queries(head: QueryHead) -> Layout:
    scores = None if len(head.shapes) == 1 else int(head.boxes_first)
    boxes = 0 if scores is None else 1 - scores
    scoring = {"none": Scoring.PROBABILITIES, "sigmoid": Scoring.SIGMOID, "softmax": Scoring.SOFTMAX}[head.activation]
    levels = (Level(boxes, head.shapes[boxes][1], head.shapes[boxes][2], 1),)
    return Layout(Formula.CENTRE_SIZE, head.classes, levels, scoring=scoring, size=head.size, scores=scores)


@layout.register
def _split(head: SplitHead) -> Layout:
    return Layout(Formula.CORNERS, head.classes, (Level(0, head.shapes[0][1], 4, 1),), scores=1)
