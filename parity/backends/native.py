"""What the runtimes that bring their own file format have in common."""

import os
import re
import sys
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from parity.backends.base import Backend, Engine, LayerInfo, Probe, Source, Stream
from parity.core.case import Precision
from parity.core.errors import InputError, ParityError, UnsupportedError, one_line
from parity.core.tensors import Array, StageFunction, Tensors, TensorSpec
from parity.graph.model import Graph
from parity.stages.base import Stage

if TYPE_CHECKING:
    from parity.graph.translate.builder import Translation

Reader: TypeAlias = Callable[[Tensors], tuple[Tensors, Callable[[Hashable], Array]]]
"""Runs the model. Gives its outputs, and a function from a key to a fresh array of that tensor's real values."""

_SOURCE_LINES = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:|^INFO: .*$", re.MULTILINE)


def not_installed(module: str, product: str, extra: str) -> str | None:
    return None if find_spec(module) else f"{product} is not installed; run python -m parity.install {extra}"


def own_words(text: object) -> str:
    """A runtime's message on one line, without the places in its source."""
    return " ".join(_SOURCE_LINES.sub("", str(text)).split())[:400]


@contextmanager
def loading(path: Path | str, product: str) -> Iterator[None]:
    """Turns a runtime's refusal, and what its native code prints, into one line."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as printed:
        screen = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            yield
        except (RuntimeError, ValueError, MemoryError) as error:
            printed.seek(0)
            reason = own_words("\n".join([str(error), printed.read(4096).decode(errors="replace")]))
            raise InputError(f"{path}: {product} cannot load it: {reason}") from error
        finally:
            os.dup2(screen, 2)
            os.close(screen)


@contextmanager
def running(product: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ParityError(f"{product} cannot run the model: {own_words(error)}") from error


class FileBackend(Backend):
    """A runtime that runs its own files, and nothing that Parity could build."""

    precisions = ("fp32", "fp16", "int8")
    runs_onnx = by_default = False

    def default_precisions(self) -> tuple[Precision, ...]:
        return ("fp32",)

    def engine(self, source: Source, precision: Precision) -> Engine:
        if source.native_file is None:
            raise UnsupportedError(f"{self.name} runs only its own files: give one, as in `parity run best.pt FILE`")
        return self.open(source.native_file, source)

    @abstractmethod
    def open(self, path: Path, source: Source) -> Engine: ...

    def stage(self, stage: Stage) -> StageFunction:
        raise UnsupportedError(f"{self.name} runs only the network")


def usual_inputs(specs: Sequence[TensorSpec], source: Source) -> tuple[TensorSpec, ...]:
    """`specs` with each dynamic dimension at the size that the reference's inputs mostly have."""
    if all(None not in spec.shape for spec in specs):
        return tuple(specs)
    fixed = []
    for spec, shapes in zip(specs, source.input_ranges(), strict=True):
        usual = shapes.opt
        layouts = [usual, *([(usual[0], *usual[2:], usual[1])] if len(usual) == 4 else [])]
        fixed.append(TensorSpec(spec.name, spec.dtype, next((x for x in layouts if spec.accepts(x)), spec.sizes)))
    return tuple(fixed)


class TranslatedEngine(Engine):
    """Its `graph` is a translation of the file, made when it is first asked for."""

    _notes: tuple[str, ...] = ()

    def _translate(self) -> "Translation | None":
        """`None` for an engine that was built from a graph, and keeps that graph's names."""
        return None

    @abstractmethod
    def _keys(self) -> Mapping[str, Hashable]:
        """The key of each tensor that the runtime can show, by the file's name for it, in running order."""

    @abstractmethod
    def _reader(self, keys: Sequence[Hashable]) -> Reader: ...

    @cached_property
    def _translation(self) -> "Translation | None":
        try:
            return self._translate()
        except (UnsupportedError, LookupError, TypeError, ValueError, RuntimeError) as error:
            # The runtime has accepted the file, so a form that is unknown here must not cost the verdict.
            self._notes += (f"its weights and scales were not read: {one_line(error)}",)
            return None

    @cached_property
    def graph(self) -> Graph | None:  # type: ignore[override]
        return self._translation.graph if self._translation else None

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        return self._notes

    def _stated_info(self, layers: Mapping[str, bool], floats: Precision) -> dict[str, LayerInfo]:
        """Where the file fixes each kernel's type. `layers` tells which of its own are integer ones."""
        if translation := self._translation:
            layers = {name: name in translation.integer for name in translation.graph.by_name}
        return {name: LayerInfo("int8" if integer else floats) for name, integer in layers.items()}

    def layer_names(self) -> Sequence[str]:
        return () if self.graph else list(self._keys())

    def probe(self, tensors: Sequence[str]) -> Probe:
        stream = self.stream(tensors)
        return lambda feeds: {name: tensor for some in stream(feeds) for name, tensor in some.items()}

    def stream(self, tensors: Sequence[str]) -> Stream:
        shown, names = self._translation.shown if self._translation else None, set(tensors)
        keys = self._keys() if shown is None else {name: one.key for name, one in shown.items()}
        wanted = {name: key for name, key in keys.items() if name in names}
        read = self._reader(list(dict.fromkeys(wanted.values())))

        def stream(feeds: Tensors) -> Iterator[Tensors]:
            outputs, fetch = read(feeds)
            yield outputs
            for name, key in wanted.items():
                order = shown[name].order if shown else None
                yield {name: np.ascontiguousarray(fetch(key).transpose(order)) if order else fetch(key)}

        return stream
