"""Finding the installed TensorRT, of whichever kind, and hearing what it says."""

import ctypes
import importlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from parity.core.devices import cuda_driver, gpu_missing
from parity.core.errors import InputError, one_line

_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")
_NOISE = re.compile(
    r"\(In \S+ at /\S+\)|In \S+ at /[^\s)]+|\w+\.cpp:\d+:?( ERROR:| In function \w+:)?|^\[\S+\]|(^\d+|Error Code \d+): "
)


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


@cache
def logger() -> Any:
    """The process's one logger: TensorRT keeps the first that it is given, and ignores the rest."""
    trt = load()

    class Listener(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.logs: list[Log] = []

        def log(self, severity: Any, message: str) -> None:
            for log in self.logs:
                log.messages.append(message)
                if int(severity) <= int(trt.ILogger.ERROR):
                    log.errors.append(message)

    from polygraphy.backend.trt import util

    util.TRT_LOGGER = listener = Listener()  # Polygraphy's own prints to the terminal, and its loaders take no other.
    trt.init_libnvinfer_plugins(listener, "")
    return listener


class Log:
    """What TensorRT said. It reports most failures only here, and returns `None` or `False`."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.errors: list[str] = []

    def reason(self, otherwise: str = "it gave no reason") -> str:
        """Its first errors on one line, without their places in its source."""
        errors = (error for error in self.errors if not re.search(r"--- (Begin|End) node|catchCudaError", error))
        lines = dict.fromkeys(" ".join(_NOISE.sub("", error).split()) for error in errors)
        return " ".join(list(lines)[:2])[:500] or otherwise


@contextmanager
def listening() -> Iterator[Log]:
    log = Log()
    logger().logs.append(log)
    try:
        yield log
    finally:
        logger().logs.remove(log)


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
    """A block in which Polygraphy prints nothing, not even of the deprecated calls that it makes. It still raises."""
    from polygraphy.logger import G_LOGGER

    with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), warnings.catch_warnings(action="ignore"):
        yield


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
