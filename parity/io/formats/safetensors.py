"""safetensors. Its own library would copy each tensor, and gives NumPy no BF16."""

import json

from parity.core.errors import InputError
from parity.core.tensors import Tensors
from parity.io.formats.buffers import dtype_named, unique, view

_LONGEST_HEADER = 100_000_000


def read_safetensors(data: memoryview) -> Tensors:
    end = 8 + int.from_bytes(data[:8], "little")
    if end > min(len(data), _LONGEST_HEADER):
        raise InputError("is truncated, or is no safetensors file")
    header = json.loads(bytes(data[8:end]), object_pairs_hook=unique)
    header.pop("__metadata__", None)
    tensors, body, position = {}, data[end:], 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, stop = entry["data_offsets"]
        if start != position:
            raise InputError(f"is corrupt: tensor {name!r} does not begin where the one before it ends")
        tensors[name], position = view(body[start:stop], dtype_named(entry["dtype"]), entry["shape"]), stop
    if position != len(body):
        raise InputError(f"is too long: {len(body) - position:,} bytes follow its last tensor")
    return tensors
