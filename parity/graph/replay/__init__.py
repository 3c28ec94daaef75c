"""An ONNX graph run in PyTorch, on the CPU or GPU, with gradients and chosen rounding."""

from parity.graph.replay.executor import Replay, Visit, strict_fp32
from parity.graph.replay.operators import Builder, Function, Node

__all__ = ["Builder", "Function", "Node", "Replay", "Visit", "strict_fp32"]
