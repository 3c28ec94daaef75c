"""Finding which of the reference's tensors a deployment's outputs are made of."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from parity.core.tensors import Array, Tensors
from parity.graph.fingerprints import first_slot
from parity.models.adapter.arrays import finite, laid_out
from parity.models.adapter.assembly import Assembly, Piece, known_from
from parity.models.adapter.fields import Field, Fields, buffer_views

_MOST_PIECES = 6
"""In one output."""

_PIECE_COST, _CONVENTION_COST = 0.1, 0.02
"""Of two readings that fit about as well, the simpler one wins."""

_RELATED = 0.6
"""An output with a larger error is read only if the result cannot do without it."""


@dataclass(frozen=True)
class _Tiling:
    cost: float
    pieces: tuple[Piece, ...] = ()


_NONE = _Tiling(math.inf)


def cover(fields: Fields, outputs: Tensors, slots: int) -> Assembly | None:
    """The reading of `outputs`, a batch of one sample in `slots` slots, that is nearest to the reference."""
    search = _Search(fields, outputs, slots)
    # Beside all the scores, a further channel is their sum. Only without them is it the best score or its class.
    whole = [
        field for field in fields.all if field.summary not in ("best", "class", "label") or len(field.numbers) == 1
    ]
    for allowed in (whole, fields.all)[: 1 + (len(whole) < len(fields.all))]:
        if complete := list(filter(search.are_enough, _alike_on_all_levels(search, allowed, fields.levels))):
            best = min(complete, key=lambda pieces: sum(piece.error for piece in pieces))
            return Assembly(fields.ending, best, list(outputs))
    return None


def _alike_on_all_levels(search: "_Search", fields: Sequence[Field], levels: set[int]) -> list[list[Piece]]:
    """A reading in the manner of each level. Levels that differ, as by a lost sigmoid, are a fault."""
    found, kinds = search.pieces(fields), defaultdict(set)
    for piece in (piece for piece in found if piece.field.cells in levels):
        kinds[piece.field.cells].add(piece.field.kind)
    if len(manners := dict.fromkeys(map(frozenset, kinds.values()))) < 2:
        return [found]
    return [search.pieces([f for f in fields if f.cells not in levels or f.kind in manner]) for manner in manners]


class _Search:
    def __init__(self, fields: Fields, outputs: Tensors, slots: int) -> None:
        self._ending = fields.ending
        self._tables = {
            name: [(view, finite(view(one))) for view in buffer_views(one.shape, fields.counts)]
            for name, array in outputs.items()
            if (one := first_slot(array, slots)).size
        }
        self._shaped_as = {
            name: place
            for place, own in enumerate(self._ending.outputs)
            for name, array in outputs.items()
            if laid_out(array, self._ending.values[own].shape) is not None
        }
        """The outputs that have the shape of one of the reference's, with that one's place."""
        self._errors: dict[tuple[int, int, int], float] = {}

    def pieces(self, fields: Sequence[Field]) -> list[Piece]:
        """The outputs that fit best choose first."""
        found: list[Piece] = []
        for name in sorted(self._tables, key=lambda name: _worst(self._tile(name, fields))):
            taken = {_claim(piece.field) for piece in found}
            tiling = self._tile(name, [field for field in fields if _claim(field) not in taken])
            bounds = all(piece.field.summary == "sum" for piece in tiling.pieces)
            if _worst(tiling) < _RELATED or bounds or not self.are_enough(found):
                found += tiling.pieces
        return found

    def are_enough(self, pieces: Sequence[Piece]) -> bool:
        """Whether the reference's outputs follow from them."""
        return self._ending.cut(known_from(pieces, self._ending.count)) is not None

    def _tile(self, name: str, fields: Sequence[Field]) -> _Tiling:
        if name not in self._shaped_as:
            return self._tile_with(name, fields)
        # A file in the reference's own shape that lacks some of the last nodes is faulty, unless its head is all raw.
        final = self._tile_with(name, [field for field in fields if not field.source])
        raw = self._tile_with(name, [field for field in fields if field.raw]) if not self._shaped_as[name] else _NONE
        return min(final, raw, key=_worst)

    def _tile_with(self, name: str, fields: Sequence[Field]) -> _Tiling:
        best = _NONE
        for view, table in self._tables[name]:
            fitting = [field for field in fields if field.cells == view.cells and (not field.alone or len(table) == 2)]
            widths = frozenset(field.width for field in fitting)
            reached: dict[int, list[_Tiling]] = defaultdict(list, {0: [_Tiling(0.0)]})
            while reached and (start := min(reached)) < len(table):
                before = min(reached.pop(start), key=lambda tiling: tiling.cost)
                taken, left = {_claim(piece.field) for piece in before.pieces}, _MOST_PIECES - len(before.pieces) - 1
                for field in (field for field in fitting if _claim(field) not in taken):
                    if _fills(len(table) - start - field.width, widths, left):
                        error = self._error(table, start, field)
                        cost = before.cost + error + _PIECE_COST + _CONVENTION_COST * any(field.kind[1:])
                        piece = Piece(name, view, len(table), start, field, error)
                        reached[start + field.width].append(_Tiling(cost, (*before.pieces, piece)))
            best = min([best, *reached.get(len(table), ())], key=lambda tiling: tiling.cost)
        return best

    def _error(self, table: Array, start: int, field: Field) -> float:
        if (key := (id(table), start, id(field))) not in self._errors:
            self._errors[key] = field.error(table[start : start + field.width])
        return self._errors[key]


def _worst(tiling: _Tiling) -> float:
    return max((piece.error for piece in tiling.pieces), default=math.inf)


def _claim(field: Field) -> tuple[object, ...]:
    """Two pieces do not hold the same quantity."""
    return int(field.numbers[0, 0]), field.numbers.shape, field.summary.replace("product", "")


@cache
def _fills(channels: int, widths: frozenset[int], pieces: int) -> bool:
    return channels == 0 or (channels > 0 < pieces and any(_fills(channels - w, widths, pieces - 1) for w in widths))
