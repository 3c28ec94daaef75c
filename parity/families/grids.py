"""Telling a detector's head from the shapes of its outputs."""

from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import Literal, TypeAlias

from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.tensors import TensorSpec
from parity.stages.heads import AnchorHead, Head

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
Layout: TypeAlias = Literal["nchw", "nhwc", "nahwc"]

_STRIDES = (2, 4, 8, 16, 32, 64, 128)
USUAL_CLASSES, _USUAL_ANCHORS, USUAL_BINS = 80, 3, 16


def shapes_of(outputs: Sequence[TensorSpec]) -> Shapes:
    return tuple(output.sizes for output in outputs)


def grid(case: Case, stride: int) -> tuple[int, ...]:
    return tuple(-(-side // stride) for side in case.imgsz or ())


def cell_counts(case: Case) -> set[int]:
    """The numbers of cells that two or more consecutive levels have at the case's input size."""
    cells = [prod(grid(case, stride)) for stride in _STRIDES]
    return {sum(cells[start : end + 1]) for start, end in combinations(range(len(cells)), 2)}


def strides_of(case: Case, grids: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Each map's stride, or nothing unless they are two or more different levels."""
    by_grid = {grid(case, stride): stride for stride in reversed(_STRIDES)}
    strides = tuple(by_grid.get(one, 0) for one in grids)
    return strides if all(strides) and 1 < len(set(strides)) == len(strides) else ()


def anchor_boxes(case: Case) -> int:
    """For each cell."""
    return len(case.decode.anchors[0]) if case.decode.anchors else _USUAL_ANCHORS


def raw_kind(case: Case, channels: int) -> Literal["anchors", "distribution"] | None:
    """What raw maps with so many channels hold, where the number of classes settles it."""
    classes = len(case.names) or USUAL_CLASSES
    by_anchor, by_bin = channels == anchor_boxes(case) * (5 + classes), channels == 4 * USUAL_BINS + classes
    return None if by_anchor == by_bin else "anchors" if by_anchor else "distribution"


def anchor_maps(case: Case, shapes: Shapes) -> tuple[Layout, tuple[int, ...]] | None:
    """The layout and strides of raw maps that have anchor boxes, if these are such."""
    boxes, ranks = anchor_boxes(case), {len(shape) for shape in shapes}
    if ranks == {5} and {(shape[1], shape[4] > 5) for shape in shapes} == {(boxes, True)}:
        strides = strides_of(case, [shape[2:4] for shape in shapes])
        return ("nahwc", strides) if strides else None
    layouts: tuple[tuple[Layout, int, slice], ...] = ("nchw", 1, slice(2, 4)), ("nhwc", 3, slice(1, 3))
    for layout, axis, sides in layouts if ranks == {4} else ():
        channels, *others = {shape[axis] for shape in shapes}
        plausible = not others and channels % boxes == 0 and channels > 5 * boxes
        strides = strides_of(case, [shape[sides] for shape in shapes])
        if plausible and strides and raw_kind(case, channels) != "distribution":
            return layout, strides
    return None


def anchor_head(case: Case, shapes: Shapes, formula: Literal["exp", "square"]) -> AnchorHead:
    """Each output gets the anchors of its own stride, so the outputs may come in any order."""
    maps, groups = anchor_maps(case, shapes), case.decode.anchors
    assert maps is not None
    layout, strides = maps
    if len(groups) != len(strides) or len({len(group) for group in groups}) != 1:
        raise InputError(
            f"the model has {len(strides)} heads, of strides {list(strides)}: "
            "give as many groups of `anchors`, all of one length, under [decode] in a case file"
        )
    labels = case.decode.strides
    if not labels:
        labels, groups = tuple(sorted(strides)), tuple(sorted(groups, key=lambda group: sum(map(prod, group))))
    if sorted(labels) != sorted(strides):
        raise InputError(f"`strides` under [decode] is {list(labels)}, but the model's heads have {list(strides)}")
    return AnchorHead(shapes, strides, tuple(groups[labels.index(stride)] for stride in strides), formula, layout)


def require_classes(case: Case, head: Head) -> None:
    """Key points and angles lie where class scores would, and would pass for them."""
    if case.names and len(case.names) != head.classes:
        raise InputError(
            f"{case.weights or 'the model'} has {len(case.names)} class names, but {head.classes} values for each box "
            "where its class scores lie; correct `names`, or try --model yolov8-pose or yolov8-obb"
        )
