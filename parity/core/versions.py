"""The versions that results and baselines record."""

import parity
from parity.core import cache

_LIBRARIES = ("torch", "onnx", "onnxruntime", "onnxruntime-gpu", "numpy", "ultralytics")


def library_versions() -> dict[str, str]:
    return {"parity": parity.__version__} | {name: found for name in _LIBRARIES if (found := cache.version(name))}
