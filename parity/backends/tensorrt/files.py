"""Engine files as people save them, and why one will not load."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from parity.core.case import Precision
from parity.core.errors import InputError

_PRODUCTS = {b"ptrt": "TensorRT", b"ftrt": "TensorRT", b"vtrt": "TensorRT-RTX"}
_HEADER = struct.Struct("<4s12xQ4B")
"""Tag, size and version. Files from before 8.6, tagged `ptrt`, share only the tag."""


@dataclass(frozen=True)
class EngineFile:
    path: Path
    plan: bytes
    metadata: dict[str, Any]
    """What Ultralytics put in front of the engine."""
    built_by: str
    """Such as `TensorRT 10.3.0.26`."""

    @classmethod
    def read(cls, path: Path) -> "EngineFile":
        try:
            metadata, plan = _split(path.read_bytes())
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error.strerror})") from error
        if len(plan) < _HEADER.size or plan[:4] not in _PRODUCTS:
            hint = "; an ONNX file goes with --onnx" if plan[:1] == b"\x08" else ""
            raise InputError(f"{path}: not a TensorRT engine{hint}")
        tag, size, *version = _HEADER.unpack_from(plan)
        if tag == b"ptrt":
            return cls(path, plan, metadata, "TensorRT 8.5 or older")
        if tag == b"vtrt" and size != len(plan):
            raise InputError(f"{path}: the engine is corrupt: it holds {len(plan):,} of its {size:,} bytes")
        return cls(path, plan, metadata, f"{_PRODUCTS[tag]} {'.'.join(map(str, version))}")

    @property
    def precision(self) -> Precision | None:
        """What Ultralytics was asked for."""
        options = self.metadata.get("args")
        options = options if isinstance(options, dict) else {}
        if options.get("int8") or options.get("quantize") == 8:
            return "int8"
        return "fp16" if options.get("half") or options.get("quantize") == 16 else None

    def refusal(self, installed: str, gpu: str | None, reason: str, foreign: bool = False) -> InputError:
        """The error for a file that TensorRT would not load, for the `reason` that it logged or a `foreign` header."""
        words = reason.lower()
        if "host" in words and "code" in words:
            cause = "it contains host code, which runs only with --trust"
        elif self.built_by.split(".")[:3] != installed.split(".")[:3]:
            cause = (
                f"it was built by {self.built_by} and this is {installed}; rebuild it, or check it with that version"
            )
        elif foreign or any(
            word in words for word in ("compute capabilit", "incompatible device", "expecting compute")
        ):
            cause = f"it was built for another GPU than this {gpu}; rebuild it here, or check it on that GPU"
        elif "plugin" in words:
            cause = "it needs a plugin; list its library under [tensorrt] plugins in the case"
        elif "serialization" in words:
            cause = "the engine is corrupt"
        else:
            cause = f"{installed} cannot load it"
        return InputError(f"{self.path}: {cause} ({reason})")


def is_engine(path: Path) -> bool:
    """By its tag, at the start or behind Ultralytics' prefix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(4 + int.from_bytes(start, "little"))
        return start in _PRODUCTS or file.read(4) in _PRODUCTS


def _split(content: bytes) -> tuple[dict[str, Any], bytes]:
    """Ultralytics' prefix is a 4-byte length, then that much JSON."""
    end = 4 + int.from_bytes(content[:4], "little")
    if content[:4] in _PRODUCTS or end > len(content):
        return {}, content
    try:
        return msgspec.json.decode(content[4:end], type=dict[str, Any]), content[end:]
    except msgspec.DecodeError:
        return {}, content
