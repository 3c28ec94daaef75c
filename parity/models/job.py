"""What the user asked for: a family's defaults, a case file and options, merged into a case."""

import contextlib
import os
import re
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
from parity.io.code import names_code
from parity.io.hub import is_hub_model
from parity.io.salvage import salvaged
from parity.io.text import read_text
from parity.models.artifact import Artifact
from parity.models.default_family import DEFAULT_MODEL, default_family
from parity.models.inputs import all_samples

_PATH_KEYS = ("images", "labels", "calibration", "deployed", "onnx", "engine", "dumps", "out", "baseline")


@dataclass(frozen=True)
class Job:
    model: str
    """A family or a case file. Empty: the family is read from the inputs and the model."""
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
        if "inputs" in given:
            if "images" in given:
                raise InputError("--inputs is another name for --images; give one of them")
            given["images"] = given.pop("inputs")
        given |= {key: _at_home(given[key]) for key in (*_PATH_KEYS, "weights") if isinstance(given.get(key), str)}
        module = None if isinstance(given.get("weights", ""), str) else given["weights"]
        if module is not None:
            given["weights"] = type(module).__name__
        candidates = given.get("candidates", {})
        functions = {stage: function for stage, function in candidates.items() if callable(function)}
        if candidates:
            given["candidates"] = {key: getattr(code, "__name__", _at_home(code)) for key, code in candidates.items()}
        if model == "":
            raise unknown("model family", "", FAMILIES.names())
        return cls(_at_home(model or ""), given, command, module, functions)

    @cached_property
    def settings(self) -> Settings:
        """The user's own: the case file's, overridden by the options."""
        path = Path(self.model)
        if path.suffix.lower() != ".toml" and not path.is_file():
            family = self.model.lower() or default_family(_convert({"family": "?"} | self.options, ""), self.module)
            return merge({"family": family, "name": family}, self.options)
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

    @cached_property
    def artifact(self) -> Artifact | None:
        return Artifact.of(self.case)

    @property
    def generates_inputs(self) -> bool:
        return (
            self.case.images is None and self.case.weights is not None and all_samples(self.case, self.family).generated
        )

    def case_with(self, from_model: Settings) -> Case:
        return _convert(merge(read_case_file(self.family.case_file()), from_model, self.settings), "")

    def anchored(self) -> "Job":
        """The same job for a process in another folder."""
        model = str(Path(self.model).absolute()) if Path(self.model).is_file() else self.model
        return Job(model, _anchored(self.options, Path.cwd()), self.command, self.module, self.functions)

    @property
    def name(self) -> str:
        return str(self._known("name") or Path(self.model).stem or DEFAULT_MODEL)

    @property
    def out(self) -> Path:
        return Path(str(self._known("out") or Path("reports", self.name)))

    def _known(self, key: str) -> Any:
        """A setting even of an unusable case, whose run must still withdraw the last run's result."""
        if self.options.get(key):
            return self.options[key]
        with contextlib.suppress(InputError):
            return self.settings.get(key)
        path = Path(self.model)
        value = salvaged(path).get(key)
        return _anchored({key: value}, path.parent)[key] if value else None


def _at_home(path: object) -> str:
    """A shell leaves the `~` in `--out=~/reports` as it is."""
    return os.path.expanduser(str(path))  # noqa: PTH111 - `Path` would drop a final slash, and refuse `~notes.txt`


def read_case_file(path: Path) -> Settings:
    try:
        return msgspec.toml.decode(read_text(path))
    except msgspec.DecodeError as error:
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
        return str(folder / _at_home(text.replace("\\", "/")))

    def path_or_name(text: str) -> str:  # It may name a module, or weights to download.
        if text.startswith("pycuda:"):
            return "pycuda:" + path_or_name(text.removeprefix("pycuda:"))
        return path(text) if re.search(r"[\\/]", text) or Path(path(text.partition(":")[0])).exists() else text

    def path_or_model(text: str) -> str:
        return text if not Path(path(text)).parent.is_dir() and is_hub_model(text) else path_or_name(text)

    changed: Settings = {key: path(written[key]) for key in _PATH_KEYS if key in written}
    changed |= {"images": path_or_name(written["images"])} if names_code(written.get("images", "")) else {}
    changed |= {key: path_or_model(written[key]) for key in ("weights", "tokenizer") if key in written}
    changed |= {"metric": path_or_name(written["metric"])} if names_code(written.get("metric", "")) else {}
    if function := written.get("decode", {}).get("function"):
        changed["decode"] = {"function": path_or_name(function)}
    changed["candidates"] = {stage: path_or_name(code) for stage, code in written.get("candidates", {}).items()}
    tensorrt = written.get("tensorrt", {})
    changed["tensorrt"] = {"plugins": [path_or_name(plugin) for plugin in tensorrt.get("plugins", ())]}
    if "timing_cache" in tensorrt:
        changed["tensorrt"]["timing_cache"] = path(tensorrt["timing_cache"])
    return merge(written, changed)


def _convert(settings: Settings, where: str) -> Case:
    settings = dict(settings)
    # As from `--onnx "$MODEL"` with no such variable: taken as not given, it would check something else, and pass.
    if empty := [key for key, value in settings.items() if value == ""]:
        raise InputError(f"{where}{empty[0]} is empty; give it a value, or leave it out")
    for key in ("backend", "precision"):
        if isinstance(settings.get(key), str):
            settings[key] = re.findall(r"[^,;\s]+", settings[key])
    if isinstance(size := settings.get("imgsz"), str | int):
        sides = re.split(r"\s*[xX, ]\s*", str(size).strip())
        if len(sides) > 2 or not all(side.isdecimal() for side in sides):
            raise InputError(f"{where}imgsz {size!r} is not like 640 or 384x640")
        settings["imgsz"] = sides * 2 if len(sides) == 1 else sides
    try:
        return msgspec.convert(_spelled(settings, inspect.type_info(Case), "key"), Case, strict=False)
    except (msgspec.ValidationError, InputError) as error:
        message = re.sub(r"E(xpected .*) - at `\$\.(.*)`", r"\2: e\1", str(error))
        raise InputError(where + message.replace("`$.", "`")) from error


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
