"""Reading tensors from the files that deployments write. Large files are memory-mapped, and nothing is unpickled."""

import json
from collections.abc import Sequence
from pathlib import Path

from parity.core.errors import InputError, one_line
from parity.core.tensors import Tensors, TensorSpec
from parity.io.formats import npy, polygraphy, raw, trtexec
from parity.io.formats.buffers import MAX_UNPACKED_BYTES, PICKLED, NotADumpError, check_size, mapped, unique
from parity.io.formats.safetensors import read_safetensors

ARCHIVES = (".npz", ".safetensors")
_PICKLES = (".pkl", ".pickle", ".pt", ".pth")
SUFFIXES = (".npy", *ARCHIVES, ".json", *raw.SUFFIXES, *_PICKLES)
"""Files that are taken for dumps. Pickles are among them so that they are refused, not overlooked."""


def read_tensors(path: Path | str, expected: Sequence[TensorSpec] | None = None) -> Tensors:
    """The tensors in a file, read-only and as stored. A lone unnamed tensor is keyed by `lone_name`.

    `expected` gives shape and type to a headerless file, where its name does not; other formats ignore it.
    """
    path = Path(path)
    try:
        tensors = _read(path, expected or ())
        if not tensors:
            raise InputError("is empty: it holds no tensors")
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path}: is too large for the memory that is left") from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path}: is truncated or corrupt ({one_line(error)})") from None
    return tensors


def is_raw(path: Path) -> bool:
    return path.suffix.lower() in raw.SUFFIXES


def lone_name(path: Path) -> str | None:
    """The name of the tensor in a file whose format stores none: the stem, less a stated shape and type."""
    if is_raw(path):
        return raw.parse_name(path.stem).name
    return path.stem if path.suffix.lower() == ".npy" else None


def files_in(folder: Path) -> list[Path]:
    """A folder's entries, less hidden ones and the debug tensors that trtexec's summary stands for."""
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    if folder / trtexec.SUMMARY not in entries:
        return entries
    return [entry for entry in entries if trtexec.without_counter(entry.stem) == entry.stem]


def _read(path: Path, expected: Sequence[TensorSpec]) -> Tensors:
    if path.exists() and not path.is_file():
        raise InputError("is not a regular file")
    data, suffix = mapped(path), path.suffix.lower()
    start = bytes(data[:8])
    if start.startswith(npy.MAGIC):
        return {lone_name(path) or path.stem: npy.read_npy(data)}
    if start.startswith(npy.ARCHIVE_MAGIC):
        return npy.read_npz(path, data)
    if is_raw(path):
        return raw.read_raw(path.stem, data, expected)
    if not data:
        raise InputError("is empty")
    if suffix == ".safetensors":
        return read_safetensors(data)
    if suffix in _PICKLES or start.startswith(b"\x80"):
        raise InputError(PICKLED)
    if suffix in (".npy", ".npz"):
        raise InputError(f"is truncated or corrupt: it has no {suffix} header")
    if suffix == ".json" or start.lstrip().startswith((b"{", b"[")):
        return _read_json(path, data)
    raise NotADumpError("is in no format that Parity reads (.npy, .npz, .bin, .raw, .json, .safetensors)")


def _read_json(path: Path, data: memoryview) -> Tensors:
    check_size(len(data), MAX_UNPACKED_BYTES, "its JSON")
    match json.loads(trtexec.mend(bytes(data)), object_pairs_hook=unique):
        case {"lst": list(runners)}:
            return unique(polygraphy.results(runners))
        case {"outputs": dict(outputs), "polygraphy_class": _}:
            return unique(polygraphy.iterations([outputs]))
        case {"tensors": [{"name": _, "shape": _}, *_] as entries}:
            return unique(trtexec.debug_tensors(path.parent, entries))
        case [{"dimensions": _}, *_] as entries:
            return unique(trtexec.outputs(entries))
        case [dict(feeds), *_] as runs if any(isinstance(v, dict) and "polygraphy_class" in v for v in feeds.values()):
            return unique(polygraphy.iterations(runs))
    raise NotADumpError("is JSON, but neither trtexec's outputs or debug summary nor Polygraphy's saved tensors")
