"""Which family a job is of, when no `--model` says."""

import contextlib
from typing import Any

from parity.core.case import Case
from parity.core.errors import InputError
from parity.families import FAMILIES
from parity.families.model_inputs import ModelInputs
from parity.io.signature import takes_an_image
from parity.io.tensor_inputs import names_tensors

DEFAULT_MODEL, MODEL_FOR_TENSORS = "yolov8", "custom"


def default_family(case: Case, module: Any = None) -> str:
    """The inputs decide if they are not pictures, and otherwise the model. `module` is a live reference."""
    if case.input_shapes or case.input_ranges or case.tokenizer or case.metric or _are_tensors(case.images):
        return MODEL_FOR_TENSORS
    if case.weights is None:
        return DEFAULT_MODEL
    inputs = ModelInputs(case)
    if module is None and inputs.hub_model:
        return "classifier" if inputs.hub_model.is_image_classifier else MODEL_FOR_TENSORS
    if inputs.declared and not takes_an_image(inputs.declared):
        return MODEL_FOR_TENSORS
    return DEFAULT_MODEL


def _are_tensors(source: str | None) -> bool:
    """A folder of pictures may hold arrays too."""
    if source is None:
        return False
    with contextlib.suppress(InputError):
        FAMILIES.load(DEFAULT_MODEL)().find_samples(source)
        return False
    return names_tensors(source)
