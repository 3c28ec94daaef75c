"""The dump layout: `DIR/<image stem>/<stage>.npy`, or `DIR/<image stem>.npz` keyed by stage."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parity.core.errors import InputError
from parity.core.paths import atomic
from parity.core.tensors import Array, Tensors, TensorSpec, first, to_numpy
from parity.io.formats import ARCHIVES, SUFFIXES, files_in, is_raw, lone_name, raw, read_tensors, trtexec

__all__ = ["STAGES", "DumpFolder", "read_tensors", "split_stage", "stage_of", "write_npy", "write_raw", "write_stage"]

STAGES = ("preprocess", "engine", "decode", "nms", "restore", "masks")


def stage_file(stage: str, tensors: Tensors) -> str:
    return f"{stage}.{'npy' if len(tensors) == 1 else 'npz'}"


def write_stage(folder: Path, stem: str, stage: str, tensors: Tensors) -> Path:
    """Write `folder/stem/stage.npy`, or `stage.npz` for several tensors, and return the path."""
    path = folder / stem / stage_file(stage, tensors)
    if len(tensors) == 1:
        write_npy(path, first(tensors))
        return path
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, tensor in tensors.items():
            array = _plain(tensor)
            # cnpy cannot find the members after a ZIP64 one, and `np.savez` makes each of them so.
            with archive.open(f"{name}.npy", "w", force_zip64=array.nbytes > zipfile.ZIP64_LIMIT - 4096) as member:
                np.save(member, array, allow_pickle=False)
    return path


def write_npy(path: Path, tensor: Array) -> None:
    """C-ordered and little-endian, as cnpy needs it. BF16 and FP8, which the format lacks, widen to float32."""
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.save(file, _plain(tensor), allow_pickle=False)


def write_raw(path: Path, tensor: Array) -> None:
    """Headerless bytes in the tensor's own type, as `trtexec --loadInputs` reads them."""
    array = to_numpy(tensor)
    with atomic(path) as scratch:
        scratch.write_bytes((array if array.dtype.isnative else _plain(array)).tobytes())


def _plain(tensor: Array) -> Array:
    array = to_numpy(tensor)
    standard = issubclass(array.dtype.type, np.number | np.bool_)
    return np.asarray(array, array.dtype.newbyteorder("<") if standard else np.float32, order="C")


def split_stage(name: str, stages: Sequence[str] = STAGES) -> tuple[str, str] | None:
    """The stage and the tensor's own name in `engine`, `engine.output0` or `Engine/output0`; else `None`."""
    stage, *rest = re.split(r"[./]", name, maxsplit=1)
    return (stage.lower(), "".join(rest)) if stage.lower() in stages else None


def stage_of(file: Path, stages: Sequence[str] = STAGES) -> tuple[str, str] | None:
    """As `split_stage`, for a file in an image's folder. trtexec's bindings are the engine's input and outputs."""
    binding = raw.parse_name(file.stem) if is_raw(file) else None
    if binding and binding.role:
        return ("engine", binding.name) if binding.role == "output" else ("preprocess", "")
    return split_stage(lone_name(file) or file.stem, stages) if file.suffix.lower() in SUFFIXES else None


class _Part(NamedTuple):
    path: Path
    name: str = ""
    """Of the tensor, where it is one of the stage's several."""
    key: str | None = None
    """The member of an archive that holds several stages."""


