"""trtexec's `--exportOutput` and `--saveAllDebugTensors`, once their JSON is parsed. Its bindings are `raw`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from parity.core.errors import InputError
from parity.core.tensors import Array
from parity.io.formats.buffers import checked_shape, dtype_named, mapped, view
from parity.io.formats.npy import read_npy

SUMMARY = "tensor_summary.json"

_BARE_WORD = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|-?nan(?:\(\w*\))?|inf')


def mend(text: bytes) -> bytes:
    """Valid input for `json`: trtexec prints `nan` and `inf` as C++ streams do."""
    if b"nan" not in text and b"inf" not in text:
        return text
    return _BARE_WORD.sub(
        lambda word: word[0] if word[0][:1] == b'"' else b"Infinity" if word[0] == b"inf" else b"NaN", text
    )


def file_safe(name: str) -> str:
    """A tensor's name as trtexec puts it in a file's."""
    return re.sub(r"[^A-Za-z0-9._,-]", "_", name)


def without_counter(stem: str) -> str:
    """The part of a debug tensor's file name that comes from the tensor's."""
    return re.sub(r"^\d{4}_(.+?)(_to_float|_to_int8)?$", r"\1", stem)


def outputs(entries: list[Any]) -> Iterator[tuple[str, Array]]:
    for entry in entries:
        name, values, shape = str(entry["name"]), np.array(entry["values"]), _shape(entry["dimensions"])
        if values.dtype.kind not in "bif":
            raise InputError(f"has values for {name!r} that are not numbers")
        if values.size != math.prod(shape):
            raise InputError(f"has {values.size:,} values for {name!r}, whose shape is {list(shape)}")
        # The file states no type, and prints the float 1.0 as 1. Only integers that float32 would round stay such.
        exact = values.dtype.kind == "i" and np.abs(values).max(initial=0) > 1 << 24
        yield name, (values if exact else values.astype(np.float32)).reshape(shape)


def debug_tensors(folder: Path, entries: list[Any]) -> Iterator[tuple[str, Array]]:
    for entry in entries:
        listed = entry.get("files") or []
        names = listed.values() if isinstance(listed, dict) else listed
        files = {Path(name).suffix: folder / Path(name).name for name in names}
        file = files.get(".npy") or files.get(".raw")
        if file is None or not file.is_file():
            raise InputError(f"lists {entry['name']!r}, which has no .npy or .raw file beside it")
        try:
            data = mapped(file)
            raw = file.suffix == ".raw"
            yield (
                entry["name"],
                view(data, dtype_named(entry["type"]), _shape(entry["shape"])) if raw else read_npy(data),
            )
        except InputError as error:
            raise InputError(f"lists {file.name}, which {error}") from None


def _shape(stated: Any) -> tuple[int, ...]:
    return checked_shape([int(length) for length in re.findall(r"-?\d+", str(stated))], 4)
