"""Outputs that are the reference's own, under any names, in any order and in any layout that their shapes declare."""

import re
from collections.abc import Mapping

import numpy as np

from parity.core.errors import InputError
from parity.core.tensors import Array, DeviceArray, Tensors, TensorSpec
from parity.core.words import shapes_text
from parity.models.adapter.arrays import laid_out, mismatch
from parity.models.adapter.reading import Reading

_BY_PLACE = re.compile(r"output_?\d+")
"""Such a name gives only the output's place, which changes if another is left out."""

_ALIKE = 0.5


class Named(Reading):
    """`sources` gives the deployment's name for each of `specs` that it has. Without them, each call pairs by shape."""

    plain = True

    def __init__(self, specs: tuple[TensorSpec, ...], what: str, sources: dict[str, str] | None = None) -> None:
        self._specs, self._what, self.sources = specs, what, sources
        self.missing = [spec.name for spec in specs if sources and spec.name not in sources]
        self.plain = not self.missing

    def __call__(self, outputs: Mapping[str, DeviceArray], slot: int) -> dict[str, DeviceArray]:
        sources, found = self.sources or pair_outputs(self._specs, outputs), {}
        for spec in (spec for spec in self._specs if spec.name not in self.missing):
            tensor = outputs.get(sources.get(spec.name, ""))
            if tensor is not None and spec.shape[:1] == (1,) and (slot or tensor.ndim == len(spec.shape)):
                tensor = tensor[slot : slot + 1]
            if tensor is None or (view := _as(spec, tensor)) is None:
                raise unlike(self._what, outputs, self._specs)
            found[spec.name] = view
        return found

    def require_batch(self, outputs: Tensors, slots: int) -> None:
        """Rows that belong to no slot would never be compared."""
        for spec in self._specs:
            name = (self.sources or {}).get(spec.name, "")
            batched = name and spec.shape[:1] == (1,) and outputs[name].ndim == len(spec.shape)
            if batched and len(outputs[name]) != slots:
                raise InputError(f"{self._what} outputs {list(outputs[name].shape)} as {name}, for a batch of {slots}")

    def comparable(self, wanted: Tensors, got: Tensors | None) -> Tensors:
        return {name: array for name, array in wanted.items() if name not in self.missing} if self.missing else wanted


def unlike(what: str, outputs: Mapping[str, DeviceArray], specs: tuple[TensorSpec, ...]) -> InputError:
    return InputError(f"{what} outputs {shapes_text(outputs.values())}, but the reference outputs {shapes_text(specs)}")


def _as(spec: TensorSpec, tensor: DeviceArray) -> DeviceArray | None:
    return tensor if spec.accepts(tuple(tensor.shape)) else laid_out(tensor, spec.sizes)


def pair_outputs(
    specs: tuple[TensorSpec, ...], outputs: Mapping[str, DeviceArray], wanted: Tensors | None = None
) -> dict[str, str]:
    """The deployment's name for each of `specs` that it has: by name, then by the values in `wanted`, then by place.

    A shared name is a promise, so two outputs that hold each other's values stay a fault.
    """
    fitting = {spec.name: [name for name in outputs if _as(spec, outputs[name]) is not None] for spec in specs}
    all_there = all(name in fitting[name] for name in fitting)
    paired = {name: name for name in fitting if name in fitting[name] and (all_there or not _BY_PLACE.fullmatch(name))}
    errors = {
        (spec.name, name): _error(wanted[spec.name], _as(spec, outputs[name]))
        for spec in specs
        for name in fitting[spec.name]
        if wanted and spec.name not in paired
    }
    alike = sorted((pair for pair in errors if errors[pair] < _ALIKE), key=errors.__getitem__)
    by_place = [(ours, theirs) for ours in fitting for theirs in fitting[ours]]
    for ours, theirs in (*alike, *by_place):
        if ours not in paired and theirs not in paired.values():
            paired[ours] = theirs
    return {name: paired[name] for name in fitting if name in paired}


def _error(wanted: Array, got: DeviceArray) -> float:
    return mismatch(wanted, got) if wanted.shape == got.shape else 1.0


def read_named(
    specs: tuple[TensorSpec, ...], outputs: Tensors, wanted: Tensors, what: str, by_value: bool = True
) -> Named | None:
    """The outputs that both sides have, if there are any."""
    if not (sources := pair_outputs(specs, outputs, wanted if by_value else None)):
        return None
    reading = Named(specs, what, sources)
    reading.error = float(np.mean([_error(wanted[name], got) for name, got in reading(outputs, 0).items()]))
    reading.unused = [name for name in outputs if name not in sources.values()]
    if not reading.missing and sources != pair_outputs(specs, outputs):
        reading.words = ["its outputs come in another order, and were paired by their values"]
    return reading
