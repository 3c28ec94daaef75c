"""Runs the loop of `kernel_source` as cached machine code.

Importing Numba and loading from its cache takes longer than comparing a gigabyte. So Numba runs once, the object
code goes into Parity's own cache, and later processes load it with llvmlite alone.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from parity.core.tensors import Array

_SYMBOL = "parity_scan"
_PROTOTYPE = ctypes.CFUNCTYPE(  # Calls through it release the GIL.
    None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 4, *[ctypes.c_float] * 2, ctypes.c_void_p
)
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


_FIGURES = len(Scan._fields)


def scan(
    reference: Array, actual: Array, offset: int, run: int, channels: int, rtol: float, atol: float
) -> tuple[Scan, Array]:
    """The figures of two C-contiguous, non-empty float32 arrays of one size, and the squared error by channel.

    The arrays begin `offset` elements into a tensor whose channel changes every `run` elements.
    """
    out = np.zeros(_FIGURES + channels)
    with _LOADING:
        function, _ = _load()
    function(
        reference.ctypes.data, actual.ctypes.data, reference.size, offset, run, channels, rtol, atol, out.ctypes.data
    )
    return Scan(*out[:_FIGURES].tolist()), out[_FIGURES:]


@cache
def _load() -> tuple[Callable[..., None], object]:
    """The function, and the engine that owns its memory."""
    import llvmlite
    from llvmlite import binding as llvm

    from parity.core import cache as store

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(cpu, features, opt=3, jit=True)
    key = store.digest(store.code(__name__, f"{__name__}_source"), llvmlite.__version__, machine.triple, cpu, features)
    try:
        code = store.blob("kernel", key, lambda: _compile(llvm, machine))
    except OSError:  # A read-only home costs a second, not the comparison.
        code = _compile(llvm, machine)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return _PROTOTYPE(engine.get_function_address(_SYMBOL)), engine


def _compile(llvm: Any, machine: Any) -> bytes:
    from parity.compare.kernel_source import scan as compiled

    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = _SYMBOL
    return bytes(machine.emit_object(module))
