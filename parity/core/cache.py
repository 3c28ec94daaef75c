"""A cache of folders, keyed by content and shared safely between processes."""

import contextlib
import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib import metadata, util
from itertools import chain
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import xxhash

from parity.core.libraries import BUILDS
from parity.core.paths import writing

T = TypeVar("T")

DEFAULT_LIMIT_GB = 10.0

_SOURCE_SUFFIXES = (".py", ".cu", ".cuh")
_CONTENTS = ".contents"
"""In each entry: the hash of each file that it was built with."""


def root() -> Path:
    """`$PARITY_CACHE`, or `parity` in the user's cache folder."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PARITY_CACHE") or base / "parity").expanduser() / "entries"


def digest(*parts: object) -> str:
    """A hash of bytes, arrays, settings (anything with a faithful `repr`) and, for a `Path`, the file's content."""
    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, Path):
            with part.open("rb") as file:
                while block := file.read(1 << 22):
                    state.update(block)
        elif isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            state.update(part if isinstance(part, bytes | memoryview) else repr(part).encode())
        state.update(b"\0")
    return state.hexdigest()


@cache
def version(*distributions: str) -> str | None:
    """The version of the first of these distributions that is installed, without importing it."""
    names = (build for name in distributions for build in BUILDS.get(name, [name]))
    return next((found.version for name in names for found in metadata.distributions(name=name)), None)


@cache
def code(*modules: str) -> str:
    """A hash of the whole packages that these modules lie in. Every entry's key already has Parity's own."""
    specs = map(util.find_spec, sorted({module.partition(".")[0] for module in modules} - {"__main__"}))
    origins = [Path(spec.origin) for spec in specs if spec and spec.origin and spec.has_location]
    groups = (_sources(origin.parent) if origin.stem == "__init__" else [origin] for origin in origins)
    return digest(*chain.from_iterable(groups))


@cache
def _sources(package: Path) -> list[Path]:
    return sorted(
        Path(folder, name) for folder, _, names in os.walk(package) for name in names if name.endswith(_SOURCE_SUFFIXES)
    )


def folder(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The entry for `key`, which `build` fills on first use, or if it is damaged. A failed build leaves no entry."""
    entry = root() / f"{kind}-{digest(key, code(__name__))}"
    if not _is_whole(entry):
        from filelock import FileLock

        with writing(f"the cache {root().parent}", "; set PARITY_CACHE to another folder"):
            entry.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{entry}.lock"):
                if not _is_whole(entry):
                    _fill(entry, build)
    with contextlib.suppress(OSError):  # A read-only cache still serves what it has.
        os.utime(entry)
    return entry


def _is_whole(entry: Path) -> bool:
    """A damaged export or reference output would be blamed on the deployment."""
    try:
        contents = msgspec.json.decode((entry / _CONTENTS).read_bytes(), type=dict[str, str])
        return all(digest(entry / name) == expected for name, expected in contents.items())
    except (OSError, ValueError, msgspec.DecodeError):
        return False


def _fill(entry: Path, build: Callable[[Path], object]) -> None:
    scratch = Path(f"{entry}.partial")
    for leftover in (scratch, entry):
        shutil.rmtree(leftover, ignore_errors=True)
    scratch.mkdir()
    try:
        build(scratch)
        contents = {str(file.relative_to(scratch)): digest(file) for file in scratch.rglob("*") if file.is_file()}
        (scratch / _CONTENTS).write_bytes(msgspec.json.encode(contents))
        scratch.rename(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def blob(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    return (folder(kind, key, lambda entry: (entry / "blob").write_bytes(build())) / "blob").read_bytes()


def value(kind: str, key: str, shape: type[T], build: Callable[[], T]) -> T:
    """A cached value of any type that msgspec can encode."""
    return msgspec.msgpack.decode(blob(kind, key, lambda: msgspec.msgpack.encode(build())), type=shape)


def grew_since(moment: float) -> bool:
    return os.path.isdir(root()) and root().stat().st_mtime >= moment - 1  # noqa: PTH112 - false if unreadable


def prune(keep_since: float) -> None:
    """Drop the least recently used entries past `$PARITY_CACHE_GB`. Those used since `keep_since` stay."""
    room = float(os.environ.get("PARITY_CACHE_GB") or DEFAULT_LIMIT_GB) * 1e9
    try:
        entries = [(entry.stat().st_mtime, entry) for entry in root().iterdir() if entry.is_dir()]
        for used, entry in sorted(entries, reverse=True):
            room -= sum(file.stat().st_size for file in entry.rglob("*"))
            if room < 0 and used < keep_since:
                # Renamed first, so that another run never finds half an entry.
                shutil.rmtree(entry.rename(f"{entry}.{os.getpid()}.dropped"), ignore_errors=True)
                Path(f"{entry}.lock").unlink(missing_ok=True)
    except OSError:
        return  # The cache is read-only, or another run is pruning or building; the next run prunes again.
