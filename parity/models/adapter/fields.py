"""What some channels of a deployment's output could be: each of the reference's last tensors, in each convention."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from parity.core.tensors import Array, DeviceArray, Tensors
from parity.graph.tail import learns
from parity.models.adapter import arrays, conventions
from parity.models.adapter.conventions import AS_IT_IS, Convention
from parity.models.adapter.ending import Ending
from parity.models.reference import Reference
from parity.stages.function import FunctionHead
from parity.stages.heads import AnchorHead, CellHead, DecodedHead, DistributionHead, Head, ObjectnessHead
from parity.stages.preprocess import Preprocess

Summary = Literal["", "product", "best", "class", "sum", "label"]
"""Of a cell's scores: each times the objectness, the best one, its class, their sum up to 1, or the class alone."""

_FAINT = 0.3
"""Scores with a smaller norm hold no object, and an INT8 file may round them all to 0."""

_SURE = 10
"""A logit that leaves the other classes nearly no probability."""

_POINTS = "key points"
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Exp"})


@dataclass(frozen=True)
class View:
    """A tensor as `[channels, cells]`. The cells are some adjacent axes, and the channels all the others."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    cells: int

    def __call__(self, tensor: DeviceArray) -> DeviceArray:
        return arrays.permuted(tensor.reshape(self.shape), self.order).reshape(-1, self.cells)


def views(shape: tuple[int, ...], counts: Collection[int]) -> Iterator[View]:
    """Those that have one of these numbers of cells, with the cells last before the others."""
    shape = tuple(size for size in shape if size != 1)
    axes = tuple(range(len(shape)))
    if 1 in counts:
        yield View(shape, axes, 1)
    for end in range(len(shape), 0, -1):
        for start in range(end):
            if (cells := math.prod(shape[start:end])) in counts:
                yield View(shape, (*axes[:start], *axes[end:], *axes[start:end]), cells)


def buffer_views(shape: tuple[int, ...], counts: Collection[int]) -> list[View]:
    """`views`; and for a flat buffer, whose shape tells nothing, those with the cells last or first."""
    size, found = math.prod(shape), list(views(shape, counts))
    for cells in sorted(counts) if size == max(shape, default=0) else ():
        if 1 < cells < size and size % cells == 0:
            found += View((size // cells, cells), (0, 1), cells), View((cells, size // cells), (1, 0), cells)
    return found


@dataclass(frozen=True)
class Field:
    role: str
    """The same for the same quantity on each level of the head."""
    source: str
    """The reference's node that computes it; empty if it is part of an output."""
    numbers: Array
    """Of the values that it gives, as `[channels, cells]`."""
    values: Array
    convention: Convention = AS_IT_IS
    summary: Summary = ""
    objectness: Array | None = None
    """The numbers of the objectness, if that is a factor in it."""
    ranked: bool = False
    """Its cells are rows in the order of their scores, which noise changes."""
    lead: float = 0
    """For a label, the score that stands for its class, where the others have 0."""
    alone: bool = False
    """It is a step in the arithmetic of boxes, and so a cut only as an output of its own."""
    raw: bool = False
    """It is what a learned layer gives."""

    @property
    def cells(self) -> int:
        return self.values.shape[1]

    @property
    def width(self) -> int:
        return 1 if self.summary in ("best", "class", "sum", "label") else len(self.values)

    @property
    def kind(self) -> tuple[str, str, str, bool]:
        return self.role, self.convention.words, self.summary, self.objectness is not None

    @cached_property
    def expected(self) -> Array:
        """What a right deployment holds, once that is read."""
        if self.summary in ("best", "class"):
            return self.values.max(0, keepdims=True)
        if self.summary == "sum":
            return np.minimum(self.values.sum(0, keepdims=True), 1)
        return arrays.finite((self.convention.lose or np.asarray)(self.values))

    def error(self, block: Array) -> float:
        """A block that is far off is still nearest to a field of its own range, so a faulty file is read too."""
        if self.summary in ("class", "label") and not np.array_equal(block, np.rint(block)):
            return math.inf
        if self.summary == "label":
            return 0.4 * float(
                np.mean(block != self.values.argmax(0))
            )  # Whole numbers of this shape can be little else.
        if self.summary == "class":
            return float((self.expected * (block != self.values.argmax(0))).sum() / max(self.expected.sum(), 1e-30))
        if (self.convention.lose or self.summary == "sum") and not _are_fractions(block):
            return math.inf
        read = self.convention.read(block)
        fractions = _are_fractions(self.expected)
        error = arrays.mismatch(self.expected, read, _FAINT if fractions else 1e-30)
        if self.ranked:
            error = min(error, 0.1 + arrays.mismatch(np.sort(self.expected), np.sort(read)))
        return error + 0.3 * (_are_fractions(read) != fractions)

    def part(self, cells: slice) -> "Field":
        objectness = None if self.objectness is None else self.objectness[:, cells]
        return replace(self, numbers=self.numbers[:, cells], values=self.values[:, cells], objectness=objectness)


