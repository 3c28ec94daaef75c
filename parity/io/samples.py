"""Finding the files that `--images` names, and reading them one at a time."""

import copy
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np

from parity.core import cache
from parity.core.errors import InputError, one_line
from parity.core.tensors import Array, Sample, Tensors
from parity.io.text import read_text

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


class Samples(Sequence[Sample]):
    """Files under unique names, each read when it is asked for."""

    noun = "image"
    generated = False
    """They are not real inputs, so they cannot show what quantisation costs."""

    def __init__(self, paths: dict[str, Path], read: Callable[[Path], Array]) -> None:
        self.paths, self.names, self._read = paths, list(paths), read

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.named, self.names)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> "Samples": ...
    def __getitem__(self, index: int | slice) -> "Sample | Samples":
        return self.only(self.names[index]) if isinstance(index, slice) else self.named(self.names[index])

    def named(self, name: str) -> Sample:
        return Sample(name, self.paths[name], self._read(self.paths[name]))

    def only(self, names: Sequence[str]) -> "Samples":
        some = copy.copy(self)
        some.paths, some.names = {name: self.paths[name] for name in names}, list(dict.fromkeys(names))
        return some

    def digest(self, name: str) -> str:
        """A hash of one input's content."""
        return cache.digest(self.paths[name])

    @property
    def key(self) -> str:
        """A hash of every name and content."""
        return cache.digest(self.names, *map(self.digest, self.names))


@dataclass(frozen=True)
class TensorSample(Sample):
    """An input that needs no preprocessing. Its image is empty."""

    tensors: Tensors


class TensorSamples(Samples):
    """Inputs that `load` makes from their names. Several may come from one file."""

    noun = "input"

    def __init__(self, paths: dict[str, Path], load: Callable[[str], Tensors], generated: bool = False) -> None:
        self.paths, self.names, self._load, self.generated = paths, list(paths), load, generated

    def named(self, name: str) -> TensorSample:
        return TensorSample(name, self.paths[name], np.empty((0, 0, 3), np.uint8), self._load(name))

    def digest(self, name: str) -> str:
        tensors = self._load(name)
        return cache.digest(*tensors, *tensors.values())


def find_samples(source: str, suffixes: Collection[str], read: Callable[[Path], Array]) -> Samples:
    """The files with these suffixes in a folder, glob, list file or data set YAML, sorted by name."""
    paths = sorted(set(_expand(Path(source).expanduser(), suffixes)), key=lambda path: (path.name, path))
    if not paths:
        raise InputError(f"{source}: holds no {', '.join(sorted(suffixes))} files")
    return Samples(dict(zip(_names(paths), paths, strict=True)), read)


def _expand(source: Path, suffixes: Collection[str]) -> list[Path]:
    suffix = source.suffix.lower()
    if source.is_dir():
        return _in_folder(source, suffixes)
    if not source.exists():
        if matches := _matches(source):
            return [path for path in matches if path.suffix.lower() in suffixes and path.is_file()]
        raise InputError(f"{source}: no such file or folder")
    if suffix in suffixes:
        return [source]
    if suffix in (".yaml", ".yml"):
        return [path for part in _validation_split(source) for path in _expand(part, suffixes)]
    if suffix in _ARCHIVES:
        raise InputError(f"{source}: is an archive; unpack it, and give its folder")
    return _listed(source, suffixes)


def _matches(pattern: Path) -> list[Path]:
    """A folder that exists is taken as it is spelled, though its name may hold brackets."""
    base = next((folder for folder in pattern.parents if folder.is_dir()), Path())
    found = glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207 - skips hidden files
    return [base / name for name in found]


def _in_folder(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Its own files; if it has none, those of its subfolders. Hidden files, such as macOS's `._a.jpg`, are left out."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    own = [entry for entry in entries if entry.suffix.lower() in suffixes and not entry.is_dir()]
    return own or [path for entry in entries if entry.is_dir() for path in _in_folder(entry, suffixes)]


def _listed(file: Path, suffixes: Collection[str]) -> list[Path]:
    paths = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        entry = line.replace("\0", " ").strip().strip('"').replace("\\", "/")
        entry = os.path.expanduser(entry)  # noqa: PTH111 - `Path` would refuse `~a.jpg`
        if entry and not entry.startswith("#"):
            path = next((path for path in (file.parent / entry, Path(entry)) if os.path.isfile(path)), None)  # noqa: PTH113
            if path is None or path.suffix.lower() not in suffixes:
                raise InputError(f"{file}, line {number}: {entry[:200]!r} is not an existing input file")
            paths.append(path)
    return paths


def read_data_set(file: Path) -> dict[str, Any]:
    """An Ultralytics data set YAML."""
    import yaml

    try:
        content = yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise InputError(f"{file}: not valid YAML ({one_line(error)})") from error
    if not isinstance(content, dict) or not content.get("val"):
        raise InputError(f"{file}: a data set file needs a `val` entry")
    return content


def _validation_split(file: Path) -> list[Path]:
    """`path` may be relative to the file, to the folder that holds the data set, or to the working folder."""
    content = read_data_set(file)
    root = Path(os.path.expanduser(str(content.get("path") or "").replace("\\", "/")))  # noqa: PTH111
    bases = file.parent / root, file.parent.parent / root, root, file.parent
    found = []
    for entry in content["val"] if isinstance(content["val"], list) else [content["val"]]:
        entry = str(entry).replace("\\", "/")
        # Roboflow writes `../valid/images` for a folder beside the file.
        places = [base / form for form in (entry, entry.removeprefix("../")) for base in bases]
        if (place := next((place for place in places if place.exists()), None)) is None:
            raise InputError(f"{file}: its `val` entry {entry!r} does not exist")
        found.append(place)
    return found


def _names(paths: list[Path]) -> list[str]:
    """Each file's stem; where stems repeat, its path below the common folder, as `cat__1.jpg`."""
    stems = Counter(path.stem.casefold() for path in paths)
    common = os.path.commonpath([path.absolute().parent for path in paths])
    names = [
        re.sub(r"[\\/]", "__", os.path.relpath(path, common)) if stems[path.stem.casefold()] > 1 else path.stem
        for path in paths
    ]
    # A name goes into JSON, which a file name that is not UTF-8 could not.
    names = [re.sub(r"[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 255:02x}", name) for name in names]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two inputs would both be named {repeated[0]!r}; rename one")
    return names
