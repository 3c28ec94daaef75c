"""Hugging Face models, by name or folder. Only reading a model or a tokenizer needs `transformers`."""

import json
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from parity.core.errors import InputError, one_line
from parity.io.text import read_text

_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*|(?=.*[\d-])[a-z][a-z\d-]+")
"""With its owner; or one of the early names, such as gpt2 and t5-small."""
_FILE = re.compile(r".*\.(onnx|pt2?|pth|ckpt|bin|npz|safetensors|engine|plan|tflite|xml|py|toml|torchscript)", re.I)
_SMALL_FILES = ["*.json", "*.txt", "*.model"]


def is_hub_model(source: str | None) -> bool:
    path = Path(source or "").expanduser()
    if not source or path.exists():
        return bool(source) and (path / "config.json").is_file()
    local = len(path.parts) > 1 and path.parent.is_dir()
    return bool(_NAME.fullmatch(source)) and not _FILE.fullmatch(source) and not local


def folder_of(source: str, weights: bool = False) -> Path:
    """Its settings and tokenizer, and its `weights` if asked for, downloaded to Hugging Face's cache."""
    path = Path(source).expanduser()
    return path if path.is_dir() else _download(source, weights)


@cache
def _download(name: str, weights: bool) -> Path:
    hub = library("huggingface_hub", f"{name}: no such file. If it is a Hugging Face model, it")
    import_module("huggingface_hub.utils").disable_progress_bars()
    try:
        wanted = [*_SMALL_FILES, *["model*.safetensors"] * weights]
        folder = Path(hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))
        if weights and not weight_files(folder):
            hub.snapshot_download(name, allow_patterns="pytorch_model*.bin")
    except Exception as error:  # Each release has its own errors, and those of its HTTP client.
        raise InputError(
            f"{name}: no such file, and no such model on Hugging Face ({one_line(error)[:160]})"
        ) from error
    return folder


def weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def read_config(source: str, name: str = "config.json") -> dict[str, Any]:
    """Empty if the model has no such file."""
    path = folder_of(source) / name
    try:
        return dict(json.loads(read_text(path))) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: not valid JSON ({one_line(error)})") from error


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json"))


def load_tokenizer(source: str, trust: bool) -> Any:
    path = Path(source).expanduser()
    folder = path.parent if path.is_file() else folder_of(source)
    transformers = library("transformers", "reading text")
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    except Exception as error:  # Each kind of tokenizer has its own errors.
        raise InputError(f"{source}: holds no usable tokenizer ({one_line(error)[:160]})") from error


def library(name: str, purpose: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f"{purpose} needs {name}: pip install {name}") from error
