"""An image classifier: `[1, classes]`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.core import cache
from parity.core.case import Case
from parity.core.tensors import Tensors, TensorSpec, first
from parity.families.base import Settings, scenes_key
from parity.families.ultralytics import UltralyticsFamily
from parity.stages.classes import ClassPipeline
from parity.stages.distributions import are_probabilities

if TYPE_CHECKING:
    from torch import nn

_SAMPLINGS = {"bilinear": "bilinear", "bicubic": "cubic", "nearest": "nearest"}


class Classifier(UltralyticsFamily):
    name = "classifier"
    stages = ("preprocess", "engine", "decode")

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        shape = outputs[0].sizes
        return len(outputs) == 1 and len(shape) in (2, 4) and math.prod(shape[1:]) == max(shape[1:])

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> ClassPipeline:
        assert case.imgsz
        return ClassPipeline(case, case.imgsz, outputs[0].sizes)

    def output_settings(self, case: Case, outputs: Tensors) -> Settings:
        scores = first(outputs).ravel()
        # One image's lone logit may well lie between 0 and 1.
        return {"decode": {"probabilities": len(scores) > 1 and are_probabilities(scores, 0)}}

    def demo_scenes(self, split: str, count: int) -> Path:
        from parity.demo.scenes import write_class_scenes

        key = scenes_key(split, count)
        return cache.folder("class-scenes", key, lambda folder: write_class_scenes(folder / "images", split, count))

    def module_settings(self, module: "nn.Module") -> Settings:
        """timm's `pretrained_cfg`, or torchvision transforms kept as `transforms`."""
        timm, transforms = getattr(module, "pretrained_cfg", None), getattr(module, "transforms", None)
        conventions = _from_timm(timm) if isinstance(timm, dict) else _from_transforms(transforms)
        size = conventions.pop("imgsz", None)
        known = {key: value for key, value in conventions.items() if value is not None}
        return super().module_settings(module) | {"preprocess": known} | ({"imgsz": size} if size else {})


def _from_timm(config: dict[str, Any]) -> Settings:
    return {
        "imgsz": list(config.get("input_size", ())[1:]),
        "sampling": _SAMPLINGS.get(config.get("interpolation", "")),
        "crop_fraction": min(config.get("crop_pct") or 0.875, 1.0),
        "mean": config.get("mean"),
        "std": config.get("std"),
    }


def _from_transforms(transforms: Any) -> Settings:
    """A `Compose` of Resize, CenterCrop and Normalize, or the preset of torchvision's `Weights.transforms()`."""
    steps = {type(step).__name__: vars(step) for step in getattr(transforms, "transforms", ())}
    if preset := vars(transforms) if hasattr(transforms, "crop_size") else None:
        steps = {
            "Resize": preset | {"size": preset["resize_size"]},
            "CenterCrop": {"size": preset["crop_size"]},
            "Normalize": preset,
        }
    if "Resize" not in steps:
        return _from_own_crop(steps) if "h" in steps.get("CenterCrop", ()) else {}
    resized, normalised = _sides(steps["Resize"]["size"]), steps.get("Normalize", {"mean": [0] * 3, "std": [1] * 3})
    size = _sides(steps["CenterCrop"]["size"]) if "CenterCrop" in steps else resized
    return {
        "imgsz": size * 2 if len(size) == 1 else size,
        "fit": "stretch" if len(resized) == 2 and resized == size else "crop",
        "sampling": _SAMPLINGS.get(getattr(steps["Resize"]["interpolation"], "value", "")),
        # Rounded down, since the resized side is the size over this, truncated.
        "crop_fraction": min(math.floor(size[0] / resized[0] * 1e4) / 1e4, 1.0),
    } | {key: [round(float(value), 7) for value in normalised[key]] for key in ("mean", "std")}


def _from_own_crop(steps: dict[str, Any]) -> Settings:
    """Early Ultralytics versions cut out the middle square, and resize that with OpenCV."""
    crop, normalised = steps["CenterCrop"], steps.get("Normalize", {"mean": [0] * 3, "std": [1] * 3})
    settings = {"imgsz": [crop["h"], crop["w"]], "sampling": "bilinear", "antialias": False, "crop_fraction": 1.0}
    return settings | {key: [round(float(value), 7) for value in normalised[key]] for key in ("mean", "std")}


def _sides(size: Any) -> list[int]:
    return [size] if isinstance(size, int) else list(size)


FAMILY = Classifier
