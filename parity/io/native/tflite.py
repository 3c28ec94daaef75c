"""LiteRT's `.tflite` file: a flatbuffer, read with the schema that LiteRT ships."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from parity.core.case import Precision
from parity.core.errors import InputError, one_line
from parity.core.tensors import Array
from parity.io.native.files import candidates, only

_DTYPES = {0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16", 9: "int8"}


def find(path: Path) -> list[Path]:
    return candidates(path, ".tflite", lambda head: head[4:8] == b"TFL3")


@dataclass(frozen=True, eq=False)
class Tensor:
    index: int
    name: str
    dtype: str
    """Empty for a type that NumPy lacks."""
    shape: tuple[int, ...]
    signature: tuple[int | None, ...]
    """`shape`, with `None` for each dynamic dimension."""
    data: Array | None
    scale: Array | None
    zero: Array | None
    axis: int
    """The one that has a scale for each index, if there are several."""


@dataclass(frozen=True)
class Operator:
    kind: str
    name: str
    """Its kind and its number, as in LiteRT's own messages. The names of tensors run to hundreds of characters."""
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Any


@dataclass(frozen=True)
class TfliteFile:
    path: Path
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    precision: Precision

    @classmethod
    def read(cls, path: Path) -> "TfliteFile":
        from ai_edge_litert import schema_py_generated as schema

        path = only(path, find(path))
        content = path.read_bytes()
        kinds = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
        try:
            model = schema.ModelT.InitFromPackedBuf(content)
            graph = model.subgraphs[0]
            tensors = [
                _tensor(index, one, model.buffers[one.buffer], content) for index, one in enumerate(graph.tensors)
            ]
            operators = []
            for index, operator in enumerate(graph.operators):
                code = model.operatorCodes[operator.opcodeIndex]
                kind = kinds.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")
                inputs = [None if place < 0 else tensors[place] for place in _listed(operator.inputs)]
                outputs = [tensors[place] for place in _listed(operator.outputs)]
                operators.append(Operator(kind, f"{kind}_{index}", inputs, outputs, operator.builtinOptions))
            taken, given = ([tensors[place] for place in _listed(end)] for end in (graph.inputs, graph.outputs))
            if not taken or not given:
                raise ValueError("it has no inputs or no outputs")
        except (struct.error, LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(f"{path}: not a readable LiteRT model; it may be cut short ({one_line(error)})") from error
        stored = [tensor for tensor in tensors if tensor.data is not None]
        precision: Precision = "fp16" if any(tensor.dtype == "float16" for tensor in stored) else "fp32"
        quantised = any(tensor.scale is not None for tensor in tensors)
        return cls(path, taken, given, operators, "int8" if quantised else precision)


def _listed(vector: Any) -> list[int]:
    return [] if vector is None else [int(entry) for entry in vector]


def _tensor(index: int, tensor: Any, buffer: Any, content: bytes) -> Tensor:
    dtype, shape = _DTYPES.get(tensor.type, ""), tuple(_listed(tensor.shape))
    signature = tuple(size if size >= 0 else None for size in _listed(tensor.shapeSignature) or shape)
    # Large buffers lie after the flatbuffer.
    raw = np.frombuffer(content, np.uint8, buffer.size, buffer.offset) if buffer.offset > 1 else buffer.data
    data = None
    if raw is not None and len(raw) and dtype and tensor.sparsity is None:
        data = np.frombuffer(raw, dtype, math.prod(shape)).reshape(shape)
    scale, zero, axis = None, None, 0
    given = tensor.quantization
    if given is not None and given.scale is not None and len(given.scale) and "float" not in dtype:
        scale, axis = np.array(given.scale, np.float32), given.quantizedDimension
        zero = np.broadcast_to(_listed(given.zeroPoint) or 0, scale.shape)
    name = (tensor.name or b"").decode(errors="replace") or f"tensor_{index}"
    return Tensor(index, name, dtype, shape, signature, data, scale, zero, axis)
