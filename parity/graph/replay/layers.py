"""Convolutions, matrix products, pooling and normalisation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from parity.graph.replay.operators import Function, Node, operator, require


class _Window:
    """The strides, dilations and padding of a sliding window."""

    def __init__(self, node: Node) -> None:
        self.strides, self.dilations = node.get("strides"), node.get("dilations")
        self.pads, self.auto = node.get("pads"), node.get("auto_pad", "NOTSET")

    def pool_padding(self, x: Tensor, kernel: Sequence[int]) -> tuple[list[int], list[int]]:
        """ONNX Runtime has its own rules for a window that does not fit, and for SAME with gaps."""
        before, after = self.padding(x, kernel)
        ones = [1] * len(kernel)
        axes = zip(x.shape[2:], before, after, kernel, self.strides or ones, self.dilations or ones, strict=True)
        for size, left, right, k, stride, dilation in axes:
            require((k - 1) * dilation < left + size + right)
            require(not self.auto.startswith("SAME") or (dilation == 1 and stride <= k))
        return before, after

    def padding(self, x: Tensor, kernel: Sequence[int]) -> tuple[list[int], list[int]]:
        rank = len(kernel)
        require(rank <= 3)
        if not self.auto.startswith("SAME"):
            return (self.pads[:rank], self.pads[rank:]) if self.pads else ([0] * rank, [0] * rank)
        axes = zip(x.shape[2:], kernel, self.strides or [1] * rank, self.dilations or [1] * rank, strict=True)
        totals = [max((math.ceil(size / s) - 1) * s + (k - 1) * d + 1 - size, 0) for size, k, s, d in axes]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return (less, more) if self.auto == "SAME_UPPER" else (more, less)


def pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0, mode: str = "constant") -> Tensor:
    """Pad the last axes."""
    return F.pad(x, [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair], mode, value or None)


@operator("Conv")
def _conv(node: Node) -> Function:
    window, groups = _Window(node), node.get("group", 1)

    def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        before, after = window.padding(x, weight.shape[2:])
        if before != after:
            x, before = pad(x, before, after), [0] * len(before)
        function = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
        return function(x, weight, bias, window.strides or 1, before, window.dilations or 1, groups)

    return conv


@operator("ConvTranspose")
def _conv_transpose(node: Node) -> Function:
    window, groups, extra = _Window(node), node.get("group", 1), node.get("output_padding", 0)
    require(not node.get("output_shape") and not window.auto.startswith("SAME"))

    def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        before, after = window.padding(x, weight.shape[2:])
        require(before == after)
        function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.ndim - 3]
        return function(x, weight, bias, window.strides or 1, before, extra, groups, window.dilations or 1)

    return conv


@operator("MatMul")
def _matmul(node: Node) -> Function:
    return torch.matmul


@operator("Gemm")
def _gemm(node: Node) -> Function:
    alpha, beta, turn_a, turn_b = node.get("alpha", 1), node.get("beta", 1), node.get("transA"), node.get("transB")

    def gemm(a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        require(a.ndim == b.ndim == 2)
        a, b = a.T if turn_a else a, b.T if turn_b else b
        return a @ b * alpha if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)

    return gemm


@operator("Einsum")
def _einsum(node: Node) -> Function:
    equation = node.get("equation")
    return lambda *xs: torch.einsum(equation, *xs)


@operator("MaxPool")
def _max_pool(node: Node) -> Function:
    require(len(node.proto.output) == 1)
    window, kernel, ceil = _Window(node), node.get("kernel_shape"), bool(node.get("ceil_mode"))

    def pool(x: Tensor) -> Tensor:
        before, after = window.pool_padding(x, kernel)
        require(x.is_floating_point())
        if before != after or any(2 * p > k for p, k in zip(before, kernel, strict=True)):
            require(not ceil)
            x, before = pad(x, before, after, -math.inf), [0] * len(before)
        function = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[x.ndim - 3]
        return function(x, kernel, window.strides or 1, before, window.dilations or 1, ceil)

    return pool


@operator("AveragePool")
def _average_pool(node: Node) -> Function:
    window, kernel = _Window(node), node.get("kernel_shape")
    ceil, with_pad = bool(node.get("ceil_mode")), bool(node.get("count_include_pad"))
    require(set(window.dilations or [1]) == {1})

    def pool(x: Tensor) -> Tensor:
        before, after = window.pool_padding(x, kernel)
        require(before == after and all(2 * p <= k <= n for p, k, n in zip(before, kernel, x.shape[2:], strict=True)))
        function = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.ndim - 3]
        return function(x, kernel, window.strides or 1, before, ceil, with_pad)

    return pool


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Function:
    function: Function = torch.mean if node.proto.op_type == "GlobalAveragePool" else torch.amax
    return lambda x: function(x, list(range(2, x.ndim)), True)


@operator("BatchNormalization")
def _batch_norm(node: Node) -> Function:
    require(not node.get("training_mode") and len(node.proto.output) == 1)
    epsilon = node.get("epsilon", 1e-5)
    return lambda x, scale, bias, mean, variance: F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@operator("InstanceNormalization")
def _instance_norm(node: Node) -> Function:
    epsilon = node.get("epsilon", 1e-5)
    return lambda x, scale, bias: torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("GroupNormalization")
def _group_norm(node: Node) -> Function:
    require(node.opset >= 21)
    groups, epsilon = node.get("num_groups"), node.get("epsilon", 1e-5)
    return lambda x, scale, bias: torch.group_norm(x, groups, scale, bias, epsilon)


@operator("LayerNormalization")
def _layer_norm(node: Node) -> Function:
    axis, epsilon = node.get("axis", -1), node.get("epsilon", 1e-5)

    def normalise(x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Sequence[Tensor]:
        require(scale.shape == x.shape[axis:] and (bias is None or bias.shape == scale.shape))
        return torch.native_layer_norm(x, scale.shape, scale, bias, epsilon)

    return normalise
