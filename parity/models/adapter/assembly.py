"""The reference's outputs, put together from pieces of a deployment's and finished by the reference's last nodes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from parity.core.errors import InputError
from parity.core.tensors import Array, DeviceArray, Tensors
from parity.core.words import plural, some
from parity.models.adapter import arrays
from parity.models.adapter.ending import Ending
from parity.models.adapter.fields import Field, View
from parity.models.adapter.reading import Reading

_TIE = 0.05
"""A class whose score is within this share of the best one may come first in a sound deployment."""


@dataclass(frozen=True)
class Piece:
    """Some adjacent channels of one of the deployment's outputs, and what they hold."""

    output: str
    view: View
    channels: int
    """Of the whole output."""
    start: int
    field: Field
    error: float


Read = Callable[[Piece], DeviceArray]


@dataclass(frozen=True)
class _Source:
    """Values of the reference's, and how they follow from some pieces."""

    numbers: Array
    make: Callable[[Read], DeviceArray]
    pieces: tuple[Piece, ...]


def _sources(pieces: Sequence[Piece]) -> Iterator[_Source]:
    def partner(piece: Piece, *summaries: str) -> Piece | None:
        alike = (other for other in pieces if other is not piece and other.field.cells == piece.field.cells)
        return next((other for other in alike if other.field.summary in summaries), None)

    for piece in pieces:
        field = piece.field
        if field.summary in ("class", "sum"):
            continue
        of_scores = (field.role, field.source) == ("scores", "")
        if field.summary == "label":
            yield _Source(field.numbers, partial(_one_hot, None, piece), (piece,))
        elif field.summary == "best" or (of_scores and len(field.numbers) == 1 and partner(piece, "class")):
            if (classes := partner(piece, "class")) is None:
                continue
            yield _Source(field.numbers, partial(_one_hot, piece, classes), (piece, classes))
        elif of_scores and (bound := partner(piece, "sum")):
            yield _Source(field.numbers, partial(_bounded, piece, bound), (piece, bound))
        else:
            yield _Source(field.numbers, lambda read, piece=piece: read(piece), (piece,))  # type: ignore[misc]
        if field.objectness is not None:
            yield _Source(field.objectness, partial(_ones, piece), (piece,))


def _one_hot(best: Piece | None, classes: Piece, read: Read) -> DeviceArray:
    chosen, every = read(classes), np.arange(len(classes.field.numbers), dtype=np.float32)[:, None]
    return arrays.floats(arrays.beside(chosen, every) == chosen) * (read(best) if best else classes.field.lead)


def _bounded(scores: Piece, bound: Piece, read: Read) -> DeviceArray:
    """A program skips the cells whose sum is low, so a sum that is too small costs what it would cost there."""
    return arrays.smaller(read(scores), read(bound))


def _ones(piece: Piece, read: Read) -> DeviceArray:
    return arrays.beside(read(piece), np.ones((1, piece.field.cells), np.float32))


def known_from(pieces: Sequence[Piece], count: int) -> Array:
    """Which of the reference's numbered values these pieces give."""
    known = np.zeros(count, bool)
    for source in _sources(pieces):
        known[source.numbers] = True
    return known


