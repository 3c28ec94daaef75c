"""Every tensor in a file or under a folder, by a name that does not depend on the format or the dump layout."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from parity.core.errors import InputError
from parity.core.tensors import Array, TensorSpec, first
from parity.io.dumps import STAGES, split_stage, stage_of
from parity.io.formats import SUFFIXES, files_in, is_raw, lone_name, raw, read_tensors, trtexec
from parity.io.formats.buffers import NotADumpError


class Entry(NamedTuple):
    path: Path
    key: str | None = None
    """`None` for the lone tensor of a file that stores no names."""

    @property
    def vagueness(self) -> int:
        """0 for a file with a header, 1 for one whose name states its shape, and 2 for neither."""
        return 1 + (raw.parse_name(self.path.stem).shape is None) if is_raw(self.path) else 0


class Catalogue:
    """Names such as `output0` in a file, and `bus/nms` or `bus/engine/output0` under a folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.ignored: list[Path] = []
        # Few files stay open, since each memory map holds a descriptor.
        self._open = lru_cache(maxsize=2)(read_tensors)
        if not root.exists():
            raise InputError(f"{root}: no such file or folder")
        self.entries: dict[str, Entry] = {}
        for name, entry in self._walk(root, ()) if root.is_dir() else self._contents(root):
            self._add(name, entry)
        if not self.entries:
            raise InputError(f"{root}: holds no dumps (.npy, .npz, .bin, .raw, .json, .safetensors)")
        self._shorten()

    def read(self, name: str, expected: TensorSpec | None = None) -> Array:
        return self._read(self.entries[name], expected)

    def _read(self, entry: Entry, expected: TensorSpec | None = None) -> Array:
        if entry.key is None:
            return first(read_tensors(entry.path, [expected] if expected else None))
        return self._open(entry.path)[entry.key]

    def _contents(self, file: Path) -> list[tuple[str, Entry]]:
        if name := lone_name(file):
            return [(name, Entry(file))]
        return [(key, Entry(file, key)) for key in self._open(file)]

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> Iterator[tuple[str, Entry]]:
        if folder.resolve() in above:
            return  # A link to a folder that holds it.
        prefix = "".join(f"{part}/" for part in folder.relative_to(self.root).parts)
        for file in files_in(folder):
            if file.is_dir():
                yield from self._walk(file, (*above, folder.resolve()))
            elif file.suffix.lower() not in SUFFIXES:
                self.ignored.append(file)
            else:
                try:
                    yield from ((prefix + name, entry) for name, entry in self._named(file))
                except NotADumpError:
                    self.ignored.append(file)

    def _named(self, file: Path) -> Iterator[tuple[str, Entry]]:
        in_stage_folder = file.parent.name.lower() in STAGES
        split = None if in_stage_folder else stage_of(file)
        for name, entry in self._contents(file):
            if entry.key is None:
                binding_at_top = file.parent == self.root and not split_stage(name)
                yield name if binding_at_top else _joined(split, name), entry
            elif file.name == trtexec.SUMMARY:
                yield name, entry
            else:
                yield f"{_joined(split, file.stem)}/{name if split else _joined(split_stage(name), name)}", entry

    def _add(self, name: str, entry: Entry) -> None:
        """A name may repeat only for a headerless copy, as is written for trtexec beside the .npy."""
        if name not in self.entries:
            self.entries[name] = entry
            return
        headed, copy = sorted((self.entries[name], entry), key=lambda entry: is_raw(entry.path))
        if not is_raw(copy.path) or self._read(headed).tobytes() != copy.path.read_bytes():
            raise InputError(f"{copy.path}: is a second, different dump of {name!r}, beside {headed.path}")
        self.entries[name] = headed

    def _shorten(self) -> None:
        """A stage's only tensor is named after the stage, as it is in `engine.npy`."""
        if self.root.is_dir():
            stages = {name: _up_to_stage(name) for name in self.entries}
            counts = Counter(stages.values())
            self.entries = {stages[n] if counts[stages[n]] == 1 else n: entry for n, entry in self.entries.items()}


def stage_in(name: str) -> str | None:
    """The stage that a name such as `bus/nms` ends in."""
    last = name.rpartition("/")[2].lower()
    return last if last in STAGES else None


def _joined(split: tuple[str, str] | None, otherwise: str) -> str:
    return "/".join(filter(None, split)) if split else otherwise


def _up_to_stage(name: str) -> str:
    parts = name.split("/")
    return next(("/".join(parts[: i + 1]) for i in (1, 0) if parts[i:] and parts[i] in STAGES), name)
