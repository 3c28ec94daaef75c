"""Outputs that are final detections, from a file with NMS inside."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import permutations, product

import numpy as np

from parity.core.detections import Columns
from parity.core.errors import InputError
from parity.core.tensors import Array, DeviceArray, Tensors, first, to_numpy
from parity.models.adapter import conventions
from parity.models.adapter.arrays import finite, laid_out
from parity.models.adapter.conventions import AS_IT_IS, Convention
from parity.models.adapter.reading import Probe, Reading

STAGE = "nms"
_MOST_ROWS = 5000
_COMPARED_ROWS = 20


@dataclass
class Rows(Reading):
    """Reads the outputs as one table, and gives rows as the nms stage does. Outputs that NMS does not touch follow."""

    stage = STAGE
    widths: dict[str, int]
    """The outputs that make the table, each with its number of columns."""
    counter: str | None
    """The output that tells how many rows are in use."""
    untouched: dict[str, tuple[str, tuple[int, ...]]]
    """By the reference's name: the deployment's, and the shape."""
    batched: bool
    """The outputs have a batch axis. Otherwise a column may tell each row's image."""
    columns: dict[str, slice] = field(default_factory=dict)
    boxes: Convention = AS_IT_IS
    extras: Convention = AS_IT_IS
    capacity: int = 0
    """How many rows it had room for on the probe."""
    is_padded: bool = False
    """That room is the same for every input."""

    def table(self, outputs: Mapping[str, DeviceArray], slot: int) -> Array:
        tensors = {name: to_numpy(outputs[name]) for name in self.widths}
        blocks = [(x[slot] if self.batched else x).reshape(-1, self.widths[name]) for name, x in tensors.items()]
        if len({len(block) for block in blocks}) > 1:
            raise InputError(f"the outputs {', '.join(self.widths)} do not hold the same number of detections")
        table = np.hstack(blocks).astype(np.float32)
        return table[: max(int(to_numpy(outputs[self.counter]).ravel()[slot]), 0)] if self.counter else table

    def rows(self, table: Array, slot: int) -> Array:
        part = {name: table[:, columns] for name, columns in self.columns.items()}
        used = ~(part["score"][:, 0] <= 0)  # What fills up a buffer has no score. NaN has to stay visible.
        if "image" in part:
            used &= part["image"][:, 0] == slot
        boxes, classes = self.boxes.read(part["box"].T).T, part.get("class", np.zeros_like(part["score"]))
        extras = self.extras.read(part["extras"].T).T if "extras" in part else table[:, :0]
        return np.hstack([boxes, part["score"], classes, extras])[used]

    def __call__(self, outputs: Mapping[str, DeviceArray], slot: int) -> dict[str, DeviceArray]:
        with np.errstate(all="ignore"):
            found: dict[str, DeviceArray] = {STAGE: self.rows(self.table(outputs, slot), slot)}
        for name, (source, shape) in self.untouched.items():
            found[name] = laid_out(outputs[source][slot : slot + 1] if slot else outputs[source], shape)
        return found


def read_rows(probe: Probe, outputs: Tensors, slots: int, size: tuple[int, int], own: Columns) -> Rows | None:
    """The reading whose rows are nearest to the reference's."""
    wanted = first(probe.trace[STAGE])
    extras, found = wanted.shape[1] - 6, []
    for frame in _frames(probe.outputs, outputs, slots):
        table = frame.table(outputs, 0)
        scales = conventions.of_points(own, size)
        ways = list(product(conventions.of_boxes(conventions.CORNERS, size), scales))
        for columns in _arrangements(frame, finite(table), extras):
            for index, (boxes, scale) in enumerate(ways):
                reading = replace(frame, columns=columns, boxes=boxes, extras=scale)
                reading.error = _error(wanted, finite(reading.rows(finite(table), 0)))
                found.append((reading.error + 0.02 * bool(index), reading))
    if not found:
        return None
    best = min(found, key=lambda entry: round(entry[0], 4))[1]
    best.is_padded = best.batched and bool(best.counter or len(best(outputs, 0)[STAGE]) < best.capacity)
    best.words = [convention.words for convention in (best.boxes, best.extras) if convention.words]
    read = {*best.widths, best.counter, *(source for source, _ in best.untouched.values())}
    best.unused = [name for name in outputs if name not in read]
    return best


