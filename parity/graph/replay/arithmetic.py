"""Element-wise operators and reductions."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from parity.graph.replay.operators import Function, Node, operator, plain, require, scalar


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


plain(
    {
        "Abs": torch.abs,
        "Add": torch.add,
        "And": torch.logical_and,
        "Ceil": torch.ceil,
        "Cos": torch.cos,
        "Div": _divide,
        "Equal": torch.eq,
        "Erf": torch.erf,
        "Exp": torch.exp,
        "Floor": torch.floor,
        "Greater": torch.gt,
        "GreaterOrEqual": torch.ge,
        "HardSwish": F.hardswish,
        "Identity": lambda x: x,
        "IsNaN": torch.isnan,
        "Less": torch.lt,
        "LessOrEqual": torch.le,
        "Log": torch.log,
        "Max": lambda *xs: reduce(torch.maximum, xs),
        "Min": lambda *xs: reduce(torch.minimum, xs),
        "Mish": F.mish,
        "Mul": torch.mul,
        "Neg": torch.neg,
        "Not": torch.logical_not,
        "Or": torch.logical_or,
        "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
        "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
        "Reciprocal": torch.reciprocal,
        "Relu": torch.relu,
        "Round": torch.round,
        "Sigmoid": torch.sigmoid,
        "Sign": torch.sign,
        "Sin": torch.sin,
        "Softplus": F.softplus,
        "Sqrt": torch.sqrt,
        "Sub": torch.sub,
        "Sum": lambda *xs: reduce(torch.add, xs),
        "Tanh": torch.tanh,
        "Where": torch.where,
        "Xor": torch.logical_xor,
    }
)


@operator("Mod")
def _mod(node: Node) -> Function:
    return torch.fmod if node.get("fmod") else torch.remainder


@operator("LeakyRelu")
def _leaky_relu(node: Node) -> Function:
    alpha = node.get("alpha", 0.01)
    return lambda x: F.leaky_relu(x, alpha)


@operator("Elu")
def _elu(node: Node) -> Function:
    alpha = node.get("alpha", 1.0)
    return lambda x: F.elu(x, alpha)


@operator("HardSigmoid")
def _hard_sigmoid(node: Node) -> Function:
    alpha, beta = node.get("alpha", 0.2), node.get("beta", 0.5)
    return lambda x: (x * alpha + beta).clamp(0, 1)


@operator("Gelu")
def _gelu(node: Node) -> Function:
    approximate = node.get("approximate", "none")
    return lambda x: F.gelu(x, approximate=approximate)


@operator("Clip", host=(1, 2))
def _clip(node: Node) -> Function:
    def clip(x: Tensor, low: float | None = node.get("min"), high: float | None = node.get("max")) -> Tensor:
        return x if low is None and high is None else x.clamp(scalar(low), scalar(high))

    return clip


@operator("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Function:
    function = torch.softmax if node.proto.op_type == "Softmax" else torch.log_softmax
    axis = node.get("axis", -1 if node.opset >= 13 else 1)
    if node.opset >= 13:
        return lambda x: function(x, axis)
    return lambda x: function(x.flatten(axis), -1).reshape(x.shape)


_REDUCTIONS: dict[str, Function] = {
    "ReduceSum": torch.sum,
    "ReduceMean": torch.mean,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceL2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
}


@operator(*_REDUCTIONS, host=(1,))
def _reduce(node: Node) -> Function:
    function, keep = _REDUCTIONS[node.proto.op_type], bool(node.get("keepdims", 1))
    skip, sums = node.get("noop_with_empty_axes"), node.proto.op_type in ("ReduceSum", "ReduceMax", "ReduceMin")
    listed = node.get("axes")

    def reduced(x: Tensor, axes: list[int] | None = listed) -> Tensor:
        require(x.numel() and (sums or x.is_floating_point()) and (axes or not skip))
        return function(x, axes or list(range(x.ndim)), keep).to(x.dtype)

    return reduced


@operator("ArgMax", "ArgMin")
def _arg(node: Node) -> Function:
    require(not node.get("select_last_index"))
    function = torch.argmax if node.proto.op_type == "ArgMax" else torch.argmin
    axis, keep = node.get("axis", 0), bool(node.get("keepdims", 1))
    return lambda x: function(x, axis, keep)


@operator("TopK", host=(1,))
def _top(node: Node) -> Function:
    require(node.opset >= 10)
    axis, largest = node.get("axis", -1), bool(node.get("largest", 1))
    # Unlike `topk`, a stable sort breaks ties by index, as ONNX asks.
    return lambda x, k: [part.narrow(axis, 0, k[0]) for part in x.sort(dim=axis, descending=largest, stable=True)]


@operator("CumSum", host=(1,))
def _cumulative(node: Node) -> Function:
    require(not node.get("exclusive") and not node.get("reverse"))
    return lambda x, axis: x.cumsum(scalar(axis), dtype=x.dtype)
