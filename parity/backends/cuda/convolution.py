"""Conv and ConvTranspose nodes in our kernel, as operators for `Replay`."""

import struct

import torch
from onnx import TensorProto
from torch import Tensor

from parity.backends.cuda import runtime
from parity.graph.replay import Builder, Function, Node
from parity.graph.replay.layers import _Window
from parity.graph.replay.operators import BUILDERS, require
from parity.graph.replay.quantisation import along

_TILE, _THREADS = 64, 256
"""As in `convolution.cu`."""
_TO_SIGNED: dict[int, int] = {TensorProto.INT8: 0, TensorProto.UINT8: -128}
"""Shifting codes and their zero point alike changes no product, so one signed kernel serves both types."""


class Convolutions:
    """The operators for one graph. A convolution whose input and weights both come out of 8-bit Q/DQ runs in INT8."""

    def __init__(self) -> None:
        self.precisions: dict[str, str] = {}
        """By node, for those that run in our kernel."""
        self._codes: dict[str, tuple[Tensor, Tensor, Tensor | None] | None] = {}
        """What each dequantised input of an INT8 convolution was last made from."""

    @property
    def operators(self) -> dict[str, Builder]:
        return {"Conv": self._build, "ConvTranspose": self._build, "DequantizeLinear": self._watch}

    def _watch(self, node: Node) -> Function:
        """Dequantise as usual, and keep the codes and scale, which may be computed at run time."""
        usual, name = BUILDERS["DequantizeLinear"](node), node.proto.output[0]

        def dequantise(codes: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
            if name in self._codes:
                self._codes[name] = codes, scale, zero
            return usual(codes, scale, zero)

        return dequantise

    def _build(self, node: Node) -> Function:
        stored = node.constant(1)
        require(stored is not None and stored.ndim in (3, 4) and stored.dtype == torch.float32)
        assert stored is not None
        shape = _Shape(node, stored)
        source, integers = node.quantiser(0), _integer_weights(node, shape)
        if integers is None or source is None or source.axis is not None or source.element_type not in _TO_SIGNED:
            self.precisions[node.proto.name] = "fp32"
            weights = runtime.to_device(shape.by_filter(stored))
            return lambda x, _, bias=None: shape.launch("convolve_fp32", x.float().contiguous(), (weights,), bias)

        self.precisions[node.proto.name] = "int8"
        name, shift = node.input(0), _TO_SIGNED[source.element_type]
        self._codes[name] = None

        def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            made_from = self._codes[name]
            assert made_from is not None
            codes, scale, zero = made_from
            zero = torch.full_like(scale, shift, dtype=torch.int32) if zero is None else zero.int() + shift
            signed = (codes.float() + shift if shift else codes).to(torch.int8).contiguous()
            return shape.launch("convolve_int8", signed, (zero, scale.float(), *integers), bias)

        return convolve


class _Shape:
    """A node's geometry. One-dimensional convolutions run as two-dimensional ones of height 1."""

    def __init__(self, node: Node, weights: Tensor) -> None:
        self.node, self.weights = node, weights
        self.window, self.groups = _Window(node), int(node.get("group", 1))
        self.transposed = self.node.proto.op_type == "ConvTranspose"
        require(not self.transposed or not (self.node.get("output_shape") or self.window.auto.startswith("SAME")))
        first, second = self.weights.shape[0] // self.groups, self.weights.shape[1]
        self.channels, self.filters = (first, second) if self.transposed else (second, first)

    def by_filter(self, values: Tensor) -> Tensor:
        """Values shaped as the weights, as `[filters, terms]`."""
        if self.transposed:
            values = values.unflatten(0, (self.groups, -1)).transpose(1, 2)
        return values.reshape(self.groups * self.filters, -1)

    def launch(self, kernel: str, x: Tensor, operands: tuple[Tensor, ...], bias: Tensor | None) -> Tensor:
        extents = self._extents(x)
        out = runtime.empty(len(x), self.groups * self.filters, *(extent[1] for extent in extents))
        y, across = [(1, 1, 1, 1, 0, 1), *extents][-2:]
        geometry = struct.pack("<16i", *y, *across, self.groups, self.channels, self.filters, self.transposed)
        grid = runtime.blocks(y[1] * across[1], _TILE) * self.groups * len(x), runtime.blocks(self.filters, _TILE), 1
        added = 0 if bias is None else bias.float().contiguous()
        runtime.kernel("convolution.cu", kernel)(grid, (_THREADS, 1, 1), geometry, x, *operands, added, out)
        return out

    def _extents(self, x: Tensor) -> list[tuple[int, ...]]:
        """As the kernel's `Extent`, for each spatial axis."""
        kernel, ones = self.weights.shape[2:], [1] * (x.ndim - 2)
        if x.ndim != self.weights.ndim or x.shape[1] != self.groups * self.channels:
            raise ValueError(f"{self.node.proto.name}: weights {list(self.weights.shape)} do not fit {list(x.shape)}")
        strides, dilations = self.window.strides or ones, self.window.dilations or ones
        extra = self.node.get("output_padding") or [0] * len(ones)
        axes = zip(x.shape[2:], kernel, strides, dilations, *self.window.padding(x, kernel), extra, strict=True)
        extents: list[tuple[int, ...]] = []
        for size, taps, stride, dilation, before, after, more in axes:
            span = (taps - 1) * dilation + 1 - before - after
            output = (size - 1) * stride + span + more if self.transposed else (size - span) // stride + 1
            extents.append((size, output, taps, stride, before, dilation))
        return extents


def _integer_weights(node: Node, shape: _Shape) -> tuple[Tensor, Tensor, Tensor] | None:
    """Signed codes, and each filter's zero point and scale, if the weights have 8 bits and one scale a filter."""
    quantiser = node.quantiser(1)
    if quantiser is None or quantiser.element_type not in _TO_SIGNED:
        return None
    if quantiser.scale is None or quantiser.zero_point is None or quantiser.scale.ndim > 1:
        return None
    codes, shift = node.constants[quantiser.codes].float(), _TO_SIGNED[quantiser.element_type]
    zeros, scales = (
        shape.by_filter(along(torch.tensor(values), quantiser.axis or 0, codes).expand_as(codes))
        for values in (quantiser.zero_point, quantiser.scale)
    )
    if (scales != scales[:, :1]).any() or (zeros != zeros[:, :1]).any():
        return None
    # The quantiser's scale is that of the QuantizeLinear, and a faulty graph may dequantise with another.
    meant = (shape.by_filter(codes).cpu() - zeros.cpu()) * scales.cpu()
    if not torch.allclose(meant.float(), shape.by_filter(shape.weights).cpu(), rtol=1e-5, atol=0):
        return None
    return (
        runtime.to_device(shape.by_filter(codes) + shift, torch.int8),
        runtime.to_device(zeros[:, 0] + shift, torch.int32),
        runtime.to_device(scales[:, 0]),
    )
