"""What the families share that read Ultralytics' checkpoints and exports."""

import ast
import contextlib
import os
import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from parity.core.case import Case
from parity.core.errors import InputError
from parity.families.base import Family, Settings
from parity.graph.model import Graph
from parity.io.download import download

if TYPE_CHECKING:
    from torch import nn

RELEASES = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
_RELEASED = re.compile(r"yolo(v8|11|12)[nsmlx](-seg|-oiv7)?\.pt|yolov5[nsmlx]6?u\.pt")
_TRAINING_ONLY = ("ultralytics.utils.loss.", "ultralytics.utils.tal.", "ultralytics.utils.IterableSimpleNamespace")


class UltralyticsFamily(Family):
    def fetch(self, path: Path) -> None:
        if path.parent != Path() or not _RELEASED.fullmatch(path.name):
            raise InputError(f"{path}: no such file")
        mirror = os.environ.get("PARITY_WEIGHTS_URL")
        if not mirror and os.environ.get("YOLO_OFFLINE", "").lower() in ("1", "true"):
            raise InputError(f"{path}: no such file, and YOLO_OFFLINE forbids downloading it")
        download(f"{mirror or RELEASES}/{path.name}", path)

    def sample_photos(self) -> Path | None:
        spec = find_spec("ultralytics")
        return Path(spec.origin).parent / "assets" if spec and spec.origin else None

    def load_checkpoint(self, path: Path, case: Case) -> "nn.Module":
        from parity.families.checkpoints import layer_class, load_module

        def resolve(name: str) -> Any:
            if not name.startswith("ultralytics."):
                return None
            if find_spec("ultralytics") is None:
                raise InputError(f"{path} is an Ultralytics checkpoint: install Parity's `yolo` extra")
            os.environ.setdefault("YOLO_AUTOINSTALL", "false")
            if name.startswith(_TRAINING_ONLY):
                return type(name.rpartition(".")[2], (SimpleNamespace,), {})
            return layer_class(name, ("ultralytics.nn.",))

        return load_module(path, case.trust, resolve)

    def adapt(self, module: "nn.Module", case: Case) -> "nn.Module":
        for layer in module.modules():
            if type(layer).__module__.startswith("ultralytics.") and hasattr(layer, "export"):
                # `dynamic` recomputes the anchor grid; a stored one may be FP16, or of another size.
                vars(layer).update(export=True, format="onnx", dynamic=True)
        return module

    def module_settings(self, module: "nn.Module") -> Settings:
        arguments = getattr(module, "args", None) or {}
        size = (arguments if isinstance(arguments, dict) else vars(arguments)).get("imgsz")
        return ({"imgsz": size} if size else {}) | super().module_settings(module)

    def graph_settings(self, graph: Graph) -> Settings:
        settings: Settings = {}
        with contextlib.suppress(KeyError, ValueError, SyntaxError, AttributeError):
            settings["names"] = [str(name) for name in ast.literal_eval(graph.metadata["names"]).values()]
            settings["imgsz"] = ast.literal_eval(graph.metadata["imgsz"])
        return settings | super().graph_settings(graph)
