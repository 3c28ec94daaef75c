"""Compiling CUDA C with NVRTC, and launching it on torch's current stream."""

import ctypes
import re
import struct
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from cuda.bindings import driver, nvrtc

from parity.core import cache as store
from parity.core.errors import InputError, ParityError, one_line
from parity.core.tensors import DeviceArray
from parity.graph.replay.numbers import as_tensor

KERNELS = Path(__file__).with_name("kernels")
DEVICE = "cuda"

Dimensions: TypeAlias = tuple[int, int, int]
Argument: TypeAlias = torch.Tensor | int | float | bytes
"""A tensor is passed as its address, an int as any integer type, a float as `float`, and bytes as a struct."""


def compile_file(path: Path, arch: str, ending: str = "") -> bytes:
    """The cubin of a source file with `ending` appended, for an architecture such as `sm_90`. Needs no GPU."""
    ours = path.parent == KERNELS

    def build() -> bytes:
        from cuda.core import Program, ProgramOptions
        from cuda.pathfinder import find_nvidia_header_directory

        folders = [str(path.parent), str(KERNELS / "standard"), *filter(None, [find_nvidia_header_directory("cudart")])]
        # Our kernels round each operation as NumPy does, and write `fmaf` where they want a fused one.
        options = ProgramOptions(
            name=path.name, arch=arch, std="c++17", include_path=folders, lineinfo=True, fma=not ours
        )
        source = f"{path.read_text('utf-8-sig', 'replace')}\n{ending}"
        try:
            return bytes(Program(source, "c++", options).compile("cubin").code)
        except Exception as error:  # cuda.core does not export the type of its compile errors.
            first = re.search(r".*\(\d+\): (catastrophic )?error.*", str(error))
            raise InputError(f"{path}: does not compile: {first[0] if first else one_line(error)}") from error

    if not ours:  # Its headers may lie anywhere, so no key would be sure to change with them.
        return build()
    key = store.digest(path, *sorted(KERNELS.glob("*.cuh")), arch, ending, nvrtc.nvrtcVersion(), store.code(__name__))
    return store.blob("nvrtc", key, build)


def architecture() -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def synchronize() -> None:
    torch.cuda.synchronize()


class Module:
    """A source file's kernels, compiled for each device when first launched there."""

    def __init__(self, path: Path, cubin: bytes | None = None) -> None:
        self.path, self._cubin = path, cubin
        self._loaded: dict[int, Any] = {}
        self._functions: dict[tuple[int, str], Any] = {}

    def launch(self, name: str, grid: Dimensions, block: Dimensions, arguments: int) -> None:
        """`arguments` is the address of an array of pointers to the kernel's arguments."""
        device = torch.cuda.current_device()
        function = self._functions.get((device, name)) or self._load(device, name)
        # The public `current_stream()` builds an object, which takes longer than the launch itself.
        stream = torch._C._cuda_getCurrentRawStream(device)
        result = driver.cuLaunchKernel(function, *grid, *block, 0, stream, arguments, 0)
        if result[0] == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
            synchronize()  # A new thread has no context until its first call of the CUDA runtime.
            result = driver.cuLaunchKernel(function, *grid, *block, 0, stream, arguments, 0)
        self._checked(name, result)

    def _load(self, device: int, name: str) -> Any:
        synchronize()
        if device not in self._loaded:
            cubin = self._cubin or compile_file(self.path, architecture())
            (self._loaded[device],) = self._checked(name, driver.cuModuleLoadData(cubin))
        (function,) = self._checked(name, driver.cuModuleGetFunction(self._loaded[device], name.encode()))
        self._functions[device, name] = function
        return function

    def _checked(self, name: str, result: tuple[Any, ...]) -> tuple[Any, ...]:
        if result[0]:
            raise ParityError(f"{self.path.name}: the kernel {name} cannot run: {result[0].name}")
        return result[1:]


class Kernel(threading.local):
    """An entry point, to be called with the same kinds of argument each time. Each thread has its own buffer."""

    def __init__(self, module: Module, name: str) -> None:
        self._module, self._name = module, name
        self._layout: struct.Struct | None = None

    def __call__(self, grid: Dimensions, block: Dimensions, *arguments: Argument) -> None:
        if 0 in grid:
            return
        layout = self._layout or self._lay_out(arguments)
        layout.pack_into(self._values, 0, *[a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments])
        self._module.launch(self._name, grid, block, ctypes.addressof(self._pointers))

    def _lay_out(self, arguments: Sequence[Argument]) -> struct.Struct:
        """Slots of eight bytes. Little-endian, so an `int` parameter reads the low half of its slot."""
        codes = [
            "f4x" if isinstance(a, float) else f"{blocks(len(a), 8) * 8}s" if isinstance(a, bytes) else "q"
            for a in arguments
        ]
        offsets = [struct.calcsize("<" + "".join(codes[:index])) for index in range(len(codes))]
        self._layout = struct.Struct("<" + "".join(codes))
        self._values = ctypes.create_string_buffer(self._layout.size)
        self._pointers = (ctypes.c_void_p * len(codes))(*(ctypes.addressof(self._values) + at for at in offsets))
        return self._layout


@cache
def kernel(file: str, name: str) -> Kernel:
    """One of our own, from `kernels/`."""
    return Kernel(_module(file), name)


@cache
def _module(file: str) -> Module:
    return Module(KERNELS / file)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def pinned(size: int) -> torch.Tensor:
    """Page-locked host bytes. Torch reuses them only once the copies that read them are done."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=DEVICE == "cuda")


def to_device(tensor: DeviceArray, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A contiguous tensor on the GPU: the same one, if it is that already."""
    return (tensor if isinstance(tensor, torch.Tensor) else as_tensor(tensor)).to(DEVICE, dtype).contiguous()


def table(values: np.ndarray) -> torch.Tensor:
    """A small array's bytes on the GPU, sent without waiting for the stream."""
    staging = pinned(values.nbytes)
    staging.numpy()[:] = values.reshape(-1).view(np.uint8)
    return staging.to(DEVICE, non_blocking=True)
