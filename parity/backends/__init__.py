"""How each runtime runs a stage. Each module here names its `Backend` subclass `BACKEND`."""

from parity.core.registry import Registry

BACKENDS = Registry(
    "backend", __name__, "BACKEND", ["torch", "onnxruntime", "tensorrt", "cuda", "openvino", "litert", "ncnn"]
)