class Assembly(Reading):
    def __init__(self, ending: Ending, pieces: Sequence[Piece], outputs: Sequence[str]) -> None:
        cut = ending.cut(known_from(pieces, ending.count))
        assert cut is not None
        needed = np.zeros(ending.count, bool)
        for name in cut:
            needed[ending.numbers[name]] = True
        # Where two sources give a value, the later one counts: so the scores themselves come after the best one.
        sources = sorted(_sources(pieces), key=lambda source: source.pieces[0].field.summary != "best")
        self._sources = [source for source in sources if needed[source.numbers].any()]
        places = np.zeros(ending.count, np.intp)
        numbers = np.concatenate([source.numbers.ravel() for source in self._sources])
        places[numbers] = np.arange(len(numbers))
        self._places = {name: places[ending.numbers[name]] for name in cut}
        self._outputs, self._finish = ending.outputs, ending.finisher(cut)
        self.pieces = list({id(piece): piece for source in self._sources for piece in source.pieces}.values())
        self._losses = _Losses(ending, self._sources)
        self.error = float(np.mean([piece.error for piece in self.pieces]))
        self.converts = any(piece.field.convention.words for piece in self.pieces)
        self.unused = [name for name in outputs if all(piece.output != name for piece in self.pieces)]
        self.words = list(dict.fromkeys(self._describe()))

    def _describe(self) -> Iterator[str]:
        fields = sorted((piece.field for piece in self.pieces), key=lambda field: field.numbers[0, 0])
        inner = list(dict.fromkeys(field.source for field in fields if field.source))
        if self._finish:
            where = f"at {some(inner, 1)}" if inner else "early"
            nodes = plural(len(self._finish.graph.nodes), "node")
            yield f"it stops {where}, so Parity ran the reference's last {nodes} on its outputs"
        elif (count := len({piece.output for piece in self.pieces})) != len(self._outputs):
            yield f"it gives the reference's values as {plural(count, 'output')}"
        yield from (field.convention.words for field in fields if field.convention.words)
        if any(field.objectness is not None for field in fields):
            yield "its scores are multiplied by the objectness"
        if any(field.summary == "class" and len(field.numbers) > 1 for field in fields):
            yield "it gives only the best class of each box"
        if any(field.summary == "label" for field in fields):
            yield "it gives only the best class, and no scores"
        if any(field.summary == "sum" for field in fields):
            yield "it adds the sum of each cell's scores"

    def __call__(self, outputs: Mapping[str, DeviceArray], slot: int, ignoring: str = "") -> dict[str, DeviceArray]:
        """`ignoring` is the role of a field whose convention is overlooked, as a faulty program might do."""

        def read(piece: Piece) -> DeviceArray:
            tensor, size = outputs[piece.output], piece.channels * piece.view.cells
            if (flat := tensor.reshape(-1)).shape[0] % size or flat.shape[0] <= slot * size:
                raise InputError(f"the output {piece.output} is {list(tensor.shape)}, unlike on the first input")
            table = piece.view(flat[slot * size : (slot + 1) * size])
            values = arrays.floats(table[piece.start : piece.start + piece.field.width])
            return values if piece.field.role == ignoring else piece.field.convention.read(values)

        with np.errstate(all="ignore"):
            pool = arrays.joined([source.make(read).reshape(-1) for source in self._sources])
        found = {name: pool[arrays.beside(pool, places)] for name, places in self._places.items()}
        found |= self._finish(found) if self._finish else {}
        return {name: found[name] for name in self._outputs}

    def comparable(self, wanted: Tensors, got: Tensors | None) -> Tensors:
        return self._losses.apply(wanted, got)


class _Losses:
    """The sources that do not give all of the reference's values back, placed in the reference's outputs."""

    def __init__(self, ending: Ending, sources: Sequence[_Source]) -> None:
        fields = {id(source.pieces[0]): source.pieces[0].field for source in sources}.values()
        whole = {int(field.numbers[0, 0]) for field in fields if field.summary != "best"}
        lossy = [field for field in fields if field.convention.lose or field.summary]
        self._fields = [field for field in lossy if field.summary != "best" or field.numbers[0, 0] not in whole]
        self._outputs = ending.outputs
        self._places = np.zeros(ending.count if self._fields else 0, np.intp)
        if self._fields:
            numbers = np.concatenate([ending.numbers[name].ravel() for name in self._outputs])
            self._places[numbers] = np.arange(len(numbers))

    def apply(self, wanted: Tensors, got: Tensors | None) -> Tensors:
        if not self._fields:
            return wanted
        flat, theirs = self._flat(wanted), self._flat(got) if got else None
        for field in self._fields:
            values = flat[places := self._places[field.numbers]]
            if field.objectness is not None:
                values = values * flat[self._places[field.objectness]]
                flat[self._places[field.objectness]] = 1
            if field.summary == "best":
                values = _best_only(values, None if theirs is None else theirs[places])
            if field.summary == "label":
                shares = values if field.lead == 1 else arrays.softmax(values)
                values = field.lead * np.sign(_best_only(shares, None if theirs is None else theirs[places], 4 * _TIE))
            flat[places] = (field.convention.lose or np.asarray)(values)
        ends = np.cumsum([wanted[name].size for name in self._outputs])[:-1]
        parts = zip(self._outputs, np.split(flat, ends), strict=True)
        return {name: part.reshape(wanted[name].shape) for name, part in parts}

    def _flat(self, outputs: Tensors) -> Array:
        return np.concatenate([outputs[name].ravel() for name in self._outputs], dtype=np.float32)


def _best_only(scores: Array, theirs: Array | None, tie: float = _TIE) -> Array:
    """Where two classes nearly tie, the one that `theirs` keeps."""
    cells, classes = np.arange(scores.shape[1]), scores.argmax(0)
    if theirs is not None:
        chosen = theirs.argmax(0)
        classes = np.where(scores[chosen, cells] >= (1 - tie) * scores[classes, cells], chosen, classes)
    kept = np.zeros_like(scores)
    kept[classes, cells] = scores[classes, cells]
    return kept
