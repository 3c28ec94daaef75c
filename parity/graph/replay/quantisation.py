"""Casts and Q/DQ. Codes are held as float32, so that gradients pass through them."""

import torch
from onnx import TensorProto
from torch import Tensor

from parity.graph.quantisers import LIMITS, quantiser_of
from parity.graph.replay.numbers import DTYPES, EIGHTS, HALVES, round_to, straight_through, to_codes
from parity.graph.replay.operators import Function, Node, operator, require


def along(values: Tensor, axis: int, x: Tensor, block: int = 0) -> Tensor:
    """Scales or zero points, shaped to broadcast against `x`."""
    if values.numel() == 1:
        return values.reshape(())
    if block:
        return values.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _has_zero_point(node: Node) -> bool:
    zero = node.constant(2)
    return bool(node.input(2)) and (zero is None or bool(zero.float().any()))


@operator("QuantizeLinear")
def _quantise(node: Node) -> Function:
    quantiser = quantiser_of(node.graph, node.proto.output[0])
    assert quantiser is not None
    kind = quantiser.element_type
    require(kind in LIMITS and node.get("saturate", 1))
    low, high = LIMITS[kind]
    axis, block, shifted = node.get("axis", 1), node.get("block_size", 0), _has_zero_point(node)

    def quantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        shift = along(zero, axis, x, block).float() if shifted and zero is not None else None
        return straight_through(
            lambda s: to_codes(s.clone() if s.requires_grad else s, shift, low, high, kind),
            x / along(scale, axis, x, block),
        )

    return quantise


@operator("DequantizeLinear")
def _dequantise(node: Node) -> Function:
    axis, block, shifted = node.get("axis", 1), node.get("block_size", 0), _has_zero_point(node)

    def dequantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        if shifted and zero is not None:
            return (x.float() - along(zero, axis, x, block).float()).mul_(along(scale, axis, x, block))
        return x.float() * along(scale, axis, x, block)

    return dequantise


def dynamic_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point that DynamicQuantizeLinear picks."""
    low, high = x.detach().amin().clamp(max=0), x.detach().amax().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    return scale, (-low / scale).round().clamp(0, 255)


@operator("DynamicQuantizeLinear")
def _dynamic(node: Node) -> Function:
    def quantise(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale, zero = dynamic_range(x)
        codes = straight_through(lambda s: to_codes(s.clone(), zero, 0, 255, TensorProto.UINT8), x / scale)
        return codes, scale, zero.to(torch.uint8)

    return quantise


@operator("Cast", "CastLike")
def _cast(node: Node) -> Function:
    kind = node.get("to") or node.graph.element_type(node.input(1))
    if kind in HALVES:
        return lambda x, like=None: round_to(x.float(), HALVES[kind])
    if kind in EIGHTS and node.get("saturate", 1):
        return lambda x, like=None: round_to(x.float().clamp(*LIMITS[kind]), EIGHTS[kind])
    require(kind in DTYPES)
    return lambda x, like=None: x.to(DTYPES[kind])
