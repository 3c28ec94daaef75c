"""Reading Ultralytics' checkpoints and exports.

Every built-in family can, so that a checkpoint given to the wrong one opens, and the right one can be named.
"""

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
from parity.families.base import Family, Settings, override_forward
from parity.graph.model import Graph
from parity.graph.tail import gives_raw_maps
from parity.io.download import download

if TYPE_CHECKING:
    from torch import Tensor, nn

RELEASES = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
_RELEASED = re.compile(
    r"yolo(v8|11|12|26)[nsmlx](-seg|-cls|-oiv7|-pose|-obb)?\.pt|(yolov5[nsmlx]6?u|yolov10[nsmblx]|rtdetr-[lx])\.pt"
)
_TRAINING_ONLY = ("ultralytics.utils.loss.", "ultralytics.utils.tal.", "ultralytics.utils.IterableSimpleNamespace")
_WRAPPERS = {"ultralytics.engine.model.Model", "models.common.AutoShape", "models.common.DetectMultiBackend"}
_TRANSFORMS = re.compile(r"ultralytics\.(yolo\.)?data\.augment\.(CenterCrop|ToTensor)")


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
        from parity.families.classic_layers import STAND_INS

        def resolve(name: str) -> Any:
            if not name.startswith("ultralytics."):
                return STAND_INS.get(name)
            if find_spec("ultralytics") is None:
                raise InputError(f"{path} is an Ultralytics checkpoint: run python -m parity.install yolo")
            os.environ.setdefault("YOLO_AUTOINSTALL", "false")
            if name.startswith(_TRAINING_ONLY) or _TRANSFORMS.fullmatch(name):
                return type(name.rpartition(".")[2], (SimpleNamespace,), {})
            return layer_class(name, ("ultralytics.nn.",))

        return load_module(path, case.trust, resolve)

    def unwrap(self, module: "nn.Module") -> "nn.Module":
        while not _WRAPPERS.isdisjoint(f"{base.__module__}.{base.__name__}" for base in type(module).__mro__):
            inner: Any = module.model
            if not hasattr(inner, "modules"):
                raise InputError(f"the {type(module).__name__} object holds no PyTorch model; give its file instead")
            module = inner
        return module

    def adapt(self, module: "nn.Module", case: Case) -> "nn.Module":
        from parity.families.classic_layers import AnchorOutput

        for layer in module.modules():
            if isinstance(layer, AnchorOutput):
                layer.raw = case.decode.raw
            elif type(layer).__module__.startswith(("ultralytics.", "models.yolo")) and hasattr(layer, "export"):
                # `dynamic` recomputes the anchor grid; a stored one may be FP16, or of another size.
                has_queries = type(layer).__name__ == "RTDETRDecoder"
                vars(layer).update(export=True, format="onnx", dynamic=not has_queries)
                if has_queries:
                    vars(layer)["shapes"] = []
                if getattr(layer, "one2one_cv2", None) is not None:
                    _keep_one_head(layer, case.decode.nms_free is not False and not case.decode.raw)
                if case.decode.raw and type(layer).__name__ == "Detect" and hasattr(layer, "cv3"):
                    override_forward(layer, _raw_maps)
        return module

    def module_settings(self, module: "nn.Module") -> Settings:
        from parity.families.classic_layers import AnchorOutput

        arguments = getattr(module, "args", None)
        size = arguments.get("imgsz") if isinstance(arguments, dict) else getattr(arguments, "imgsz", None)
        anchors = getattr(module, "anchors", None)
        for head in module.modules():
            if isinstance(head, AnchorOutput):
                anchors = (head.anchors * head.stride.view(-1, 1, 1)).tolist()
        decode: Settings = {"anchors": anchors} if isinstance(anchors, list | tuple) else {}
        if "nms" in self.stages:
            decode["nms_free"] = None
        for head in module.modules():
            if hasattr(head, "kpt_shape") and type(head).__module__.startswith("ultralytics."):
                decode["keypoints"] = list(head.kpt_shape)  # type: ignore[arg-type]
            if hasattr(head, "one2one_cv2"):
                decode["nms_free"] = head.one2one_cv2 is not None
        return (
            ({"decode": decode} if decode else {}) | ({"imgsz": size} if size else {}) | super().module_settings(module)
        )

    def graph_settings(self, graph: Graph) -> Settings:
        decode: Settings = {"raw": True} if gives_raw_maps(graph) else {}
        with contextlib.suppress(KeyError, ValueError, SyntaxError):
            decode["keypoints"] = ast.literal_eval(graph.metadata["kpt_shape"])
        settings: Settings = {"decode": decode} if decode and "nms" in self.stages else {}
        settings |= {"names": names} if (names := names_in(graph)) else {}
        with contextlib.suppress(KeyError, ValueError, SyntaxError):
            settings["imgsz"] = ast.literal_eval(graph.metadata["imgsz"])
        return settings | super().graph_settings(graph)


def names_in(graph: Graph) -> list[str]:
    """The class names in an export's metadata, if it has any."""
    try:
        return [str(name) for name in ast.literal_eval(graph.metadata["names"]).values()]
    except (KeyError, ValueError, SyntaxError, AttributeError):
        return []


def _keep_one_head(layer: Any, one_to_one: bool) -> None:
    """The other head would run for nothing, and its layers would pair with none of a deployment's."""
    layer.end2end = one_to_one = one_to_one or layer.cv2 is None
    if one_to_one:
        layer.fuse()
        return
    for name in [name for name, _ in layer.named_children() if name.startswith("one2one_")]:
        setattr(layer, name, None)


def _raw_maps(head: Any, levels: list["Tensor"]) -> tuple["Tensor", ...]:
    """An anchor-free head's box and class logits, side by side for each level."""
    import torch

    branches = zip(head.cv2, head.cv3, levels, strict=True)
    return tuple(torch.cat([boxes(level), classes(level)], 1) for boxes, classes, level in branches)
