"""Large initializers, held as arrays beside a model's outline.

Protobuf copies a tensor's bytes at every reading and cannot serialise more than 2 GB. So a graph's rewrites, its
sessions and its replays all share one array, and the outline has only a stub, marked as external data.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import ModelProto, SparseTensorProto, TensorProto, helper, numpy_helper

from parity.core.tensors import Array

Weights: TypeAlias = Mapping[str, Array]

_INLINE_ELEMENTS = 1024
_TYPES = frozenset(
    {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
    | {TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2}
)
"""Wider integers may be shapes, which ONNX's tools must read. Narrower ones are packed."""


def is_stub(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def stored_as(name: str, array: Array, weights: dict[str, Array]) -> TensorProto:
    """An initializer that holds `array`; or, if that is large, a stub for it, and the array goes into `weights`."""
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    stub = TensorProto(name=name, dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
    if not is_large(stub):
        return numpy_helper.from_array(array, name)
    stub.external_data.add(key="location", value="memory")
    weights[name] = array if array.flags.c_contiguous and array.flags.writeable else array.copy()
    return stub


def taken_apart(model: ModelProto, known: Weights) -> tuple[ModelProto, dict[str, Array]]:
    """The outline of `model`, and the arrays of its stubs, of which `known` has those that were stubs before.

    As in ONNX Runtime, the last initializer of a name counts, and sparse ones become dense.
    """
    graph = model.graph
    last = {tensor.name: tensor for tensor in graph.initializer}
    weights = {name: known[name] for name, tensor in last.items() if is_stub(tensor)}
    if len(last) == len(graph.initializer) and not graph.sparse_initializer and not any(map(_is_heavy, last.values())):
        return model, weights
    for name, tensor in last.items():
        if _is_heavy(tensor):
            last[name] = stored_as(name, numpy_helper.to_array(tensor), weights)
    for sparse in graph.sparse_initializer:
        last[sparse.values.name] = stored_as(sparse.values.name, _dense(sparse), weights)
    return _with_initializers(model, list(last.values())), weights  # A new message, since one never gives memory back.


def joined(outline: ModelProto, weights: Weights) -> ModelProto:
    """A copy of `outline` that holds these of its weights."""
    model = _with_initializers(outline, list(outline.graph.initializer))
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = weights[tensor.name].tobytes()
    return model


def read_external(model: ModelProto, folder: Path, known: Weights) -> dict[str, Array]:
    """Load a model's external data. The large initializers become stubs, and their arrays are returned with `known`."""
    weights = dict(known)
    stubs = []
    for tensor in model.graph.initializer:
        if is_stub(tensor) and tensor.name in known:
            stubs.append((tensor, stored_as(tensor.name, known[tensor.name], weights)))
            tensor.ClearField("data_location")
        elif is_stub(tensor) and is_large(tensor):
            own = TensorProto()  # Some versions of ONNX leave the bytes in the tensor that they read.
            own.CopyFrom(tensor)
            stubs.append((tensor, stored_as(tensor.name, numpy_helper.to_array(own, str(folder)), weights)))
            tensor.ClearField("data_location")
    onnx.load_external_data_for_model(model, str(folder))
    for tensor, stub in stubs:
        tensor.CopyFrom(stub)
    return weights


def is_large(tensor: TensorProto) -> bool:
    return tensor.data_type in _TYPES and math.prod(tensor.dims) > _INLINE_ELEMENTS


def _is_heavy(tensor: TensorProto) -> bool:
    return tensor.HasField("raw_data") and is_large(tensor)


def _dense(sparse: SparseTensorProto) -> Array:
    values, places = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array[tuple(places.T) if places.ndim > 1 else np.unravel_index(places, array.shape)] = values
    return array


def _with_initializers(model: ModelProto, tensors: list[TensorProto]) -> ModelProto:
    def fields(message: Any, *but: str) -> dict[str, Any]:
        found = {field.name: value for field, value in message.ListFields() if field.name not in but}
        # Protobuf reads a description that is not UTF-8, as bytes, but will not take it back.
        return {name: x.decode(errors="replace") if isinstance(x, bytes) else x for name, x in found.items()}

    graph = onnx.GraphProto(**fields(model.graph, "initializer", "sparse_initializer"), initializer=tensors)
    return ModelProto(**fields(model, "graph"), graph=graph)
