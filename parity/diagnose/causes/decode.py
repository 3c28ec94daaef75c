"""The ways in which a detector's outputs get decoded: how the buffer is walked, then scores and boxes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from parity.core.detections import BOTTOM_RIGHT, TOP_LEFT, centre_and_size, from_centre
from parity.core.tensors import Array
from parity.diagnose.causes.base import Cause, Observation
from parity.diagnose.causes.pool import Pool, Slack
from parity.stages.decode import Decode
from parity.stages.distributions import distribution
from parity.stages.function import FunctionHead
from parity.stages.heads import AnchorHead, CellHead, DistributionHead, Head, ObjectnessHead
from parity.stages.ranked_heads import QueryHead, RowsHead

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Way(Generic[T]):
    """One way to do a step; the right one has no causes."""

    do: Callable[["Outputs"], T]
    causes: tuple[Cause, ...] = ()


@dataclass(frozen=True)
class Scores:
    table: Array
    threshold: float
    gate: Array | None = None
    """Anchors whose gate is under the threshold may have been dropped, whatever their score."""
    multi_label: bool = False


class Outputs:
    """One image's outputs under one head, with what each way makes of them."""

    def __init__(self, stage: Decode, head: Head, tensors: Sequence[Array]) -> None:
        self.stage, self.head, self.tensors = stage, head, list(tensors)[: len(head.shapes)]
        self._done: dict[object, Any] = {}

    @classmethod
    def of(cls, seen: Observation) -> "Outputs":
        stage = seen.pipeline.stages["decode"]
        assert isinstance(stage, Decode)
        return cls(stage, stage.head, [np.asarray(a, np.float32) for a in seen.given["engine"].values()])

    def __call__(self, way: Way[T]) -> T:
        if way not in self._done:
            self._done[way] = way.do(self)
        return self._done[way]

    def dense(self, **changes: Any) -> tuple[Array, Array, Array]:
        import torch

        if (key := repr(changes)) not in self._done:
            boxes, scores, extras = replace(self.head, **changes).dense([torch.tensor(a) for a in self.tensors])
            self._done[key] = boxes[0].numpy(), None if changes else scores[0].numpy(), extras[0].numpy()
        return self._done[key]

    def probabilities(self) -> Array:
        """`[A,1+C]`: objectness, then classes."""
        if not isinstance(head := self.head, AnchorHead):
            return self.tensors[0][0, :, 4:]
        import torch

        levels = zip(self.tensors, head.grids, head.anchors, strict=True)
        logits = [head.by_anchor(torch.tensor(a), grid, len(boxes)).flatten(0, 2) for a, grid, boxes in levels]
        return torch.cat(logits)[:, 4:].sigmoid().numpy()

    def pool(self, scoring: Way[Scores], boxing: Way[Array], lowest: float, slack: Slack) -> Pool:
        """The rows down to the threshold, or to `lowest` if that is lower."""
        if (key := (scoring, lowest, slack)) not in self._done:
            scores = scoring.do(self)
            floor = min(scores.threshold, lowest) - slack.widest
            if scores.multi_label:
                anchors, classes = np.nonzero(scores.table > max(floor, min(scores.threshold, lowest) / 2))
            else:
                anchors = np.flatnonzero(scores.table.max(1) > max(floor, min(scores.threshold, lowest) / 8))
                classes = scores.table[anchors].argmax(1)
            angles = self.dense()[2][anchors, : int(self.head.columns.angle)]
            rows = np.column_stack([np.zeros((len(anchors), 4)), scores.table[anchors, classes], classes, angles])
            optional = None if scores.gate is None else scores.gate[anchors] <= scores.threshold + slack.widest
            table = None if scores.multi_label else scores.table[anchors]
            self._done[key] = anchors, Pool(rows.astype(np.float32), table, scores.threshold, optional)
        anchors, pool = self._done[key]
        return pool.with_boxes(self(boxing)[anchors])


Walk: TypeAlias = Way[Outputs]

STRAIGHT: Walk = Way(lambda outputs: outputs)
RIGHT_BOXES: Way[Array] = Way(lambda outputs: outputs.dense()[0])
RIGHT_SCORES = Way(
    lambda o: Scores(o.dense()[1], o.stage.settings.score_threshold, multi_label=o.stage.settings.multi_label)
)


def _formula(message: str, fix: str) -> tuple[Cause, ...]:
    return (Cause(Decode.name, "decode-formula", message, fix),)


