"""The few operations that the adapter needs, for NumPy arrays and torch tensors alike. Gradients pass through them."""

from collections.abc import Sequence

import numpy as np

from parity.core.tensors import Array, DeviceArray

_ORDERS = {3: ((0, 2, 1),), 4: ((0, 2, 3, 1), (0, 3, 1, 2))}
"""The layouts that a shape can declare: rows for columns, and channels last or first."""


def laid_out(tensor: DeviceArray, shape: tuple[int, ...]) -> DeviceArray | None:
    """A view of `tensor` with this shape: the first slot of a batch, transposed if its own shape says so."""
    if tensor.ndim == len(shape) - 1 and shape[0] == 1:
        tensor = tensor[None]
    if tensor.ndim == len(shape) and shape[:1] == (1,):
        tensor = tensor[:1]
    if tuple(tensor.shape) == shape:
        return tensor
    for order in _ORDERS.get(tensor.ndim, ()):
        if tuple(tensor.shape[axis] for axis in order) == shape:
            return permuted(tensor, order)
    return None


def permuted(tensor: DeviceArray, order: Sequence[int]) -> DeviceArray:
    return tensor.transpose(order) if isinstance(tensor, np.ndarray) else tensor.permute(tuple(order))


def floats(tensor: DeviceArray) -> DeviceArray:
    return tensor.astype(np.float32, copy=False) if isinstance(tensor, np.ndarray) else tensor.float()


def beside(tensor: DeviceArray, constant: Array) -> DeviceArray:
    """`constant`, as the same kind of array as `tensor` and on its device."""
    if isinstance(tensor, np.ndarray):
        return constant
    import torch

    return torch.from_numpy(constant).to(tensor.device)


def joined(tensors: Sequence[DeviceArray]) -> DeviceArray:
    """Along the first axis."""
    if isinstance(tensors[0], np.ndarray):
        return np.concatenate(tensors)
    import torch

    return torch.cat(list(tensors))


def smaller(a: DeviceArray, b: DeviceArray) -> DeviceArray:
    return np.minimum(a, b) if isinstance(a, np.ndarray) else a.minimum(b)


def log(x: DeviceArray) -> DeviceArray:
    return np.log(x) if isinstance(x, np.ndarray) else x.log()


def sigmoid(x: DeviceArray) -> DeviceArray:
    return 1 / (1 + np.exp(-np.maximum(x, -80))) if isinstance(x, np.ndarray) else x.sigmoid()


def softmax(x: DeviceArray, axis: int = 0) -> DeviceArray:
    if not isinstance(x, np.ndarray):
        return x.softmax(axis)
    raised = np.exp(x - x.max(axis, keepdims=True))
    return raised / raised.sum(axis, keepdims=True)


def finite(array: Array) -> Array:
    """As contiguous float32, with 0 for NaN and infinity, and nothing so large that its square would overflow."""
    array = np.ascontiguousarray(array, np.float32)
    tame = np.abs(array) < 1e12
    return array if tame.all() else np.where(tame, array, np.float32(0))


def mismatch(wanted: Array, got: Array, least: float = 1e-30) -> float:
    """0 if they are equal, and about 1 if they have nothing to do with each other. A norm under `least` is noise."""
    wanted, got = finite(wanted), finite(got)
    sizes = (float(np.linalg.norm(side.ravel())) for side in (wanted - got, wanted, got))
    return next(sizes) / max(*sizes, least)
