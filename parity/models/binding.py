"""Feeding a deployment as it wants to be fed, and reading its outputs as the reference lays them out."""

from collections.abc import Mapping, Sequence

import numpy as np

from parity.core.errors import InputError
from parity.core.tensors import Array, DeviceArray, Tensors, TensorSpec
from parity.core.words import shapes_text
from parity.models.reference import Reference


def bind_inputs(reference: Reference, specs: Sequence[TensorSpec], feeds: Tensors) -> Tensors:
    """`feeds` under the deployment's names, in its types and layout, repeated to fill a fixed batch."""
    if feeds.keys() >= {spec.name for spec in specs}:
        arrays = [feeds[spec.name] for spec in specs]
    elif len(arrays := list(feeds.values())) != len(specs):
        names = ", ".join(spec.name for spec in specs)
        raise InputError(f"the deployment takes {len(specs)} inputs ({names}), the reference {len(feeds)}")
    return {spec.name: _fit(reference, spec, array) for spec, array in zip(specs, arrays, strict=True)}


def _fit(reference: Reference, spec: TensorSpec, array: Array) -> Array:
    settings = reference.case.preprocess
    if spec.dtype == "uint8" and array.dtype.kind == "f" and array.ndim == 4:  # It normalises for itself.
        shape = (3, 1, 1) if settings.layout == "nchw" else (3,)
        array = np.rint((array * np.reshape(settings.std, shape) + np.reshape(settings.mean, shape)) * settings.divisor)
    if spec.shape and spec.shape[0] and array.shape[:1] == (1,):
        array = array.repeat(spec.shape[0], 0) if spec.shape[0] > 1 else array
    layouts = [array, *(array.transpose(order) for order in _ORDERS.get(array.ndim, ()) if array.ndim == 4)]
    fitting = next((layout for layout in layouts if not spec.shape or spec.accepts(layout.shape)), None)
    if fitting is None:
        wanted = ["?" if size is None else size for size in spec.shape]
        raise InputError(
            f"the deployment's input {spec.name} is {wanted}, but it would get {list(array.shape)}; check --imgsz"
        )
    return np.ascontiguousarray(fitting, spec.dtype) if fitting.ndim else fitting.astype(spec.dtype)


_ORDERS = {3: ((0, 2, 1),), 4: ((0, 2, 3, 1), (0, 3, 1, 2))}
"""The layouts that a shape can declare: rows for columns, and channels last or first."""


def bind_outputs(
    reference: Reference,
    outputs: Mapping[str, DeviceArray],
    what: str = "the deployment",
    specs: tuple[TensorSpec, ...] = (),
) -> dict[str, DeviceArray]:
    """One sample's outputs under the reference's names, in its order and layout. Further outputs are left out."""
    specs = specs or reference.output_specs
    unused = dict(outputs)
    # Names are trusted only if all are there; otherwise each output goes to the first place that its shape fits.
    by_name = all(spec.name in outputs and _as(spec, outputs[spec.name]) is not None for spec in specs)
    bound = {}
    for spec in specs:
        views = ((name, _as(spec, unused[name])) for name in ([spec.name] if by_name else unused))
        name, view = next(((name, view) for name, view in views if view is not None), ("", None))
        if view is None:
            found = tuple(TensorSpec(name, "", tuple(tensor.shape)) for name, tensor in outputs.items())
            reference.require_family(found, what)
            raise InputError(f"{what} outputs {shapes_text(found)}, but the reference outputs {shapes_text(specs)}")
        bound[spec.name] = view
        del unused[name]
    return bound


def require_like_slots(reference: Reference, inputs: Tensors, outputs: Tensors, what: str, exact: bool) -> None:
    """Only a batch's first slot is judged, so the others, which got the same sample, must be there and agree with it.

    Unless it is `exact`, one flipped rounding may spread, and only NaN is looked for.
    """
    if any(spec.shape[:1] != (1,) for spec in reference.output_specs) or len(outputs) != len(reference.output_specs):
        return
    batch = max(len(array) if array.ndim else 1 for array in inputs.values())
    ranks = {len(spec.shape) for spec in reference.output_specs}
    for name, array in outputs.items():
        if ranks != {array.ndim} or len(array) < 2:
            continue
        if len(array) != batch:
            raise InputError(f"{what} outputs {list(array.shape)} as {name}, for a batch of {batch}")
        values = array.astype(np.float32, copy=False)
        alike = np.isclose(values, values[:1], 0.1, 0.05 if exact else 1e30, equal_nan=True)
        if (odd := np.flatnonzero(~alike.reshape(batch, -1).all(1))).size:
            raise InputError(f"{what}: given one sample in each slot of its batch, {name} differs in slot {odd[0]}")


def _as(spec: TensorSpec, tensor: DeviceArray) -> DeviceArray | None:
    return tensor if spec.accepts(tuple(tensor.shape)) else laid_out(tensor, spec.sizes)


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
            return tensor.transpose(order) if isinstance(tensor, np.ndarray) else tensor.permute(order)
    return None