def _are_fractions(values: Array) -> bool:
    return bool(values.min() > -0.05 and values.max() < 1.05)


class Fields:
    """With `strict`, only the conventions that are in use for outputs of the reference's own shapes."""

    def __init__(self, reference: Reference, ending: Ending, strict: bool = False) -> None:
        self.ending, self._reference, self._strict = ending, reference, strict
        self._head: Head | None = getattr(reference.pipeline, "head", None)
        self.counts = self._counts()
        self.levels = {size for sizes in ending.levels.values() for size in sizes}
        """The numbers of cells that one level of the head may have."""
        self.levels |= {
            cells for cells in ending.grids for size in self.levels if size % cells == 0 and size < 10 * cells
        }
        if isinstance(self._head, AnchorHead | DistributionHead):
            self.levels = self.counts
        found: dict[object, Field] = {}
        for field in self._on_every_level([*self._of_outputs(), *self._of_inner_tensors()]):
            edges = field.numbers[0].tobytes(), field.numbers[:, 0].tobytes()
            found.setdefault((*edges, field.convention, *field.kind[2:]), field)
        self.all = list(found.values())

    def _parts(self, tensors: Tensors) -> Tensors:
        """Views of the outputs that hold one quantity each. Key points stay together, as they lie in every file."""
        outputs, head = {name: tensors[name] for name in self.ending.outputs}, self._head
        if isinstance(head, FunctionHead) or not self._reference.pipeline.after:
            return {f"output {place}": array for place, array in enumerate(outputs.values())}
        parts = dict(self._reference.pipeline.parts(outputs))
        if head and head.columns.keypoints:
            values = [parts.pop(name) for name in list(parts)[-head.columns.point_values :]]
            points = np.stack(values, 2).reshape(1, -1, values[0].shape[-1])
            parts[_POINTS] = points.swapaxes(1, 2) if parts["boxes"].shape[-1] == 4 else points
        return parts

    def _counts(self) -> set[int]:
        ending, head = self.ending, self._head
        if isinstance(head, AnchorHead):
            return {math.prod(grid) for grid in head.grids}
        found = {*ending.grids, *ending.levels, *(size for sizes in ending.levels.values() for size in sizes)}
        if "boxes" in (parts := self._parts(ending.values)):
            return found | {parts["boxes"].size // 4}
        shapes = [ending.values[name].shape for name in ending.outputs]
        return found | {size for shape in shapes for size in (shape[1:] if len(shape) == 3 else [1] * (len(shape) < 3))}

    def _of_outputs(self) -> Iterator[Field]:
        values, numbers, head = self._parts(self.ending.values), self._parts(self.ending.numbers), self._head
        rows_first = "boxes" in values and values["boxes"].shape[-1] == 4
        found: dict[str, Field] = {}
        for name, part in values.items():
            if part.dtype.kind != "f" or numbers[name].dtype != np.int32:  # It is computed, not a view.
                continue
            of_boxes = {values["boxes"].size // 4} if "boxes" in values and part.ndim < 4 else None
            fitting = sorted(views(part.shape, of_boxes or self.counts), key=lambda view: view.cells == 1)
            if part.ndim == 3 and not rows_first and "boxes" not in values:  # The longer axis counts the cells.
                fitting.sort(key=lambda view: -view.cells)
            for view in fitting[-1:] if rows_first and part.ndim == 3 else fitting[:1]:
                role = "map" if name.startswith("stride") else name.partition(",")[0]
                found[name] = field = Field(
                    role, "", view(numbers[name]), view(part), ranked=bool(head and head.reorders)
                )
                yield from (replace(field, convention=convention) for convention in self._conventions(field))
        if isinstance(head, DecodedHead | ObjectnessHead) and not self._strict:
            yield from _summaries(found["scores"], found.get("objectness"))
        elif not head and list(found) == ["scores"] and found["scores"].width > 1 and not self._strict:
            lead = 1 if self._reference.case.decode.probabilities else _SURE
            yield replace(found["scores"], summary="label", lead=lead)

    def _conventions(self, field: Field) -> Iterable[Convention]:
        before, head = self._reference.pipeline.before, self._head
        if not isinstance(before, Preprocess):
            return [AS_IT_IS]
        if isinstance(head, AnchorHead | DistributionHead):
            squashed = field.role == "scores" or getattr(head, "formula", "") == "square"
            return [AS_IT_IS, *[conventions.AFTER_SIGMOID] * squashed]
        if field.role == "boxes" and isinstance(head, CellHead):
            return [AS_IT_IS, conventions.decoded(head.grids, head.strides)]
        if field.role == "boxes" and field.values.max() > 2:
            own = conventions.CENTRE if isinstance(head, DecodedHead | ObjectnessHead) else None
            return conventions.of_boxes(own, before.size, conventions.BOX_FORMATS[: 2 if self._strict else None])
        if head and field.role == _POINTS:
            return conventions.of_points(head.columns, before.size)
        if head:
            squashed = field.role in ("scores", "objectness") and _are_fractions(field.values)
            squashed &= self.ending.graph is None  # A graph has the logits themselves.
            return [AS_IT_IS, *[conventions.BEFORE_SIGMOID] * squashed]
        if field.role != "scores" or len(self.ending.outputs) > 1:
            return [AS_IT_IS]
        if self._reference.case.decode.probabilities:
            return [AS_IT_IS, conventions.BEFORE_SIGMOID if field.width == 1 else conventions.BEFORE_SOFTMAX]
        return [AS_IT_IS, conventions.AFTER_SIGMOID if field.width == 1 else conventions.AFTER_SOFTMAX]

    def _of_inner_tensors(self) -> Iterator[Field]:
        """Those that hold one quantity each. In a mixture, the largest would hide how the others are written."""
        ending = self.ending
        for name, array in ending.values.items():
            if not ending.graph or name not in ending.graph.producer or array.dtype != np.float32 or not array.size:
                continue
            origin = ending.origin(ending.numbers[name])
            node = ending.graph.producer.get(origin or "", ending.graph.producer[name])
            for view in views(array.shape, ending.cells.get(name) or self.counts):
                if (width := array.size // view.cells) == 4 or origin:
                    alone, raw = width == 2 and node.op_type in _ARITHMETIC, learns(ending.graph, node)
                    numbers, values = view(ending.numbers[name]), view(array)
                    yield Field(f"{node.op_type} of {width}", node.name, numbers, values, alone=alone, raw=raw)

    def _on_every_level(self, fields: list[Field]) -> Iterator[Field]:
        """`fields`; those over all levels cut into the levels; and those of single levels joined."""
        yield from fields
        for total, sizes in self.ending.levels.items():
            ends = np.cumsum(sizes).tolist()
            for field in (field for field in fields if field.cells == total):
                yield from (field.part(slice(end - size, end)) for end, size in zip(ends, sizes, strict=True))
            by_role: dict[str, dict[int, list[Field]]] = defaultdict(lambda: defaultdict(list))
            for field in (field for field in fields if field.source and field.cells in sizes):
                by_role[field.role][field.cells].append(field)
            for levels in by_role.values():
                for same in zip(*(levels[size] for size in sizes), strict=False):
                    numbers, values = (np.hstack([getattr(one, key) for one in same]) for key in ("numbers", "values"))
                    yield replace(same[0], numbers=numbers, values=values)


def _summaries(scores: Field, objectness: Field | None) -> Iterator[Field]:
    yield from (replace(scores, summary=summary) for summary in ("sum", "best", "class"))
    if objectness is not None:
        product = replace(scores, values=scores.values * objectness.values, objectness=objectness.numbers)
        yield from (replace(product, summary=summary) for summary in ("product", "best"))
