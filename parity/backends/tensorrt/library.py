"""Finding the installed TensorRT, of whichever kind, and hearing what it says."""

import ctypes
import importlib
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from parity.core.devices import cuda_driver, gpu_missing
from parity.core.errors import InputError, one_line
from parity.io.quiet import no_warnings

_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")
_NOISE = re.compile(
    r"\(In \S+ at /\S+\)|In \S+ at /[^\s)]+|\w+\.cpp:\d+:?( ERROR:| In function \w+:)?|^\[\S+\]|(^\d+|Error Code \d+): "
)
_lock = threading.RLock()
_logs: list["Log"] = []
_quiet_threads: list[None] = []
_quiet_settings = ExitStack()


def installed() -> str | None:
    """The module to import. Polygraphy's switch, where it is set, chooses RTX over a plain TensorRT."""
    names = _MODULES[1:] if os.environ.get("POLYGRAPHY_USE_TENSORRT_RTX", "0") != "0" else _MODULES
    return next((name for name in names if name in sys.modules or find_spec(name)), None)


def is_rtx() -> bool:
    return installed() != "tensorrt"


@cache
def load() -> Any:
    """The TensorRT module, with Polygraphy pointed at it."""
    trt = importlib.import_module(installed() or "tensorrt")
    if is_rtx():
        sys.modules.setdefault("tensorrt_rtx", trt)  # The bindings wheel alone lacks the name that Polygraphy imports.
    from polygraphy import config

    config.USE_TENSORRT_RTX = is_rtx()
    return trt


def product() -> str:
    return f"TensorRT{'-RTX' if is_rtx() else ''} {load().__version__}"


def logger() -> Any:
    """The process's one logger: TensorRT keeps the first that it is given, and ignores the rest."""
    with _lock:
        return _logger()


@cache
def _logger() -> Any:
    trt = load()

    class Listener(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            logs, thread = list(_logs), threading.get_ident()
            own = [log for log in logs if log.thread == thread]
            # TensorRT's builder has threads of its own, and nothing tells for which build they speak.
            for log in own or [log for log in logs if log.building]:
                log.messages.append(message)
                if int(severity) <= int(trt.ILogger.ERROR):
                    log.errors.append(message)

    from polygraphy.backend.trt import util

    util.TRT_LOGGER = listener = Listener()  # Polygraphy's own prints to the terminal, and its loaders take no other.
    trt.init_libnvinfer_plugins(listener, "")
    return listener


class Log:
    """What TensorRT said. It reports most failures only here, and returns `None` or `False`."""

    def __init__(self, building: bool = False) -> None:
        self.thread, self.building = threading.get_ident(), building
        self.messages: list[str] = []
        self.errors: list[str] = []

    def reason(self, otherwise: str = "it gave no reason") -> str:
        """Its first errors on one line, without their places in its source."""
        errors = (error for error in self.errors if not re.search(r"--- (Begin|End) node|catchCudaError", error))
        lines = dict.fromkeys(" ".join(_NOISE.sub("", error).split()) for error in errors)
        return " ".join(list(lines)[:2])[:500] or otherwise


@contextmanager
def listening(building: bool = False) -> Iterator[Log]:
    """What TensorRT says to this thread. Engines may be built and run on other threads meanwhile."""
    logger()
    _logs.append(log := Log(building))
    try:
        yield log
    finally:
        _logs.remove(log)


def load_plugins(paths: Sequence[str]) -> None:
    """Load plugin libraries, which register their operators as they load."""
    logger()
    from polygraphy.backend.trt import LoadPlugins

    for path in paths:
        try:
            with quiet():
                LoadPlugins([str(Path(path).resolve())])()
        except OSError as error:
            raise InputError(f"{path}: not a loadable plugin library ({one_line(error)})") from error


@contextmanager
def quiet() -> Iterator[None]:
    """A block in which neither Polygraphy nor TensorRT's compiler prints. Polygraphy still raises.

    These settings are the whole process's, so the first thread to enter makes them, and the last to leave undoes them.
    """
    from polygraphy.logger import G_LOGGER

    with _lock:
        if not _quiet_threads:
            for setting in (G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), no_warnings(), _no_native_errors()):
                _quiet_settings.enter_context(setting)
        _quiet_threads.append(None)
    try:
        yield
    finally:
        with _lock:
            _quiet_threads.pop()
            if not _quiet_threads:
                _quiet_settings.close()


@contextmanager
def _no_native_errors() -> Iterator[None]:
    """TensorRT's compiler writes its internal errors straight to standard error, even where the run goes on.

    Python's own `sys.stderr`, which shows progress, stays on the terminal.
    """
    terminal = os.dup(2)
    with os.fdopen(terminal, "w", buffering=1, errors="replace") as stream, Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            with redirect_stderr(stream if sys.stderr is sys.__stderr__ else sys.stderr):
                yield
        finally:
            os.dup2(terminal, 2)


@contextmanager
def same_cuda_context() -> Iterator[None]:
    """Keep the thread's CUDA context. Without this, torch's streams have been invalid after a failed build."""
    if gpu_missing():
        yield
        return
    driver, context = cuda_driver(), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    try:
        yield
    finally:
        driver.cuCtxSetCurrent(context)
