"""Models on their way to files, runtimes and ONNX's own tools. Protobuf cannot serialise more than 2 GB."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from parity.core import cache
from parity.graph.model import Graph

LARGE_BYTES = 1_800_000_000
_HEAVY_BYTES = 64_000_000
"""From here on, serialising and parsing the weights takes several times as long as mapping them from a file."""
_INLINE_BYTES = 1024


def save_model(model: onnx.ModelProto, path: Path, weights: str = "") -> None:
    """A large model's weights go beside it, in `weights` or else `<name>.data`. The model itself is left as it is."""
    if is_large(model):
        _save_apart(model, path, weights or f"{path.name}.data")
    else:
        path.write_bytes(model.SerializeToString())


def _save_apart(model: onnx.ModelProto, path: Path, location: str) -> None:
    light = _without_weights(model)
    with path.with_name(location).open("wb") as file:
        for full, stub in zip(model.graph.initializer, light.graph.initializer, strict=True):
            if stub.data_location == onnx.TensorProto.EXTERNAL:
                file.write(bytes(-file.tell() % 64))  # Mapped weights keep the alignment that they have here.
                place = {"location": location, "offset": file.tell(), "length": file.write(full.raw_data)}
                for key, value in place.items():
                    stub.external_data.add(key=key, value=str(value))
    path.write_bytes(light.SerializeToString())


@contextmanager
def loadable(model: onnx.ModelProto, maps_files: bool = False) -> Iterator[bytes | str]:
    """What a runtime can load while the block lasts: the model's bytes or, for a large one, a file."""
    if not (_is_heavy(model) if maps_files else is_large(model)):
        yield model.SerializeToString()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _save_apart(model, path := Path(folder, "model.onnx"), "weights")
        yield str(path)


def through(tool: Callable[[onnx.ModelProto], onnx.ModelProto], model: onnx.ModelProto) -> onnx.ModelProto:
    """Apply one of ONNX's tools that serialise a model but do not read its weights."""
    if not _is_heavy(model):
        return tool(model)
    result, weights = tool(_without_weights(model)), {tensor.name: tensor for tensor in model.graph.initializer}
    for tensor in result.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(weights[tensor.name])
    return result


def cached_graph(kind: str, key: str, build: Callable[[], onnx.ModelProto]) -> Graph:
    return Graph.load(cache.folder(kind, key, lambda entry: save_model(build(), entry / "model.onnx")) / "model.onnx")


def is_large(model: onnx.ModelProto) -> bool:
    return sum(map(_bytes, model.graph.initializer)) > LARGE_BYTES


def _is_heavy(model: onnx.ModelProto) -> bool:
    return sum(map(_bytes, model.graph.initializer)) > min(_HEAVY_BYTES, LARGE_BYTES)


def _bytes(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    light = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    light.metadata_props.extend(model.metadata_props)
    light.graph.name = model.graph.name
    for field in ("node", "input", "output", "value_info"):
        getattr(light.graph, field).extend(getattr(model.graph, field))
    for tensor in model.graph.initializer:
        if _bytes(tensor) > _INLINE_BYTES and tensor.HasField("raw_data"):
            external = onnx.TensorProto.EXTERNAL
            light.graph.initializer.add(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, data_location=external
            )
        else:
            light.graph.initializer.append(tensor)
    return light
