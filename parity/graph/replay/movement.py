"""Operators that make, cut, join and rearrange tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity.graph.replay.layers import pad
from parity.graph.replay.numbers import as_tensor
from parity.graph.replay.operators import Function, Node, operator, plain, require, scalar

plain({"Size": lambda x: torch.tensor(x.numel())})


@operator("Constant")
def _constant(node: Node) -> Function:
    require(node.attributes.keys() <= {"value", "value_float", "value_floats", "value_int", "value_ints"})
    return lambda: as_tensor(node.graph.constant(node.proto.output[0]))


@operator("ConstantOfShape", host=(0,))
def _filled(node: Node) -> Function:
    value = as_tensor(node.get("value", np.zeros(1, np.float32)))
    return lambda shape: torch.full(shape, value.item(), dtype=value.dtype)


@operator("Range")
def _range(node: Node) -> Function:
    def numbers(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
        count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
        return start + torch.arange(count, dtype=start.dtype, device=start.device) * delta

    return numbers


@operator("Shape")
def _shape(node: Node) -> Function:
    axes = slice(node.get("start"), node.get("end"))
    return lambda x: torch.tensor(x.shape[axes], dtype=torch.int64)


@operator("Dropout", host=(1, 2))
def _dropout(node: Node) -> Function:
    require(len(node.proto.output) == 1)

    def dropout(x: Tensor, ratio: float | None = None, training: bool | None = None) -> Tensor:
        require(not training)
        return x

    return dropout


@operator("Reshape", host=(1,))
def _reshape(node: Node) -> Function:
    if node.get("allowzero"):
        return torch.reshape
    return lambda x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


@operator("Flatten")
def _flatten(node: Node) -> Function:
    axis = node.get("axis", 1)
    return lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Transpose")
def _transpose(node: Node) -> Function:
    order = node.get("perm")
    return lambda x: x.permute(order or list(reversed(range(x.ndim))))


@operator("Squeeze", host=(1,))
def _squeeze(node: Node) -> Function:
    listed = node.get("axes")
    return lambda x, axes=listed: x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze", host=(1,))
def _unsqueeze(node: Node) -> Function:
    listed = node.get("axes")

    def unsqueeze(x: Tensor, axes: Any = listed) -> Tensor:
        axes = axes if isinstance(axes, list) else [axes]
        for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
            x = x.unsqueeze(axis)
        return x

    return unsqueeze


@operator("Expand", host=(1,))
def _expand(node: Node) -> Function:
    return lambda x, shape: x.expand(np.broadcast_shapes(x.shape, tuple(shape)))


@operator("Tile", host=(1,))
def _tile(node: Node) -> Function:
    return lambda x, repeats: x.repeat(repeats)


@operator("Concat")
def _concat(node: Node) -> Function:
    axis = node.get("axis")
    return lambda *xs: torch.cat(xs, axis)


@operator("Split", host=(1,))
def _split(node: Node) -> Function:
    axis, count, listed = node.get("axis", 0), len(node.proto.output), node.get("split")

    def split(x: Tensor, sizes: list[int] | None = listed) -> Sequence[Tensor]:
        each = math.ceil(x.shape[axis] / count)
        return x.split(sizes, axis) if sizes else x.tensor_split([each * part for part in range(1, count)], axis)

    return split


@operator("Slice", host=(1, 2, 3, 4))
def _slice(node: Node) -> Function:
    require(node.opset >= 10)

    def cut(x: Tensor, starts: list[int], ends: list[int], axes: Any = None, steps: Any = None) -> Tensor:
        for start, end, axis, step in zip(
            starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
        ):
            require(step > 0 or end not in (2**31 - 1, 2**63 - 1))  # To ONNX Runtime, these mean the far end.
            size = x.shape[axis]
            start, end, _ = slice(max(start, -size), end, step).indices(size)
            if step < 0:
                x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
            x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
        return x

    return cut


def _wrapped(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@operator("Gather")
def _gather(node: Node) -> Function:
    axis, fixed = node.get("axis", 0), node.constant(1)
    if fixed is not None and fixed.ndim == 0:
        index = int(fixed)
        return lambda x, _: x.select(axis, index)

    def gather(x: Tensor, indices: Tensor) -> Tensor:
        at = axis % x.ndim
        rows = x.index_select(at, _wrapped(indices, x.shape[at]).flatten())
        return rows.reshape((*x.shape[:at], *indices.shape, *x.shape[at + 1 :]))

    return gather


@operator("GatherElements")
def _gather_elements(node: Node) -> Function:
    axis = node.get("axis", 0)
    return lambda x, indices: x.gather(axis, _wrapped(indices, x.shape[axis]))


@operator("GatherND")
def _gather_nd(node: Node) -> Function:
    require(not node.get("batch_dims"))
    return lambda x, indices: x[indices.unbind(-1)]


@operator("ScatterND")
def _scatter_nd(node: Node) -> Function:
    require(node.get("reduction", "none") == "none")
    return lambda x, indices, updates: x.index_put(indices.unbind(-1), updates)


@operator("Trilu", host=(1,))
def _triangle(node: Node) -> Function:
    function = torch.triu if node.get("upper", 1) else torch.tril
    return lambda x, k=None: function(x, scalar(k) or 0)


@operator("Pad", host=(1, 2, 3))
def _pad(node: Node) -> Function:
    mode = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}.get(node.get("mode", "constant"), "")
    require(mode and node.opset >= 11)

    def padded(x: Tensor, pads: list[int], value: Any = None, axes: list[int] | None = None) -> Tensor:
        require(axes is None and min(pads) >= 0)
        before, after = pads[: x.ndim], pads[x.ndim :]
        if mode == "constant":
            return pad(x, before, after, scalar(value))
        require(x.is_floating_point() and 3 <= x.ndim <= 5 and not any(before[:2] + after[:2]))
        return pad(x, before[2:], after[2:], mode=mode)

    return padded


@operator("DepthToSpace")
def _depth_to_space(node: Node) -> Function:
    block = node.get("blocksize")
    if node.get("mode", "DCR") == "CRD":
        return lambda x: torch.pixel_shuffle(x, block)
    return lambda x: torch.pixel_shuffle(x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2), block)
