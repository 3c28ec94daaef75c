"""Graphs on their way to files. Protobuf cannot serialise more than 2 GB."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from parity.core import cache
from parity.graph.model import Graph
from parity.graph.weights import is_stub

LARGE_BYTES = 1_800_000_000


def save_graph(graph: Graph, path: Path, weights: str = "") -> None:
    """A large model's weights go beside it, in `weights` or else `<name>.data`."""
    if is_large(graph):
        _save_apart(graph, path, weights or f"{path.name}.data")
    else:
        path.write_bytes(graph.copy_model().SerializeToString())


def _save_apart(graph: Graph, path: Path, location: str) -> None:
    model = graph.draft()
    with path.with_name(location).open("wb") as file:
        for stub in filter(is_stub, model.graph.initializer):
            file.write(bytes(-file.tell() % 64))  # A runtime that maps the file keeps this alignment.
            place = {"location": location, "offset": file.tell(), "length": file.write(graph.raw(stub.name))}
            stub.ClearField("external_data")
            for key, value in place.items():
                stub.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


@contextmanager
def loadable(graph: Graph) -> Iterator[bytes | str]:
    """What a runtime can load while the block lasts: the model's bytes or, for a large one, a file."""
    if not is_large(graph):
        yield graph.copy_model().SerializeToString()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save_graph(graph, path := Path(folder, "model.onnx"))
        yield str(path)


def cached_graph(kind: str, key: str, build: Callable[[], Graph]) -> Graph:
    entry = cache.folder(kind, key, lambda entry: _save_apart(build(), entry / "model.onnx", "model.onnx.data"))
    return Graph.load(entry / "model.onnx")


def is_large(graph: Graph) -> bool:
    return graph.outline.ByteSize() + sum(array.nbytes for array in graph.weights.values()) > LARGE_BYTES