def _frames(wanted: Tensors, outputs: Tensors, slots: int) -> Iterator[Rows]:
    """The ways in which the outputs' shapes make a table."""
    outputs, untouched = dict(outputs), {}
    for name, array in list(wanted.items())[1:]:  # Such as mask prototypes.
        if source := next((key for key in outputs if laid_out(outputs[key], array.shape) is not None), None):
            untouched[name] = source, array.shape
            del outputs[source]
    counters = [name for name, x in outputs.items() if x.size == slots and x.ndim <= 2 and _are_whole(x)]
    for counter, batched in product([*counters, None], (True, False)):
        rest = {name: array for name, array in outputs.items() if name != counter}
        if not rest or not all(x.ndim > batched and (not batched or len(x) == slots) for x in rest.values()):
            continue
        shapes = {name: array.shape[batched:] for name, array in rest.items()}
        if any(len(shape) > 2 and shape[0] == 1 for shape in shapes.values()):  # As in [1, 1, N, 7].
            shapes = {name: shape[-2:] for name, shape in shapes.items()}
        counts = {shape[0] for shape in shapes.values()}
        if len(counts) == 1 and max(counts) <= _MOST_ROWS and all(len(shape) <= 2 for shape in shapes.values()):
            widths = {name: (*shape, 1)[1] for name, shape in shapes.items()}
            yield Rows(widths, counter, untouched, batched, capacity=max(counts))


def _are_whole(values: Array) -> bool:
    return np.array_equal(values, np.rint(values)) if values.dtype.kind == "f" else values.dtype.kind in "iu"


def _arrangements(frame: Rows, table: Array, extras: int) -> Iterator[dict[str, slice]]:
    """Which columns hold what, the usual order first. No part lies across two outputs."""
    ends = np.cumsum(list(frame.widths.values()))
    widths = {"box": 4, "score": 1, "class": 1} | ({"extras": extras} if extras else {})
    spare = table.shape[1] - sum(widths.values())
    if spare == -1:  # One class needs no column.
        del widths["class"]
    elif spare not in (0, 1):
        return
    for order in permutations(widths):
        columns, start = ({"image": slice(0, 1)}, 1) if spare == 1 else ({}, 0)
        for name in order:
            columns[name] = slice(start, start := start + widths[name])
        whole = all(_are_whole(table[:, columns[name]]) for name in ("class", "image") if name in columns)
        if whole and not any(part.start < end < part.stop for part in columns.values() for end in ends):
            yield columns


def _error(wanted: Array, got: Array) -> float:
    """From each of the best rows to its nearest twin, on the side with fewer rows, since the thresholds may differ."""
    if not len(wanted) or not len(got):
        return 1.0
    wanted, got = (rows[np.argsort(-rows[:, 4])[:_COMPARED_ROWS]] for rows in (wanted, got))
    gaps = np.abs(wanted[:, None] - got)
    sides = np.abs(wanted[:, 2:4] - wanted[:, :2]).sum(1, keepdims=True) + 1
    errors = [gaps[..., :4].sum(2) / sides, gaps[..., 4], 0.3 * (gaps[..., 5] > 0)]
    errors.append(0.3 * gaps[..., 6:].sum(2) / (np.abs(wanted[:, 6:]).sum(1, keepdims=True) + 1e-6))
    total = sum(np.minimum(error, 1) for error in errors)
    return float(np.min(total, int(len(wanted) <= len(got))).mean())
