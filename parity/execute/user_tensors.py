"""Bringing the user's tensors into the reference's shapes. A layout that a shape declares is no fault."""

import numpy as np

from parity.core.errors import InputError
from parity.core.tensors import Array, Tensors, TensorSpec, first, specs_of
from parity.core.words import shapes_text
from parity.models.adapter import laid_out
from parity.stages.base import Stage
from parity.stages.classes import TopFive
from parity.stages.detection import has_rows
from parity.stages.masks import Masks
from parity.stages.preprocess import Preprocess

_MOST_ROWS = 200_000
_SIDES = range(16, 8193)


def expected_specs(stage: Stage | None, right: Tensors) -> tuple[TensorSpec, ...]:
    """What a headerless file of this stage holds. The engine is no `Stage`, and goes by `None`."""
    specs = specs_of(right)
    if has_rows(stage) or isinstance(stage, Masks | TopFive):
        rest = (6,) if has_rows(stage) else specs[0].shape[1:]
        return (TensorSpec(specs[0].name, specs[0].dtype, (None, *rest)),)
    return specs


def shaped(stage: Stage | None, right: Tensors, tensors: Tensors, what: object) -> Tensors:
    """`tensors` under the names and in the layout of `right`. `what` is the file or function to name in an error."""
    found = shapes_text(tensors.values()) or "empty"
    if odd := [array.dtype for array in tensors.values() if array.dtype.kind in "cOSUMm"]:
        raise InputError(f"{what}: holds {odd[0].name}, not real numbers")
    if stage is None or len(right) > 1:
        result = _outputs(right, tensors)
    else:
        array = _lone(stage, first(right), first(tensors)) if len(tensors) == 1 else None
        result = None if array is None else {next(iter(right)): array}
    if result is None:
        specs = expected_specs(stage, right)
        wanted = " and ".join(f"[{', '.join(str(n or 'N') for n in spec.shape)}]" for spec in specs)
        raise InputError(f"{what}: unexpected shape {found}; {stage.name if stage else 'the engine'} gives {wanted}")
    if has_rows(stage) and len(first(result)) > _MOST_ROWS:
        raise InputError(f"{what}: more than the limit of {_MOST_ROWS:,} rows")
    return result


def _fitted(array: Array, shape: tuple[int, ...]) -> Array | None:
    if array.size != np.prod(shape):
        return None
    plain = np.squeeze(array)
    if plain.ndim <= 1 or plain.shape == tuple(n for n in shape if n != 1):
        return array.reshape(shape)
    return laid_out(array, shape)


def _outputs(right: Tensors, tensors: Tensors) -> Tensors | None:
    """Names are trusted only if all are there; otherwise each output goes to the first place that its shape fits."""
    unused, by_name, bound = dict(tensors), tensors.keys() >= right.keys(), {}
    for name, wanted in right.items():
        keys = sorted(unused, key=lambda key: key != name) if by_name else unused
        views = ((key, _fitted(unused[key], wanted.shape)) for key in keys)
        key, view = next((entry for entry in views if entry[1] is not None), ("", None))
        if view is None:
            return None
        bound[name] = np.ascontiguousarray(view)
        del unused[key]
    return bound


def _lone(stage: Stage, right: Array, array: Array) -> Array | None:
    if has_rows(stage):
        return _rows(array, (6, right.shape[1]))
    if isinstance(stage, TopFive):
        rows = _rows(array, (2,))
        return rows if rows is not None and 0 < len(rows) <= len(right) else None
    if isinstance(stage, Masks):
        return array.reshape(-1, *stage.size) if not array.size or array.shape[-2:] == stage.size else None
    if (fitted := _fitted(array, right.shape)) is not None or not isinstance(stage, Preprocess):
        return None if fitted is None else np.ascontiguousarray(fitted)
    # An image of another size is a fault to be named, not bad input.
    array, planar = array[0] if array.ndim == 4 and len(array) == 1 else array, stage.settings.layout == "nchw"
    axis = next((axis for axis in (0, 2) if array.ndim == 3 and array.shape[axis] == 3), None)
    if axis is None or not all(side in _SIDES for side in np.delete(array.shape, axis).tolist()):
        return None
    return np.ascontiguousarray(np.moveaxis(array, axis, 0 if planar else 2))[None]


def _rows(array: Array, widths: tuple[int, ...]) -> Array | None:
    """Less the rows of zeros, or of score 0 and class -1, that fill up a buffer of fixed size."""
    if not array.size:
        return np.empty((0, widths[0]), np.float32)
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim == 1 and array.size % widths[0] == 0:
        array = array.reshape(-1, widths[0])
    if array.ndim == 2 and array.shape[1] not in widths:
        array = array.T
    if array.ndim != 2 or array.shape[1] not in widths:
        return None
    used = np.flatnonzero(array[:, :5].any(1)) if widths[0] == 6 else [len(array)]
    array = array[: used[-1] + 1 if len(used) else 0]
    # Two-byte integers may be the bits of halves, which has to stay visible.
    return np.ascontiguousarray(array, None if array.dtype.kind in "iu" and array.itemsize == 2 else np.float32)
