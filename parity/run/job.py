"""What the user asked for: a family's defaults, a case file and options, merged into a case."""

import contextlib
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from parity.core.case import Case
from parity.core.errors import InputError, unknown
from parity.families import FAMILIES
from parity.families.base import Family, Settings
from parity.io.text import read_text

DEFAULT_MODEL = "yolov8"
MODEL_FOR_TENSORS = "custom"

_PATH_KEYS = ("images", "labels", "calibration", "onnx", "engine", "dumps", "out", "baseline")


@dataclass(frozen=True)
class Job:
    model: str
    options: Settings
    command: str = ""
    module: Any = None
    """A live `torch.nn.Module` as the reference."""
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """Live candidates, by stage."""

    @classmethod
    def of(cls, model: str | Path | None = None, command: str = "", **options: Any) -> "Job":
        """Options that are `None` are not given."""
        given: Settings = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
        given = {key: value for key, value in given.items() if value is not None}
        module = None if isinstance(given.get("weights", ""), str) else given["weights"]
        if module is not None:
            given["weights"] = type(module).__name__
        candidates = given.get("candidates", {})
        functions = {stage: function for stage, function in candidates.items() if callable(function)}
        if candidates:
            given["candidates"] = {stage: getattr(code, "__name__", str(code)) for stage, code in candidates.items()}
        return cls(str(model or _default_model(given.get("images"))), given, command, module, functions)

    @cached_property
    def settings(self) -> Settings:
        """The user's own: the case file's, overridden by the options."""
        path = Path(self.model)
        if path.suffix.lower() != ".toml" and not path.is_file():
            return merge({"family": self.model.lower(), "name": self.model.lower()}, self.options)
        written = read_case_file(path)
        if not isinstance(written.get("family"), str):
            raise InputError(f'{path}: a case file needs a line such as family = "{DEFAULT_MODEL}"')
        _convert(written, f"{path}: ")
        return merge({"name": path.stem}, _anchored(written, path.parent), self.options)

    @cached_property
    def family(self) -> Family:
        return FAMILIES.load(self.settings["family"].lower())()

    @cached_property
    def case(self) -> Case:
        """The case as far as it is known without opening the model."""
        return self.case_with({})

    def case_with(self, from_model: Settings) -> Case:
        return _convert(merge(read_case_file(self.family.case_file()), from_model, self.settings), "")

    def anchored(self) -> "Job":
        """The same job for a process in another folder."""
        model = str(Path(self.model).absolute()) if Path(self.model).is_file() else self.model
        return Job(model, _anchored(self.options, Path.cwd()), self.command, self.module, self.functions)

    @property
    def out(self) -> Path:
        return Path(self.case.out or Path("reports", self.case.name)).expanduser()


def _default_model(images: str | None) -> str:
    """`MODEL_FOR_TENSORS` if `images` names inputs of that family, and no pictures."""
    for name in (DEFAULT_MODEL, MODEL_FOR_TENSORS) if images else ():
        with contextlib.suppress(InputError):
            FAMILIES.load(name)().find_samples(images)
            return name
    return DEFAULT_MODEL


def read_case_file(path: Path) -> Settings:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = "; write a Windows path in 'single quotes'" if "\\" in read_text(path) else ""
        raise InputError(f"{path}: not valid TOML ({error}){hint}") from error


def merge(*layers: Settings) -> Settings:
    """Later layers win, table by table."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def _anchored(written: Settings, folder: Path) -> Settings:
    """A case file's paths are relative to the file."""

    def path(text: str) -> str:
        return str(folder / Path(text.replace("\\", "/")).expanduser())

    def path_or_name(text: str) -> str:  # It may name a module, or weights to download.
        if text.startswith("pycuda:"):
            return "pycuda:" + path_or_name(text.removeprefix("pycuda:"))
        return path(text) if re.search(r"[\\/]", text) or Path(path(text.partition(":")[0])).exists() else text

    changed: Settings = {key: path(written[key]) for key in _PATH_KEYS if key in written}
    if "weights" in written:
        changed["weights"] = path_or_name(written["weights"])
    changed["candidates"] = {stage: path_or_name(code) for stage, code in written.get("candidates", {}).items()}
    tensorrt = written.get("tensorrt", {})
    changed["tensorrt"] = {"plugins": [path_or_name(plugin) for plugin in tensorrt.get("plugins", ())]}
    if "timing_cache" in tensorrt:
        changed["tensorrt"]["timing_cache"] = path(tensorrt["timing_cache"])
    return merge(written, changed)


def _convert(settings: Settings, where: str) -> Case:
    settings = dict(settings)
    for key in ("backend", "precision"):
        if isinstance(settings.get(key), str):
            settings[key] = re.findall(r"[^,;\s]+", settings[key])
    if isinstance(size := settings.get("imgsz"), str | int):
        sides = re.split(r"\s*[xX, ]\s*", str(size).strip())
        settings["imgsz"] = sides * 2 if len(sides) == 1 else sides
    try:
        return msgspec.convert(_spelled(settings, inspect.type_info(Case), "key"), Case, strict=False)
    except (msgspec.ValidationError, InputError) as error:
        raise InputError(where + str(error).replace("`$.", "`")) from error


def _spelled(value: Any, shape: inspect.Type, what: str) -> Any:
    """`value` with its choices in lower case. A wrong key or choice is refused with the nearest right one."""
    if isinstance(shape, inspect.UnionType):
        return _spelled(value, shape.types[0], what)
    if isinstance(shape, inspect.StructType) and isinstance(value, dict):
        fields = {entry.name: entry.type for entry in shape.fields}
        if wrong := [key for key in value if key not in fields]:
            raise unknown("key", wrong[0], fields)
        return {key: _spelled(entry, fields[key], key) for key, entry in value.items()}
    if isinstance(shape, inspect.VarTupleType) and isinstance(value, list | tuple):
        return [_spelled(entry, shape.item_type, what) for entry in value]
    if isinstance(shape, inspect.LiteralType) and isinstance(value, str):
        if value.lower() not in shape.values:
            raise unknown(what, value, map(str, shape.values))
        return value.lower()
    return value