def walks(head: Head) -> Iterator[Walk]:
    yield STRAIGHT
    shape = list(head.shapes[0][1:])

    def walk(other: object, do: Callable[[Array], Array]) -> Walk:
        fix = "Index the buffer by the shape that the engine reports, or transpose it first."
        cause = Cause(Decode.name, "output-layout", f"the {shape} output is read as {other}", fix)
        return Way(lambda o: Outputs(o.stage, o.head, [do(a) for a in o.tensors]), (cause,))

    if isinstance(head, FunctionHead):
        return
    if len(shape) == 2:
        yield walk(shape[::-1], lambda a: a.reshape(1, a.shape[2], a.shape[1]).transpose(0, 2, 1))
        yield walk(f"{shape[::-1]} once too often", lambda a: a.transpose(0, 2, 1).reshape(a.shape))
    elif len(shape) == 3:
        yield walk("channels last", lambda a: a.reshape(1, *a.shape[2:], a.shape[1]).transpose(0, 3, 1, 2))
        yield walk("channels first", lambda a: a.reshape(1, a.shape[3], *a.shape[1:3]).transpose(0, 2, 3, 1))
    if isinstance(head, AnchorHead) and head.layout == "nchw":
        n = len(head.anchors[0])
        yield walk("rows", lambda a: a.reshape(n, *a.shape[2:], -1).transpose(0, 3, 1, 2).reshape(a.shape))
    elif isinstance(head, AnchorHead) and head.layout == "nahwc":
        yield walk("planes", lambda a: np.moveaxis(a.reshape(1, a.shape[1], -1, *a.shape[2:4]), 2, 4))


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def scorings(head: Head) -> Iterator[Way[Scores]]:
    yield RIGHT_SCORES

    def way(table: Callable[[Outputs], Array], causes: tuple[Cause, ...], gated: bool = False) -> Way[Scores]:
        return Way(
            lambda o: replace(o(RIGHT_SCORES), table=table(o), gate=o.probabilities()[:, 0] if gated else None), causes
        )

    fix = "Remove the sigmoid: the network's scores are already probabilities."
    twice = (
        Cause(Decode.name, "double-sigmoid", "a sigmoid is applied to probabilities, so scores lie in 0.5-0.731", fix),
    )
    again = way(lambda o: sigmoid(o.dense()[1]), twice)
    yield again
    yield Way(lambda o: replace(again.do(o), threshold=float(sigmoid(o.stage.settings.score_threshold))), twice)
    if isinstance(head, ObjectnessHead | AnchorHead):
        fix = "A score is the objectness times the class's probability."
        dropped = _formula("the score is the class's probability alone: objectness is dropped", fix)
        yield way(lambda o: o.probabilities()[:, 1:], dropped)
        yield way(lambda o: o.probabilities()[:, 1:], dropped, gated=True)
        yield way(lambda o: _objectness_alone(o.probabilities()), _formula("the score is the objectness alone", fix))
        yield way(Outputs.probabilities, _formula("objectness is read as class 0, as if this were YOLOv8", fix))
        for of_object, of_class in ((sigmoid, sigmoid), (sigmoid, np.asarray), (np.asarray, sigmoid)):
            yield way(lambda o, f=of_object, g=of_class: f((p := o.probabilities())[:, :1]) * g(p[:, 1:]), twice)  # type: ignore[misc]
    elif isinstance(head, QueryHead) and head.activation != "none":
        yield from (way(table, causes) for table, causes in _query_scores(head))
    elif head.classes > 1 and not isinstance(head, RowsHead):
        fix = "This head has no objectness: the class scores follow the box, and the best of them is the score."
        causes = _formula("class 0 is read as an objectness, as if this were YOLOv5", fix)
        yield (invented := way(lambda o: o.dense()[1][:, 1:] * o.dense()[1][:, :1], causes))
        yield way(lambda o: sigmoid(invented.do(o).table), causes + twice)
        yield way(
            lambda o: o.dense()[1][:, 1:],
            _formula("class 0 is skipped as an objectness, so classes are off by one", fix),
        )
    if isinstance(head, DistributionHead):
        causes = _formula("scores are logits", "Apply a sigmoid to the class logits.")
        yield way(lambda o: np.log(o.dense()[1] / (1 - o.dense()[1])), causes)
    fix = "Keep each anchor's best class alone, or set multi_label under [decode] to what you mean."
    causes = _formula("one class for each anchor and every class above the threshold are mixed up", fix)
    yield Way(lambda o: replace(o(RIGHT_SCORES), multi_label=not o.stage.settings.multi_label), causes)


def _query_scores(head: QueryHead) -> Iterator[tuple[Callable[[Outputs], Array], tuple[Cause, ...]]]:
    def logits(outputs: Outputs) -> Array:
        return head.parts(outputs.tensors)["scores"][0]

    fix = "Apply a sigmoid to each logit."
    if head.activation == "softmax":
        fix = "Apply a softmax over all the logits, and only then leave out the last, which stands for no object."
        yield lambda o: distribution(logits(o), 1, False), _formula("the class for no object is kept as a class", fix)
        words = "the class for no object is left out before the softmax"
        yield lambda o: distribution(logits(o)[:, :-1], 1, False), _formula(words, fix)
        yield lambda o: sigmoid(logits(o)[:, :-1]), _formula("a sigmoid is used instead of the softmax", fix)
    else:
        yield lambda o: distribution(logits(o), 1, False), _formula("a softmax is used instead of the sigmoid", fix)
    yield lambda o: logits(o)[:, : head.classes], _formula("scores are logits", fix)


