"""Tencent's ncnn. Its blobs have no batch axis, so one is added to each."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.backends.base import Engine, LayerInfo, Source
from parity.backends.native import FileBackend, Reader, TranslatedEngine, loading, not_installed
from parity.core import cache
from parity.core.case import NcnnSettings, Precision
from parity.core.errors import InputError, ParityError, unknown
from parity.core.tensors import Array, ShapeRange, Tensors, TensorSpec
from parity.graph.session import session_threads
from parity.io.native import files, ncnn_param
from parity.io.native.ncnn_param import NcnnFile

if TYPE_CHECKING:
    from parity.graph.translate.builder import Translation


class Ncnn(FileBackend):
    name = "ncnn"

    @classmethod
    def reads(cls, path: Path) -> bool:
        return bool(ncnn_param.find(path))

    @classmethod
    def files(cls, path: Path) -> list[Path]:
        file = NcnnFile.read(path)
        return [file.param, file.weights]

    @classmethod
    def file_precision(cls, path: Path) -> Precision | None:
        return NcnnFile.read(path).precision

    @classmethod
    def file_settings(cls, path: Path) -> dict[str, Any]:
        file = NcnnFile.read(path)
        return files.settings_beside(file.param) | files.image_size(file.input_shape)

    def missing(self) -> str | None:
        return not_installed("ncnn", "ncnn", "ncnn")

    def describe(self) -> str:
        vulkan = self.case.ncnn.options.get("use_vulkan_compute")
        return f"ncnn {cache.version('ncnn')}, {'vulkan' if vulkan else 'cpu'}"

    def open(self, path: Path, source: Source) -> Engine:
        return NcnnEngine(NcnnFile.read(path), self.case.ncnn, source.input_ranges())


class NcnnEngine(TranslatedEngine):
    """Most files do not state their inputs' shapes, so it takes the `ranges` of the reference's."""

    def __init__(self, file: NcnnFile, settings: NcnnSettings, ranges: Sequence[ShapeRange]) -> None:
        import ncnn

        self._file, self._net = file, ncnn.Net()
        options = self._net.opt
        options.num_threads, options.openmp_blocktime = session_threads(), 0  # Or its threads spin between runs.
        for name, value in settings.options.items():
            if not isinstance(getattr(options, name, None), int):
                raise unknown("option under [ncnn]", name, (x for x in dir(options) if x.startswith("use_")))
            setattr(options, name, value)
        with loading(file.param, "ncnn"):
            if self._net.load_param(str(file.param)):
                raise ValueError("a layer is unknown or wrongly written:")
            if self._net.load_model(str(file.weights)):
                raise ValueError(f"{file.weights.name} is cut short, or is another model's:")
        names = [blob for layer in file.layers if layer.kind == "Input" for blob in layer.outputs]
        if len(names) != len(ranges):
            raise InputError(f"{file.param}: it takes {len(names)} inputs, and the reference {len(ranges)}")
        self._usual = [TensorSpec(name, "float32", (1, *one.opt[1:])) for name, one in zip(names, ranges, strict=True)]
        self.inputs = tuple(
            TensorSpec(
                name, "float32", (1, *(a if a == b else None for a, b in zip(x.min[1:], x.max[1:], strict=True)))
            )
            for name, x in zip(names, ranges, strict=True)
        )
        read = {blob for layer in file.layers for blob in layer.inputs}
        self._outputs = [blob for layer in file.layers for blob in layer.outputs if blob not in read]
        # FP16 storage is on by default, but of CPUs only those of Arm have kernels for it.
        half = options.use_fp16_storage and (options.use_vulkan_compute or ncnn.cpu_support_arm_asimdhp())
        self._floats: Precision = "fp16" if half else "bf16" if options.use_bf16_storage else "fp32"
        self.precision = file.precision if file.precision == "int8" or self._floats == "fp32" else self._floats
        if self._floats != "fp32":
            self._notes += (f"ncnn stores its tensors as {self._floats.upper()} here",)

    def _extractor(self, feeds: Tensors, keep_blobs: bool) -> Callable[[Hashable], Array]:
        import ncnn

        extractor = self._net.create_extractor()
        extractor.set_light_mode(not keep_blobs)
        for spec in self.inputs:
            array = np.ascontiguousarray(feeds[spec.name][0], np.float32)
            extractor.input(spec.name, ncnn.Mat(array).clone())

        def fetch(blob: Hashable) -> Array:
            failed, mat = extractor.extract(blob)
            if failed or mat.empty():
                shapes = ", ".join(str(list(array.shape)) for array in feeds.values())
                raise ParityError(f"{self._file.param}: ncnn cannot compute {blob} from an input of {shapes}")
            return np.array(mat)[None]

        return fetch

    def run(self, feeds: Tensors) -> Tensors:
        fetch = self._extractor(feeds, keep_blobs=False)
        return {name: fetch(name) for name in self._outputs}

    def _translate(self) -> "Translation":
        from parity.graph.translate.ncnn import translate

        fetch = self._extractor({spec.name: np.zeros(spec.sizes, np.float32) for spec in self._usual}, keep_blobs=True)
        shapes = {blob: fetch(blob).shape for layer in self._file.layers for blob in layer.outputs}
        return translate(self._file, shapes, self._usual, self._outputs)

    def _keys(self) -> Mapping[str, Hashable]:
        return {layer.name: layer.outputs[0] for layer in self._file.layers if layer.inputs and layer.kind != "Split"}

    def _reader(self, keys: Sequence[Hashable]) -> Reader:
        def read(feeds: Tensors) -> tuple[Tensors, Callable[[Hashable], Array]]:
            fetch = self._extractor(feeds, keep_blobs=True)
            return {name: fetch(name) for name in self._outputs}, fetch

        return read

    def layer_info(self) -> dict[str, LayerInfo]:
        return self._stated_info({layer.name: layer.quantised for layer in self._file.layers}, self._floats)


BACKEND = Ncnn
