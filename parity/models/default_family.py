"""Which family a job is of, when no `--model` says."""

import contextlib
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from parity.core import cache
from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.tensors import TensorSpec
from parity.families import FAMILIES
from parity.families.model_inputs import ModelInputs
from parity.families.recognition import NO_FAMILY, recognise
from parity.io.code import names_code
from parity.io.signature import takes_an_image
from parity.io.tensor_inputs import names_tensors
from parity.models.loading import load_module

DEFAULT_MODEL = "yolov8"

_USUAL_SIZE = 640
_BY_FILE_NAME = {
    "-seg": "yolov8-seg",
    "-pose": "yolov8-pose",
    "-obb": "yolov8-obb",
    "-cls": "classifier",
    "yolo26": "yolo26",
    "yolov10": "yolo26",
    "rtdetr": "rt-detr",
}


def default_family(case: Case, module: Any = None) -> str:
    """The inputs decide if they are not pictures, and otherwise the model. `module` is a live reference."""
    if case.input_shapes or case.input_ranges or case.tokenizer or case.metric or _are_tensors(case.images):
        return NO_FAMILY
    if case.decode.function:
        return "detector"
    if case.weights is None:
        return DEFAULT_MODEL
    try:
        return _of_weights(case, module)
    except InputError:  # Opening the reference will say why, as the run's result.
        return DEFAULT_MODEL


def _of_weights(case: Case, module: Any) -> str:
    inputs, path = ModelInputs(case), Path(str(case.weights)).expanduser()
    if module is not None or names_code(str(case.weights)):
        takes_other = inputs.signature and not case.images and not takes_an_image(inputs.signature)
        return NO_FAMILY if takes_other else _of_module(case, module)
    if inputs.hub_model:
        return inputs.hub_model.family
    if not path.is_file():  # Weights that are still to be downloaded tell their task by their name.
        return next((family for part, family in _BY_FILE_NAME.items() if part in path.name), DEFAULT_MODEL)
    if family := recognise(path):
        return family
    return cache.value("family", cache.digest(path, case.imgsz, case.trust), str, lambda: _of_module(case, None))


def _of_module(case: Case, live: Any) -> str:
    """A network of the user's own is taken for YOLOv8 if it has that family's output."""
    import torch
    from torch.utils._pytree import tree_leaves

    usual = FAMILIES.load(DEFAULT_MODEL)()
    if (family := recognise(module := load_module(case, usual, live))) != NO_FAMILY:
        return family
    told = usual.module_settings(module).get("imgsz", _USUAL_SIZE)
    size = case.imgsz or ((told, told) if isinstance(told, int) else tuple(told))
    try:
        with torch.inference_mode():
            outputs = tree_leaves(module.cpu().float().eval()(torch.zeros(1, 3, *size)))
        specs = tuple(TensorSpec("", "float32", tuple(output.shape)) for output in outputs)
        return DEFAULT_MODEL if usual.fits(replace(case, imgsz=size), specs) else NO_FAMILY
    except Exception:  # The user's model, which need not take an image.
        return NO_FAMILY


def _are_tensors(source: str | None) -> bool:
    """A folder of pictures may hold arrays too."""
    if source is None:
        return False
    with contextlib.suppress(InputError):
        FAMILIES.load(DEFAULT_MODEL)().find_samples(source)
        return False
    return names_tensors(source)