def _objectness_alone(probabilities: Array) -> Array:
    classes = probabilities[:, 1:]
    return (classes == classes.max(1, keepdims=True)) * probabilities[:, :1]


def boxings(head: Head) -> Iterator[Way[Array]]:
    yield RIGHT_BOXES
    if isinstance(head, QueryHead | RowsHead) and head.size != (1, 1):
        fix = "Multiply x by the input's width, and y by its height."
        yield Way(lambda o: o.dense(size=(1, 1))[0], _formula("boxes are left as fractions of the input's sides", fix))
        if (swapped := head.size[::-1]) != head.size:
            yield Way(lambda o: o.dense(size=swapped)[0], _formula("the input's width and height are swapped", fix))
    if isinstance(head, CellHead):
        fix = "The centre is (cell + t) times the stride, and the size is exp(t) times the stride."
        halves = np.repeat(head.strides, np.prod(head.grids, 1))[:, None] / 2
        yield Way(lambda o: o.dense()[0] + halves, _formula("centres are taken from each cell's middle", fix))
        undecoded = _formula("boxes are read as pixels, but they are still relative to their cells", fix)
        yield Way(lambda o: from_centre(o.tensors[0][0, :, TOP_LEFT], o.tensors[0][0, :, BOTTOM_RIGHT]), undecoded)
    if isinstance(head, DistributionHead):
        causes = _formula("distances are taken from each cell's corner", "Add 0.5 to the cell's column and row.")
        yield Way(lambda o: o.dense()[0] - np.take(head.strides, levels_of(o.head)[0])[:, None] / 2, causes)
    if not isinstance(head, AnchorHead | DistributionHead):
        return
    orders = list(permutations(range(len(head.strides))))[1:] if len(head.strides) <= 4 else []
    tables: list[tuple[dict[str, Any], tuple[Cause, ...]]] = []
    for order in orders:
        strides = tuple(head.strides[i] for i in order)
        if isinstance(head, AnchorHead):
            anchors = tuple(head.anchors[i] for i in order)
            tables.append(({"anchors": anchors}, (anchors_cause(head, anchors=anchors),)))
            message = f"the outputs are taken in the order {list(order)}, with one another's anchors and strides"
            cause = Cause(Decode.name, "output-layout", message, "Pick each output by its name or its grid's size.")
            tables.append(({"anchors": anchors, "strides": strides}, (cause,)))
        tables.append(({"strides": strides}, (anchors_cause(head, strides=strides),)))
    for changes, causes in [({}, ()), *tables]:
        for way in formulas(head, changes):
            if way.causes or causes:
                yield replace(way, causes=way.causes + causes)


def formulas(head: Head, changes: dict[str, Any]) -> Iterator[Way[Array]]:
    """The right formula for boxes, then for anchor boxes the other generation's, in whole and in part."""
    yield Way(lambda o: o.dense(**changes)[0])
    if not isinstance(head, AnchorHead):
        return
    texts = {"exp": ("sigmoid(t)", "exp(t)"), "square": ("2 sigmoid(t) - 0.5", "(2 sigmoid(t))^2")}
    right, other = head.formula, "square" if head.formula == "exp" else "exp"
    fix = "The centre is cell + {} and the size is anchor times {}.".format(*texts[right])
    for centres, sizes in ((other, other), (right, other), (other, right)):

        def boxes(o: Outputs, centres: str = centres, sizes: str = sizes) -> Array:
            parts = (centre_and_size(o.dense(formula=formula, **changes)[0]) for formula in (centres, sizes))
            return from_centre(next(parts)[0], next(parts)[1])

        message = f"centres use {texts[centres][0]} and sizes {texts[sizes][1]}, mixing up YOLOv3 and YOLOv5"
        yield Way(boxes, _formula(message, fix))


def levels_of(head: Head) -> tuple[Array, Array]:
    """For each dense row: its level, and its anchor box counted over all levels."""
    if isinstance(head, AnchorHead):
        groups = [(level, grid[0] * grid[1]) for level, grid in enumerate(head.grids) for _ in head.anchors[level]]
    else:
        groups = [(level, shape[2] * shape[3]) for level, shape in enumerate(head.shapes)]
    levels, counts = zip(*groups, strict=True)
    return np.repeat(levels, counts), np.repeat(np.arange(len(counts)), counts)


def anchors_cause(head: AnchorHead | DistributionHead, **used: Any) -> Cause:
    def text(values: Any) -> str:
        if isinstance(values, tuple | list):
            return f"[{', '.join(map(text, values))}]"
        return "?" if values is None else f"{values:.4g}"

    message = " and ".join(f"the {name} are {text(values)}" for name, values in used.items())
    fix = " and ".join(f"the {name} {text(getattr(head, name))}" for name in used)
    return Cause(Decode.name, "anchors", message, f"Use {fix}, in the order of the outputs.", used)
