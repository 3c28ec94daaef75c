"""Each kind of head, as the table that the decode kernel reads."""

from dataclasses import dataclass
from enum import IntEnum
from functools import singledispatch

from parity.core.errors import UnsupportedError
from parity.stages.heads import DecodedHead, Head


class Formula(IntEnum):
    CENTRE_SIZE = 0
    YOLOV3 = 1
    YOLOV5 = 2
    DISTRIBUTION = 3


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
    logits: bool = False
    extras: int = 0


@singledispatch
def layout(head: Head) -> Layout:
    raise UnsupportedError(f"there is no CUDA kernel for {type(head).__name__}, this family's head")


@layout.register
def _decoded(head: DecodedHead) -> Layout:
    anchors = head.shapes[0][2]
    return Layout(Formula.CENTRE_SIZE, head.classes, (Level(0, anchors, 1, anchors),), extras=head.extras)
