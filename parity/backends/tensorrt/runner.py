"""Running a serialised engine on torch's GPU memory."""

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from parity.backends.tensorrt import library
from parity.backends.tensorrt.layers import FusedLayer, read_layers
from parity.core import cache
from parity.core.errors import InputError, ParityError, UnsupportedError
from parity.core.tensors import DeviceArray, ShapeRange, TensorSpec
from parity.graph.replay.numbers import as_tensor

TYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


class LoadError(UnsupportedError):
    """TensorRT refused an engine. `reason` is what it logged."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)  # From a child process it is made again, out of this argument alone.
        self.reason = reason


class Runner:
    """An engine and its context. Each call's outputs are valid until the next call; hold `lock` to read them.

    `specialise` has TensorRT-RTX compile kernels for each new shape before running it; otherwise it keeps its general
    ones. Its default, a swap in the background, would make two runs on one input differ. Unless `cached`, it
    compiles them afresh.
    """

    context: Any

    def __init__(self, plan: bytes, *, trust: bool = False, specialise: bool = True, cached: bool = True) -> None:
        trt, self.lock, self._cached = library.load(), threading.RLock(), cached
        self._runtime = trt.Runtime(library.logger())
        if trust:
            self._runtime.engine_host_code_allowed = True
        with library.listening(True) as log, library.quiet():
            self.engine = self._runtime.deserialize_cuda_engine(plan)
            self.context = None if self.engine is None else self._create_context(plan, specialise)
        if self.context is None:
            raise LoadError(f"{library.product()} cannot load the engine: {log.reason()}", log.reason())
        self.for_another_gpu = any("different models of devices" in message for message in log.messages)
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self._types = {name: self._torch_type(name) for name in names}
        is_input = {name: self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT for name in names}
        self.inputs = tuple(self._spec(name) for name in names if is_input[name])
        self.outputs = tuple(self._spec(name) for name in names if not is_input[name])
        self.ranges = {spec.name: self._range(spec) for spec in self.inputs}
        self._stream = torch.cuda.Stream()  # On the default stream TensorRT synchronises the whole device.
        self._shapes: list[tuple[int, ...]] | None = None
        self._buffers: dict[str, torch.Tensor] = {}
        self._allocator = _allocator()

    def __del__(self) -> None:
        self.context = None  # It points into the engine and the kernel cache, so it must go before them.

    def _create_context(self, plan: bytes, specialise: bool) -> Any:
        strategies = getattr(library.load(), "DynamicShapesKernelSpecializationStrategy", None)
        if strategies is None:
            return self.engine.create_execution_context()
        self._config = config = self.engine.create_runtime_config()
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER if specialise else strategies.NONE
        if not self._cached:
            return self.engine.create_execution_context(config)
        self._kernels = kernels = config.create_runtime_cache()
        config.set_runtime_cache(kernels)
        made = []

        def compile_kernels() -> bytes:
            made.append(self.engine.create_execution_context(config))
            return b"" if made[0] is None else bytes(kernels.serialize())

        # TensorRT-RTX compiles its kernels with the context, which takes longer than the build.
        key = cache.digest(plan, specialise, torch.cuda.get_device_name(), library.product())
        stored = cache.blob("engine-kernels", key, compile_kernels)
        if made:
            return made[0]
        if stored:
            kernels.deserialize(stored)
        return self.engine.create_execution_context(config)

    def _torch_type(self, name: str) -> torch.dtype:
        kind, layout = self.engine.get_tensor_dtype(name).name, self.engine.get_tensor_format(name).name
        if kind not in TYPES or layout != "LINEAR" or self.engine.get_tensor_location(name).name != "DEVICE":
            raise UnsupportedError(f"the engine's tensor {name} ({kind}, {layout}) is not a plain array on the GPU")
        return TYPES[kind]

    def _spec(self, name: str) -> TensorSpec:
        shape = tuple(size if size >= 0 else None for size in self.engine.get_tensor_shape(name))
        return TensorSpec(name, str(self._types[name]).removeprefix("torch."), shape)

    def _range(self, spec: TensorSpec) -> ShapeRange:
        if None in spec.shape:
            return ShapeRange(*map(tuple, self.engine.get_tensor_profile_shape(spec.name, 0)))
        return ShapeRange(*[tuple(self.engine.get_tensor_shape(spec.name))] * 3)

    def __call__(self, feeds: Mapping[str, DeviceArray]) -> dict[str, torch.Tensor]:
        given = {spec.name: _upload(feeds[spec.name], self._types[spec.name]) for spec in self.inputs}
        for name, tensor in given.items():
            if tensor.shape[:1] == (1,) and (least := self.ranges[name].min[0]) > 1:  # One image, repeated to fill it.
                given[name] = tensor.repeat_interleave(least, 0)
        with self.lock, library.listening() as log:
            shapes = [tuple(tensor.shape) for tensor in given.values()]
            if shapes != self._shapes:
                self._shapes = None
                self._resize(dict(zip(given, shapes, strict=True)), log)
                self._shapes = shapes
            for name, tensor in given.items():
                self.context.set_tensor_address(name, tensor.data_ptr())
            self._stream.wait_stream(torch.cuda.current_stream())
            started = self.context.execute_async_v3(self._stream.cuda_stream)
            torch.cuda.current_stream().wait_stream(self._stream)
            if not started:
                raise ParityError(f"{library.product()} cannot run the engine: {log.reason()}")
            return {
                name: self._buffers[name] if name in self._buffers else self._allocator.tensor(name, self._types[name])
                for name in (spec.name for spec in self.outputs)
            }

    def _resize(self, shapes: dict[str, tuple[int, ...]], log: library.Log) -> None:
        for name, shape in shapes.items():
            if problem := self.ranges[name].excludes(shape):
                raise InputError(f"the engine's input {name}: {problem}")
            self.context.set_input_shape(name, shape)
        self._buffers = {}
        for spec in self.outputs:
            dims = self.context.get_tensor_shape(spec.name)
            if log.errors:
                raise ParityError(f"{library.product()} cannot run the engine at {[*shapes.values()]}: {log.reason()}")
            shape = tuple(dims)
            if min(shape, default=0) < 0:
                self.context.set_output_allocator(spec.name, self._allocator)
            else:
                self._buffers[spec.name] = buffer = torch.empty(shape, dtype=self._types[spec.name], device="cuda")
                self.context.set_tensor_address(spec.name, buffer.data_ptr())

    @cached_property
    def layers(self) -> list[FusedLayer]:
        inspector, as_json = self.engine.create_engine_inspector(), library.load().LayerInformationFormat.JSON
        with self.lock:
            if any(None in spec.shape for spec in self.inputs):  # Its formats are known only at a given shape.
                for name, shapes in self.ranges.items():
                    self.context.set_input_shape(name, shapes.opt)
                self._shapes, inspector.execution_context = None, self.context
            return read_layers(inspector.get_engine_information(as_json))


def targets_other_gpus(plan: bytes) -> bool:
    """What the engine's header says, where TensorRT can read it apart, as TensorRT-RTX can."""
    trt = library.load()
    runtime = trt.Runtime(library.logger())
    if not hasattr(runtime, "get_engine_validity"):
        return False
    with library.listening() as log:
        _, diagnostics = runtime.get_engine_validity(plan[: runtime.engine_header_size])
    # Built on a card that TensorRT-RTX does not list, an engine names no target, and so none that differs.
    named = not any(message.endswith("capabilities: None") for message in log.messages)
    return named and bool(diagnostics & int(trt.EngineInvalidityDiagnostics.UNSUPPORTED_CC))


def _upload(array: DeviceArray, dtype: torch.dtype) -> torch.Tensor:
    return (array if isinstance(array, torch.Tensor) else as_tensor(array)).to("cuda", dtype).contiguous()


def _allocator() -> Any:
    """Memory for outputs whose shape depends on the data, as after NonMaxSuppression."""
    base = library.load().IOutputAllocator

    class Allocator(base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            self.memory: dict[str, torch.Tensor] = {}
            self.shapes: dict[str, torch.Size] = {}

        def reallocate_output(self, name: str, memory: Any, size: int, alignment: int, stream: Any = None) -> int:
            if name not in self.memory or len(self.memory[name]) < size:
                self.memory[name] = torch.empty(max(size, 8), dtype=torch.uint8, device="cuda")
            return self.memory[name].data_ptr()

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = torch.Size(tuple(shape))

        def tensor(self, name: str, dtype: torch.dtype) -> torch.Tensor:
            shape = self.shapes[name]
            return self.memory[name][: shape.numel() * dtype.itemsize].view(dtype).view(shape)

    return Allocator()
