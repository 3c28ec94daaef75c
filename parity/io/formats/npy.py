"""NumPy's .npy and .npz, as NumPy and cnpy write them.

`np.load` would reject cnpy's half type, hide a duplicate key and copy every member of an archive.
"""

import ast
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from parity.core.errors import InputError
from parity.core.tensors import Array, Tensors
from parity.io.formats.buffers import MAX_UNPACKED_BYTES, PICKLED, check_size, unique, view

MAGIC = b"\x93NUMPY"
ARCHIVE_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")

_LONGEST_HEADER = 10_000
_CHECKSUM_UP_TO = 64 << 20
"""A checksum over a larger member would take several times as long as comparing it."""


def read_npy(data: memoryview) -> Array:
    if data[:6] != MAGIC:
        raise InputError("is truncated" if MAGIC.startswith(data[:6]) else "has no .npy header")
    start = 10 if data[6:7] == b"\x01" else 12
    end = start + int.from_bytes(data[8:start], "little")
    if end > len(data):
        raise InputError("is truncated within its header")
    try:
        header = ast.literal_eval(str(data[start : min(end, _LONGEST_HEADER)], "latin-1").strip())
        descriptor, shape, fortran = header["descr"], header["shape"], header["fortran_order"]
        # cnpy writes '?' for a type that it does not know, and CUDA's half is the usual one of two bytes.
        dtype = np.dtype("<f2" if descriptor == "<?2" else descriptor)
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError):
        raise InputError("has a corrupt .npy header, or an element type that NumPy does not know") from None
    if dtype.hasobject:
        raise InputError(PICKLED)
    if dtype.kind not in "biuf":
        raise InputError(f"holds {dtype.str} elements, which are not real numbers; save BF16 or FP8 as float32")
    try:
        return view(data[end:], dtype, shape, bool(fortran))
    except InputError as error:
        # cnpy pads its header to 16 bytes, and overwrites data when an append makes the header grow.
        if str(error).startswith("is truncated") and len(data) - end + 16 == np.prod(shape) * dtype.itemsize:
            raise InputError(f"{error}; appending with cnpy loses 16 bytes so, write one file per frame") from None
        raise


def read_npz(path: Path, data: memoryview) -> Tensors:
    try:
        with zipfile.ZipFile(path) as archive:
            members = unique(
                (
                    (member.filename.removesuffix(".npy"), member)
                    for member in archive.infolist()
                    if not member.is_dir()
                ),
                "; cnpy's append mode adds a second member for a key that is there already",
            )
            if any(name.endswith(".pkl") for name in members):
                raise InputError(PICKLED)
            packed = sum(member.file_size for member in members.values() if member.compress_type)
            check_size(packed, MAX_UNPACKED_BYTES, "its compressed content")
            return {name: _member(archive, member, data) for name, member in members.items()}
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError) as error:
        raise InputError(f"is a truncated or corrupt archive ({error})") from None


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, data: memoryview) -> Array:
    if member.compress_type:
        with archive.open(member) as file:
            content = memoryview(file.read(member.file_size))  # No further than it declares, whatever it holds.
    else:
        start = member.header_offset + 30 + sum(struct.unpack_from("<HH", data, member.header_offset + 26))
        content = data[start : start + member.file_size]
        if len(content) <= _CHECKSUM_UP_TO and zlib.crc32(content) != member.CRC:
            raise zipfile.BadZipFile(f"wrong checksum for {member.filename!r}")
    try:
        return read_npy(content)
    except InputError as error:
        raise InputError(f"member {member.filename!r} {error}") from None
