"""Number formats. Narrow floats are held as float32, and rounding passes gradients straight through."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from parity.core.tensors import DeviceArray

HALVES: dict[int, torch.dtype] = {TensorProto.FLOAT16: torch.float16, TensorProto.BFLOAT16: torch.bfloat16}
EIGHTS: dict[int, torch.dtype] = {
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
}
DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
}


def as_tensor(value: DeviceArray) -> Tensor:
    """Shares memory where it can. FP16, BF16, FP8 and 4-bit values widen to float32."""
    if isinstance(value, Tensor):
        return value.float() if value.is_floating_point() and value.element_size() < 4 else value
    array = np.asarray(value)
    if array.dtype == np.float16 or array.dtype.isbuiltin == 2:
        array = array.astype(np.float32)
    elif array.dtype == np.uint64:
        array = array.view(np.uint64)  # ONNX Runtime returns NumPy's other name for the type, which torch refuses.
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.copy())


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, with the gradient of the identity."""
    return _StraightThrough.apply(x, function) if x.requires_grad else function(x)


def round_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 tensor rounded, and overflowing, as `dtype` would. Other tensors pass unchanged."""
    return straight_through(lambda value: value.to(dtype).float(), x) if x.dtype == torch.float32 else x


def round_to_tf32(x: Tensor) -> Tensor:
    """Ten bits of mantissa, ties away from zero."""

    def rounded(value: Tensor) -> Tensor:
        return torch.where(value.isnan(), value, ((value.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32))

    return straight_through(rounded, x) if x.dtype == torch.float32 else x


def to_codes(steps: Tensor, zero: Tensor | float | None, low: float, high: float, element_type: int) -> Tensor:
    """Round and saturate `steps`, a value over its scale. It is overwritten."""
    if element_type in EIGHTS:
        return steps.clamp_(low, high).to(EIGHTS[element_type]).float()
    steps.round_()
    return (steps if zero is None else steps.add_(zero)).clamp_(low, high)
