"""The deployed file or folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from parity.backends import BACKENDS
from parity.core import cache
from parity.core.case import Case, Precision
from parity.core.errors import InputError
from parity.families.base import Family, Settings
from parity.graph.model import Graph, file_precision
from parity.io.calibration_cache import CalibrationCache, is_cache, read_cache

ONNX = "onnx"

_FORMATS = {"onnx": ONNX, "engine": "tensorrt"}


@dataclass(frozen=True)
class Artifact:
    path: Path
    format: str
    """`ONNX`, or the name of the one backend whose own format it is."""

    @classmethod
    def of(cls, case: Case) -> "Artifact | None":
        given = {key: path for key in ("deployed", "onnx", "engine") if (path := getattr(case, key))}
        paths = {key: Path(name).expanduser() for key, name in given.items()}
        found = {key: cls(path, _FORMATS.get(key) or _format_of(path)) for key, path in paths.items()}
        if "onnx" in found and any(artifact.format != ONNX for artifact in found.values()):
            file_precision(found.pop("onnx").path)  # It is what the other was built from, and has to be readable.
        if len(found) > 1:
            raise InputError("give --{} or --{}, not both".format(*found))
        return next(iter(found.values()), None)

    @cached_property
    def graph(self) -> Graph | None:
        """`None` unless it is an ONNX file."""
        return Graph.load(self.path) if self.format == ONNX else None

    @cached_property
    def precision(self) -> Precision | None:
        """What it is written in, if that can be read without running it."""
        if self.format == ONNX:
            return file_precision(self.path)
        return BACKENDS.load(self.format).file_precision(self.path)

    @cached_property
    def digest(self) -> str:
        """A hash of its content."""
        return self.graph.digest if self.graph else cache.digest(*BACKENDS.load(self.format).files(self.path))

    def settings(self, family: Family) -> Settings:
        """What it tells of itself, such as `imgsz` and `names`."""
        return family.graph_settings(self.graph) if self.graph else BACKENDS.load(self.format).file_settings(self.path)


def built_from(case: Case) -> tuple[Graph | None, CalibrationCache | None]:
    """The ONNX file and the calibration cache that were given beside an engine or its dumps."""
    graph = Graph.load(Path(case.onnx).expanduser()) if case.onnx else None
    return graph, read_cache(Path(case.calibration or "").expanduser()) if is_cache(case.calibration) else None


def _format_of(path: Path) -> str:
    """By content. ONNX has no signature, so it is what no backend claims."""
    if not path.exists():
        raise InputError(f"{path}: no such file")
    if claimed := next((name for name in BACKENDS.names() if BACKENDS.load(name).reads(path)), None):
        return claimed
    if path.is_dir():
        raise InputError(
            f"{path}: this folder holds no model that a backend reads; a folder of dumps goes with --dumps"
        )
    return ONNX
