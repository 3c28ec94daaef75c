"""Giving a deployment its inputs: under its names, in its types and layout, less the preprocessing that it holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from parity.core.case import PreprocessSettings
from parity.core.errors import InputError, ParityError
from parity.core.tensors import Array, Tensors, TensorSpec, first
from parity.graph.constants import changes_only_precision
from parity.graph.model import Graph
from parity.graph.session import Session
from parity.graph.tail import MOVES, front_of
from parity.models.adapter.arrays import laid_out, mismatch

_SAME_INPUT = 0.03


@dataclass(frozen=True)
class Feeding:
    specs: tuple[TensorSpec, ...]
    settings: PreprocessSettings
    top: Literal[1, 255] | None = None
    """The value of a white pixel, if it takes pixels and normalises them itself."""
    swapped: bool = False
    """It takes the colour channels in the other order, and swaps them itself."""

    @property
    def words(self) -> list[str]:
        order = "BGR" if self.settings.channels == "rgb" else "RGB"
        found = [f"it takes pixels from 0 to {self.top} and normalises them itself"] if self.top else []
        return found + [f"it takes {order} and swaps the channels itself"] * self.swapped

    def batch(self, example: Tensors) -> int | None:
        """The fixed batch; `None` where it is dynamic, and 1 where there is no batch axis."""
        pairs = list(zip(self.specs, self._arrays(example), strict=True))
        batched = [spec for spec, array in pairs if array.shape[:1] == (1,) and len(spec.shape) in (0, array.ndim)]
        if not batched or len(batched) < len(pairs):
            return 1
        return next((spec.shape[0] for spec in batched if spec.shape and spec.shape[0]), None)

    def __call__(self, feeds: Sequence[Tensors]) -> Tensors:
        slots = zip(*map(self._arrays, feeds), strict=True)
        return {spec.name: self._fit(spec, arrays) for spec, arrays in zip(self.specs, slots, strict=True)}

    def _arrays(self, feeds: Tensors) -> list[Array]:
        if feeds.keys() >= {spec.name for spec in self.specs}:
            return [feeds[spec.name] for spec in self.specs]
        if len(feeds) != len(self.specs):
            names = ", ".join(spec.name for spec in self.specs)
            raise InputError(f"the deployment takes {len(self.specs)} inputs ({names}), the reference {len(feeds)}")
        return list(feeds.values())

    def _fit(self, spec: TensorSpec, slots: Sequence[Array]) -> Array:
        array = slots[0]
        if array.shape[:1] == (1,) and len(spec.shape) == array.ndim:
            slots = [*slots, *[slots[-1]] * ((spec.shape[0] or 0) - len(slots))]
        array = np.concatenate(slots) if len(slots) > 1 else array
        if array.dtype.kind == "f" and array.ndim == 4:
            array = self._unprocessed(array, spec.dtype)
        layouts = [array, *(array.transpose(order) for order in ((0, 2, 3, 1), (0, 3, 1, 2)) if array.ndim == 4)]
        if array.shape[:1] == (1,) and len(spec.shape) == array.ndim - 1:
            layouts = [layout[0] for layout in layouts]
        fitting = next((layout for layout in layouts if not spec.shape or spec.accepts(layout.shape)), None)
        if fitting is None:
            wanted = ["?" if size is None else size for size in spec.shape]
            raise InputError(
                f"the deployment's input {spec.name} is {wanted}, but it would get {list(array.shape)}; check --imgsz"
            )
        return np.ascontiguousarray(fitting, spec.dtype) if fitting.ndim else np.asarray(fitting, spec.dtype)

    def _unprocessed(self, array: Array, dtype: str) -> Array:
        settings, planar = self.settings, self.settings.layout == "nchw"
        if top := 255 if dtype == "uint8" else self.top:
            mean, std = self._mean_and_std()
            array = (array * std + mean) * np.float32(settings.divisor * top / 255)
            array = np.rint(array).clip(0, 255) if dtype == "uint8" else array
        return np.flip(array, 1 if planar else 3) if self.swapped else array

    def processed(self, array: Array) -> Array:
        """What the deployment makes of an image that it is given, in the reference's layout."""
        settings, planar = self.settings, self.settings.layout == "nchw"
        array = np.flip(array, 1 if planar else 3) if self.swapped else array
        if self.top and array.dtype.kind == "f":
            mean, std = self._mean_and_std()
            array = (array / np.float32(settings.divisor * self.top / 255) - mean) / std
        return np.ascontiguousarray(array)

    def _mean_and_std(self) -> tuple[Array, Array]:
        shape = (3, 1, 1) if self.settings.layout == "nchw" else (3,)
        mean, std = np.array([self.settings.mean, self.settings.std], np.float32).reshape(2, *shape)
        return mean, std

    def rivals(self, graph: Graph | None, feeds: Tensors) -> Iterator["Feeding"]:
        """The ways to feed it an image that are worth a run, the likeliest first.

        Nodes before a graph's first layer settle it, whatever faults come later. A scale may also be folded into that
        layer, but weights whose colours are swapped are a fault.
        """
        normalised = self.settings.mean != (0, 0, 0) or self.settings.std != (1, 1, 1)
        tops: list[Literal[1, 255] | None] = [None]
        if self.specs[0].dtype != "uint8":
            tops += [top for top in (255, 1) if normalised or self.settings.divisor * top != 255]
        every = [replace(self, top=top, swapped=swapped) for swapped in (False, True) for top in tops]
        if graph is None or (front := front_of(graph)) is None:
            yield from every
            return
        ops = {node.op_type for node in front[1] if not changes_only_precision(node)} - {"Transpose"}
        errors = _errors_at(graph.computing(front[:1]), every, feeds) if ops else [1.0]
        if min(errors) < _SAME_INPUT and (best := every[errors.index(min(errors))]) != self:
            yield best
        else:
            yield from (feeding for feeding in every if not feeding.swapped or ops & MOVES)


def _errors_at(front: Graph, feedings: list[Feeding], feeds: Tensors) -> list[float]:
    """How far what the first layer gets is from the reference's input, for each way of feeding."""
    wanted = first(feeds)
    try:
        session = Session(front, literal=True)
        seen = [laid_out(first(session.run(feeding([feeds]))), wanted.shape) for feeding in feedings]
    except ParityError:  # Such as a runtime's own operator.
        return [1.0]
    return [1.0 if array is None else mismatch(wanted, array) for array in seen]
