"""LiteRT, formerly TensorFlow Lite."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.backends.base import Engine, LayerInfo, Source
from parity.backends.native import FileBackend, Reader, TranslatedEngine, loading, not_installed, running
from parity.core import cache
from parity.core.case import LiteRtSettings, Precision
from parity.core.tensors import Array, Tensors, TensorSpec
from parity.graph.session import session_threads
from parity.io.native import files, tflite
from parity.io.native.tflite import Tensor, TfliteFile

if TYPE_CHECKING:
    from parity.graph.translate.builder import Translation


def _missing() -> str | None:
    return not_installed("ai_edge_litert", "LiteRT", "litert")


class LiteRt(FileBackend):
    name = "litert"

    @classmethod
    def reads(cls, path: Path) -> bool:
        return bool(tflite.find(path))

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        return tflite.find(path)

    @classmethod
    def file_precision(cls, path: Path) -> Precision | None:
        return None if _missing() else TfliteFile.read(path).precision

    @classmethod
    def file_settings(cls, path: Path) -> dict[str, Any]:
        if _missing():
            return {}
        file = TfliteFile.read(path)
        stated = files.settings_inside(file.path) or files.settings_beside(file.path)
        return stated | files.image_size(file.inputs[0].signature)

    def missing(self) -> str | None:
        return _missing()

    def describe(self) -> str:
        return (
            f"LiteRT {cache.version('ai-edge-litert')}, {'XNNPACK' if self.case.litert.xnnpack else 'built-in kernels'}"
        )

    def open(self, path: Path, source: Source) -> Engine:
        return LiteRtEngine(TfliteFile.read(path), self.case.litert)


class LiteRtEngine(TranslatedEngine):
    def __init__(self, file: TfliteFile, settings: LiteRtSettings) -> None:
        self._file, self._xnnpack, self.precision = file, settings.xnnpack, file.precision
        self.inputs = tuple(
            TensorSpec(one.name, one.dtype if one.scale is None else "float32", one.signature) for one in file.inputs
        )
        names = [tensor.name for tensor in file.outputs]
        self._outputs = {x.name if names.count(x.name) == 1 else f"{x.name}_{i}": x for i, x in enumerate(file.outputs)}
        self._interpreter = self._open(settings.xnnpack)

    def _open(self, xnnpack: bool, keep_tensors: bool = False) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with loading(self._file.path, "LiteRT"):
            interpreter = Interpreter(
                str(self._file.path),
                num_threads=session_threads(),
                experimental_op_resolver_type=kernels,
                experimental_preserve_all_tensors=keep_tensors,
            )
            interpreter.allocate_tensors()
        return interpreter

    def _invoke(self, interpreter: Any, feeds: Tensors) -> Tensors:
        with running("LiteRT"):
            given = {tensor.index: _codes(feeds[tensor.name], tensor) for tensor in self._file.inputs}
            if any(interpreter.tensor(index)().shape != array.shape for index, array in given.items()):
                for index, array in given.items():
                    interpreter.resize_tensor_input(index, array.shape)
                interpreter.allocate_tensors()
            for index, array in given.items():
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return {name: _real(interpreter, tensor) for name, tensor in self._outputs.items()}

    def run(self, feeds: Tensors) -> Tensors:
        return self._invoke(self._interpreter, feeds)

    def _translate(self) -> "Translation":
        from parity.graph.translate.litert import translate

        inputs = [TensorSpec(x.name, x.dtype, one.shape) for x, one in zip(self.inputs, self._file.inputs, strict=True)]
        return translate(self._file, inputs, list(self._outputs))

    @cached_property
    def _made(self) -> dict[Hashable, Tensor]:
        return {tensor.index: tensor for operator in self._file.operators for tensor in operator.outputs}

    def _keys(self) -> Mapping[str, Hashable]:
        return {one.name: one.outputs[0].index for one in self._file.operators if one.outputs}

    def _reader(self, keys: Sequence[Hashable]) -> Reader:
        interpreter = self._open(xnnpack=False, keep_tensors=True)
        note = "layers are read from LiteRT's built-in kernels, since XNNPACK shows none; the verdict is on XNNPACK"
        self._notes += (note,) if self._xnnpack and note not in self._notes else ()
        tensors = self._made | {tensor.index: tensor for tensor in self._file.inputs}
        return lambda feeds: (self._invoke(interpreter, feeds), lambda key: _real(interpreter, tensors[key]))

    def layer_info(self) -> dict[str, LayerInfo]:
        """FP16 weights are widened as they are loaded."""
        integer = {one.name: any(x and x.scale is not None for x in one.inputs) for one in self._file.operators}
        return self._stated_info(integer, "fp32")


def _codes(values: Array, tensor: Tensor) -> Array:
    if tensor.scale is None or tensor.zero is None:
        return values
    limits = np.iinfo(tensor.dtype)
    return (np.rint(values / tensor.scale[0]) + int(tensor.zero[0])).clip(limits.min, limits.max).astype(tensor.dtype)


def _real(interpreter: Any, tensor: Tensor) -> Array:
    values: Array = interpreter.get_tensor(tensor.index)
    if tensor.scale is None or tensor.zero is None:
        return values
    return (values.astype(np.float32) - np.float32(tensor.zero[0])) * tensor.scale[0]


BACKEND = LiteRt
