"""Calibration caches: TensorRT's, and the table that ONNX Runtime writes for its TensorRT provider."""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from parity.core.case import Calibrator
from parity.core.errors import InputError
from parity.io.text import read_text

_SUFFIXES = (".cache", ".table", ".calib")
_HEADER = re.compile(r"TRT-\d+-(\w+)", re.IGNORECASE)
_STEPS = 127


@dataclass(frozen=True)
class CalibrationCache:
    path: Path
    header: str
    """Such as `TRT-8601-EntropyCalibration2`; empty in ONNX Runtime's table."""
    ranges: dict[str, float]
    """By tensor: the magnitude that the largest INT8 value stands for."""

    @property
    def calibrator(self) -> Calibrator | None:
        """The method that the header names."""
        named = self.header.lower()
        return "entropy" if "entropy" in named else "minmax" if "minmax" in named else None


def is_cache(source: str | None) -> bool:
    """Whether `--calibration` names a cache rather than images: by its suffix, or else by its first line."""
    path = Path(source or "").expanduser()
    if not path.is_file():
        return path.suffix.lower() in _SUFFIXES and not path.exists()
    with path.open("rb") as file:
        return path.suffix.lower() in _SUFFIXES or bool(_HEADER.search(file.readline(64).decode("latin-1")))


def read_cache(path: Path) -> CalibrationCache:
    # Programs that write the buffer as a C string leave a NUL at its end.
    lines = [(number, line.strip(" \t\0")) for number, line in enumerate(read_text(path).splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line]
    header = lines.pop(0)[1] if lines and _HEADER.fullmatch(lines[0][1]) else ""
    ranges: dict[str, float] = {}
    for number, line in lines:
        try:
            name, limit = _scale_entry(line) if header else _range_entry(line)
        except (ValueError, struct.error) as error:
            form = "`name: 3c010a14`" if header else "a header such as `TRT-8601-EntropyCalibration2`, or `name 1.5`"
            raise InputError(f"{path}, line {number}: not a calibration cache; expected {form}") from error
        if ranges.setdefault(name, limit) != limit and math.isfinite(limit):
            raise InputError(f"{path}, line {number}: a second, different scale for {name!r}")
    if not ranges:
        raise InputError(f"{path}: the calibration cache holds no scales")
    return CalibrationCache(path, header, ranges)


def _scale_entry(line: str) -> tuple[str, float]:
    """The scale's float32 bits. Names may hold colons, and TensorRT writes no leading zeros."""
    name, bits = line.rsplit(":", 1)
    (scale,) = struct.unpack(">f", struct.pack(">I", int(bits, 16)))
    if 0 < scale < 1e-30:
        raise ValueError("the line is cut short")
    return name.strip(), scale * _STEPS


def _range_entry(line: str) -> tuple[str, float]:
    name, limit = line.rsplit(None, 1)
    if name.endswith(":"):
        raise ValueError("a TensorRT entry without its header")
    return name, float(limit)
