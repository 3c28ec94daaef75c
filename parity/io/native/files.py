"""Finding a runtime's model by content, and the metadata that Ultralytics stores with it."""

import ast
import contextlib
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parity.core.errors import InputError

_HEAD = 512
_MOST_METADATA = 1 << 22


def head(path: Path) -> bytes:
    """A file's first bytes; none if it cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(_HEAD)
    except OSError:
        return b""


def candidates(path: Path, suffix: str, signed: Callable[[bytes], bool]) -> list[Path]:
    """The models that `path` can mean: itself, those in the folder, or the one whose `.bin` file it is."""
    if path.is_dir():
        found = sorted(file for file in path.iterdir() if file.suffix.lower() == suffix)
    else:
        found = [path, path.with_suffix(suffix)] if path.suffix == ".bin" else [path]
    return [file for file in found if file.is_file() and signed(head(file))]


def only(path: Path, found: list[Path]) -> Path:
    if len(found) != 1:
        names = ", ".join(file.name for file in found)
        raise InputError(f"{path}: it holds {len(found)} models ({names}); give the file of one of them")
    return found[0]


def weights_beside(model: Path) -> Path:
    weights = model.with_suffix(".bin")
    if not weights.is_file():
        raise InputError(f"{model}: its weights are missing; put {weights.name} in the same folder")
    return weights


def settings_beside(model: Path) -> dict[str, Any]:
    """From the `metadata.yaml` of an exported folder."""
    import yaml

    with contextlib.suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        return _settings(yaml.safe_load(model.with_name("metadata.yaml").read_bytes()))
    return {}


def settings_inside(model: Path) -> dict[str, Any]:
    """From an archive at the file's end. It holds JSON, or in older exports a Python literal."""
    with contextlib.suppress(Exception), zipfile.ZipFile(model) as archive:  # A damaged archive can raise anything.
        with archive.open(archive.infolist()[0]) as member:
            text = member.read(_MOST_METADATA).decode()
        return _settings(json.loads(text) if text.startswith('{"') else ast.literal_eval(text))
    return {}


def _settings(metadata: Any) -> dict[str, Any]:
    if not isinstance(metadata, dict):
        return {}
    found: dict[str, Any] = {}
    if isinstance(names := metadata.get("names"), dict) and names:
        found["names"] = [str(name) for name in names.values()]
    if _is_pair(metadata.get("imgsz")):
        found["imgsz"] = metadata["imgsz"]
    decode = {"keypoints": metadata["kpt_shape"]} if _is_pair(metadata.get("kpt_shape")) else {}
    if isinstance(metadata.get("end2end"), bool):
        decode["nms_free"] = metadata["end2end"]
    return found | ({"decode": decode} if decode else {})


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(size, int) and size > 0 for size in value)


def image_size(shape: tuple[int | None, ...]) -> dict[str, Any]:
    """The `imgsz` of an input that takes images of a fixed size, with its channels first or last."""
    if len(shape) != 4 or not {1, 3} & {shape[1], shape[3]}:
        return {}
    size = shape[2:] if shape[1] in (1, 3) else shape[1:3]
    return {"imgsz": list(size)} if all(size) else {}
