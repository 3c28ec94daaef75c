"""Reading an ONNX file without parsing its weights.

Protobuf copies each weight three times on the way to an array. The file's framing is simple enough to step over them.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

from parity.core.tensors import Array
from parity.graph.weights import is_large, stored_as

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
"""Field numbers in onnx.proto: of a model, of a graph and of a tensor."""
_FIXED_SIZES = {1: 8, 5: 4}
_SMALL = 1024


def read_model(path: Path, with_weights: bool = True) -> tuple[ModelProto, dict[str, Array]]:
    """The model with a stub for each large initializer, and their arrays. External data is not read."""
    weights: dict[str, Array] = {}
    model = ModelProto()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for number, start, body, end in _fields(data, 0, len(data)):
            if number != _GRAPH:
                model.MergeFromString(data[start:end])
                continue
            merged = body
            for inner, first, content, last in _fields(data, body, end):
                if inner == _INITIALIZER and last - content > _SMALL:
                    model.graph.MergeFromString(data[merged:first])
                    model.graph.initializer.append(_tensor(data, content, last, weights if with_weights else None))
                    merged = last
            model.graph.MergeFromString(data[merged:end])
    return model, weights


def _tensor(data: mmap.mmap, start: int, end: int, weights: dict[str, Array] | None) -> TensorProto:
    for number, first, content, last in _fields(data, start, end):
        if number == _RAW_DATA and is_large(tensor := TensorProto.FromString(data[start:first] + data[last:end])):
            if weights is None:
                return tensor
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            array = np.frombuffer(data, np.uint8, last - content, content).copy().view(dtype)
            return stored_as(tensor.name, array.reshape(tuple(tensor.dims)), weights)
        if first - start > _SMALL:  # Its values are stored one by one.
            break
    return TensorProto.FromString(data[start:end])


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, where its content starts, and where it ends."""
    while at < end:
        tag, content = _varint(data, at)
        if (kind := tag & 7) in _FIXED_SIZES:
            last = content + _FIXED_SIZES[kind]
        elif kind == 0:
            last = _varint(data, content)[1]
        else:
            size, content = _varint(data, content)
            last = content + size
        if kind not in (0, 1, 2, 5) or tag < 8 or last > end:
            raise ValueError("it is cut short, or in another format")
        yield tag >> 3, at, content, last
        at = last


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= ((byte := data[at + place]) & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise ValueError("it is in another format")
