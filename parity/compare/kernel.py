"""Runs the loops of `kernel_source` as cached machine code.

Importing Numba and loading from its cache takes longer than comparing a gigabyte. So Numba runs once, the object
code goes into Parity's own cache, and later processes load it with llvmlite alone.
"""

import contextlib
import ctypes
import math
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from parity.core.errors import ParityError
from parity.core.tensors import Array

_POINTER, _INTEGER, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
_SCAN = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, *[_INTEGER] * 4, _FLOAT, _FLOAT, _POINTER)
_PROTOTYPES = {  # Calls through these release the GIL.
    "scan": _SCAN,
    "scan_finite": _SCAN,
    "from_half": ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _INTEGER),
}
_LOADING = threading.Lock()


class Scan(NamedTuple):
    absolute_error: float
    squared_error: float
    reference_squares: float
    actual_squares: float
    products: float
    outside: float
    max_error: float
    reference_peak: float
    worst: float
    reference_nonfinite: float
    actual_nonfinite: float
    nonfinite: float
    """On either side. These elements are in no other figure."""


_FIGURES = len(Scan._fields)


def scan(
    reference: Array, actual: Array, offset: int, run: int, channels: int, rtol: float, atol: float
) -> tuple[Scan, Array]:
    """The figures of two C-contiguous, non-empty float32 arrays of one size, and the squared error by channel.

    The arrays begin `offset` elements into a tensor whose channel changes every `run` elements.
    """
    a, b = reference.ctypes.data, actual.ctypes.data
    for name in ("scan", "scan_finite"):
        out = np.zeros(_FIGURES + channels)
        _function(name)(a, b, reference.size, offset, run, channels, rtol, atol, out.ctypes.data)
        if math.isfinite(out[0]):
            break
    return Scan(*out[:_FIGURES].tolist()), out[_FIGURES:]


def as_float32(array: Array) -> Array:
    """C-contiguous float32 of the same shape: `array` itself if it is that already."""
    if array.dtype != np.float16:
        return np.asarray(array, np.float32, order="C")
    halves, out = np.ascontiguousarray(array), np.empty(array.shape, np.float32)
    _function("from_half")(halves.ctypes.data, out.ctypes.data, out.size)
    return out


def compile_ahead() -> None:
    """For a process that waits on another: fill an empty cache meanwhile, on a thread. Any error comes again at use."""

    def work() -> None:
        with contextlib.suppress(Exception):
            _function("scan")

    threading.Thread(target=work).start()


@cache
def _function(name: str) -> Callable[..., None]:
    with _LOADING:
        return _PROTOTYPES[name](_engine(name).get_function_address("entry"))


@cache
def _engine(name: str) -> Any:
    """It owns the code's memory, so it is kept for the life of the process."""
    import llvmlite
    from llvmlite import binding as llvm

    from parity.core import cache as store

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(cpu, features, opt=3, jit=True)
    key = store.digest(llvmlite.__version__, store.version("numba"), machine.triple, cpu, features)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    with contextlib.suppress(OSError, ParityError, ValueError, RuntimeError):  # It costs a second, not the comparison.
        code, calls = store.value(f"kernel-{name}", key, tuple[bytes, list[str]], lambda: _compile(name, llvm, machine))
        # LLVM would crash on a call into Numba's runtime, which only a process that has imported Numba has.
        if all(map(llvm.address_of_symbol, calls)) and _load(code, llvm, engine):
            return engine
    _load(_compile(name, llvm, machine)[0], llvm, engine)
    return engine


def _load(code: bytes, llvm: Any, engine: Any) -> bool:
    if not (file := llvm.ObjectFileRef.from_data(code)):
        return False
    engine.add_object_file(file)
    engine.finalize_object()
    return bool(engine.get_function_address("entry"))


def _compile(name: str, llvm: Any, machine: Any) -> tuple[bytes, list[str]]:
    """The object code, and the functions outside it that it calls."""
    from parity.compare import kernel_source

    compiled = kernel_source.build(name)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = "entry"
    code = bytes(machine.emit_object(module))
    return code, [one.name for one in module.functions if one.is_declaration and f"{one.name}\0".encode() in code]