class DumpFolder:
    """The stage dumps under one folder, in either layout, any format and any letter case."""

    def __init__(self, path: Path | str, stages: Sequence[str] = STAGES) -> None:
        self.path = Path(path)
        self.unrecognised: list[str] = []
        """Files and keys that belong to no stage, relative to the folder."""
        self._order = list(stages)
        self._parts: dict[str, dict[str, list[_Part]]] = {}
        for entry in files_in(self.path):
            if entry.is_dir():
                self._scan_image(entry)
            elif entry.suffix.lower() in ARCHIVES:
                self._scan_archive(entry)
            else:
                self._skip(entry)

    @property
    def stems(self) -> list[str]:
        return sorted(self._parts)

    def find(self, stem: str) -> str | None:
        """The folder's own spelling of `stem`."""
        alike = [stem] if stem in self._parts else [known for known in self._parts if known.lower() == stem.lower()]
        return alike[0] if len(alike) == 1 else None

    def stages(self, stem: str | None = None) -> list[str]:
        """In pipeline order: those of one image, or of any."""
        images = self._parts.values() if stem is None else [self._image(stem)]
        return [stage for stage in self._order if any(stage in image for image in images)]

    def source(self, stem: str, stage: str) -> Path:
        """The file to name in a message about this dump."""
        if stage not in self._image(stem):
            raise InputError(f"{self.path}: has no {stage} dump for the image {stem!r}")
        return self._image(stem)[stage][0].path

    def read(self, stem: str, stage: str, expected: Sequence[TensorSpec] | None = None) -> Tensors:
        """Copies of a stage's tensors, as stored; a lone unnamed one is keyed by the stage.

        `expected` shapes headerless files and orders the tensors that bear its names. Shapes are not checked.
        """
        self.source(stem, stage)
        specs = list(expected or ())
        tensors: Tensors = {}
        origins: dict[str, Path] = {}
        for part in sorted(self._image(stem)[stage], key=_reading_order):
            named = [spec for spec in specs if trtexec.file_safe(spec.name) == trtexec.file_safe(part.name)]
            found = read_tensors(part.path, named or specs)
            if part.key is not None or (len(found) == 1 and lone_name(part.path)):
                found = {named[0].name if named else part.name or stage: found[part.key] if part.key else first(found)}
            for name, tensor in found.items():
                if name in tensors and tensor.tobytes() != tensors[name].tobytes():
                    raise InputError(f"{part.path}: is a second, different dump of {name!r}, beside {origins[name]}")
                tensors.setdefault(name, np.array(tensor, tensor.dtype.newbyteorder("="), order="C"))
                origins.setdefault(name, part.path)
        if stage in tensors and len(tensors) > 1 and len(paths := sorted(set(origins.values()))) > 1:
            raise InputError(f"{paths[1]}: is a second dump of {stage}, beside {paths[0]}; remove the stale one")
        if {spec.name for spec in specs} == set(tensors):
            return {spec.name: tensors[spec.name] for spec in specs}
        return tensors

    def _image(self, stem: str) -> dict[str, list[_Part]]:
        return self._parts.get(self.find(stem) or "", {})

    def _add(self, stem: str, stage: str, part: _Part) -> None:
        self._parts.setdefault(stem, {}).setdefault(stage, []).append(part)

    def _skip(self, entry: Path, key: str = "") -> None:
        self.unrecognised.append(entry.relative_to(self.path).as_posix() + (key and f": {key}"))

    def _scan_archive(self, file: Path) -> None:
        for key in read_tensors(file):
            if split := split_stage(key, self._order):
                self._add(file.stem, split[0], _Part(file, split[1], key))
            else:
                self._skip(file, key)

    def _scan_image(self, folder: Path) -> None:
        entries = files_in(folder)
        if not entries:
            self._skip(folder)
        for entry in entries:
            if entry.is_dir() and entry.name.lower() in self._order:
                self._scan_stage(folder.name, entry)
            elif split := stage_of(entry, self._order):
                self._add(folder.name, split[0], _Part(entry, split[1]))
            else:
                self._skip(entry)

    def _scan_stage(self, stem: str, folder: Path) -> None:
        for entry in files_in(folder):
            is_input = is_raw(entry) and raw.parse_name(entry.stem).role == "input" and folder.name.lower() == "engine"
            if entry.suffix.lower() in SUFFIXES and not is_input:
                self._add(stem, folder.name.lower(), _Part(entry, trtexec.without_counter(lone_name(entry) or "")))
            else:
                self._skip(entry)


def _reading_order(part: _Part) -> tuple[bool, list[int | str]]:
    """Files with a header first, and `output2` before `output10`. An archive's members keep their order."""
    pieces = re.split(r"(\d+)", "" if part.key else part.name)
    return is_raw(part.path), [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
