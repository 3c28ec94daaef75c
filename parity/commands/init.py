"""Writing a case file for a model, from what the model tells of itself."""

import contextlib
import json
import os
import re
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from parity.core.errors import InputError
from parity.core.words import shapes_text
from parity.families import FAMILIES
from parity.families.recognition import NO_FAMILY, recognise
from parity.io.code import names_code
from parity.models.default_family import DEFAULT_MODEL
from parity.models.job import Job
from parity.models.reference import Reference

_COMMENTS = {
    "weights": "The reference. Paths are relative to this file.",
    "images": "A folder, glob, list file or data set YAML, like what the model sees in production.",
    "labels": "For `parity gate`.",
    "onnx": "Your own deployment, in place of those that Parity would build. Or `engine`, or `dumps`.",
    "imgsz": "Height and width.",
    "fit": "letterbox, stretch or crop",
    "sampling": "bilinear, nearest or cubic",
    "antialias": "true: resize as Pillow does; false: as OpenCV does",
    "centered": "false: the image lies top left",
    "pad_value": "the grey level of the border",
    "crop_fraction": "the share of the resized side that is kept",
    "channels": "rgb or bgr",
    "divisor": "the input is (pixel / divisor - mean) / std",
    "layout": "nchw or nhwc",
    "multi_label": "true: a row for every class above the threshold, not only the best",
    "raw": "true: the network ends at its undecoded heads",
    "anchors": "width and height in pixels, a group for each raw head",
    "probabilities": "true: the network ends in its softmax or sigmoid",
    "nms_free": "true: check the one-to-one head; false: the one-to-many head, with NMS",
    "keypoints": "their number, and the values of each",
    "class_agnostic": "true: boxes of different classes suppress each other",
}
_NEED_NAMING = (NO_FAMILY, "detector")
"""These fit any outputs."""
_EXAMPLES = {"images": "data/images", "labels": "data/labels", "onnx": "deployed.onnx"}


def write_case(weights: str, file: Path | None = None, model: str | None = None, **options: Any) -> Path:
    """By default in the working folder, as `<weights>.toml`. An existing file is never replaced."""
    file = file or Path(f"{weights.rpartition(':')[2] if names_code(weights) else Path(weights).stem}.toml")
    exists = InputError(f"{file} exists already; name another file")
    if os.path.lexists(file):
        raise exists
    with tempfile.TemporaryDirectory() as scratch:
        blank = Path(scratch, "grey.png")
        cv2.imwrite(str(blank), np.full((64, 64, 3), 114, np.uint8))
        given: dict[str, Any] = options | {"weights": weights, "images": options.get("images") or blank, "limit": 1}
        reference, rivals = _recognise(Job.of(model, **given), model is None)
    text = _case_text(reference, rivals, file, bool(options.get("images")))
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError:
        raise exists from None
    return file


def _recognise(job: Job, search: bool) -> tuple[Reference, list[str]]:
    """The reference in the first family that fits its outputs, and the other families that would."""
    refusals: list[InputError] = []
    found: list[Reference] = []
    if search and job.family.name == NO_FAMILY:  # Its inputs may be tensors.
        with contextlib.suppress(InputError):
            if (reference := Reference(job)).input_stage.output != "image":
                return reference, []
    others = [name for name in (job.family.name, DEFAULT_MODEL, *FAMILIES.names()) if name not in _NEED_NAMING]
    for name in dict.fromkeys(others) if search and not job.case.decode.function else [job.model or job.family.name]:
        if found and not FAMILIES.load(name)().fits(found[0].case, found[0].output_specs):
            continue
        try:
            reference = Reference(Job(name, job.options))
            reference.pipeline  # noqa: B018 - refuses outputs that do not fit
            found.append(reference)
        except InputError as error:
            refusals.append(error)
    if not found:
        raise refusals[0]
    told = recognise(found[0].weights.graph or found[0].module) if search else None  # type: ignore[arg-type]
    # Where outputs fit several families, the one whose usual input size is the model's is the likeliest.
    found.sort(key=lambda one: one.case.imgsz != Job(one.family.name, {}).case.imgsz)
    if sure := [one for one in found if one.family.name == told and not one.case.decode.raw]:
        return sure[0], []
    return found[0], [other.family.name for other in found[1:]]


def _case_text(reference: Reference, rivals: list[str], file: Path, has_images: bool) -> str:
    case, stages = msgspec.to_builtins(reference.case), reference.family.stages
    shapes = shapes_text(reference.output_specs)
    lines = [f"# Run it with: parity run --model {_value(str(file))}", "", f"# The model outputs {shapes}."]
    lines += [f"# That would fit {' or '.join(rivals)} too, which decodes it otherwise: check."] if rivals else []
    lines += [f"family = {_value(reference.family.name)}"]
    case["images"] = case["images"] if has_images else None
    for key in ("weights", *_EXAMPLES):
        line = f"{key} = {_value(_relative(case[key], file.parent) if case[key] else _EXAMPLES[key])}"
        lines += [f"# {_COMMENTS[key]}", line if case[key] else f"# {line}"]
    lines += ["trust = true"] if case["trust"] else []
    lines += ['# backend = ["onnxruntime", "tensorrt"]', '# precision = ["fp32", "fp16", "int8"]']
    lines += [f"# {_COMMENTS['imgsz']}", f"imgsz = {_value(case['imgsz'])}"] if case["imgsz"] else []
    if case["names"]:
        # Wrapped on stand-in spaces, so that a name is never split.
        names = " ".join(_value(name).replace(" ", "\0") + "," for name in case["names"])
        rows = textwrap.wrap(names, 110, break_long_words=False, break_on_hyphens=False)
        lines += ["names = [", *("  " + row.replace("\0", " ") for row in rows), "]"]
    unused = _unused_keys(case, "nms" in stages)
    for table in ("preprocess", "decode", "nms"):
        if table in stages:
            lines += ["", f"[{table}]"]
            lines += [
                f"{key} = {_value(value)}" + (f"  # {_COMMENTS[key]}" if key in _COMMENTS else "")
                for key, value in case[table].items()
                if key not in unused and value not in ((), None)
            ]
    return "\n".join(lines) + "\n"


def _unused_keys(case: dict[str, Any], has_boxes: bool) -> set[str]:
    by_fit = {
        "letterbox": {"crop_fraction"},
        "crop": {"pad_value"},
        "stretch": {"crop_fraction", "pad_value", "centered"},
    }
    of_boxes = {"score_threshold", "multi_label", "raw", "anchors", "strides", "nms_free", "keypoints"}
    return by_fit[case["preprocess"]["fit"]] | ({"probabilities"} if has_boxes else of_boxes)


def _relative(text: str, folder: Path) -> str:
    if names_code(text) and not re.search(r"\.py:\w+$", text):
        return text
    path = Path(text).expanduser()
    return (path if path.is_absolute() else Path(os.path.relpath(path, folder))).as_posix()


def _value(value: Any) -> str:
    """JSON's strings, numbers and arrays are TOML's too, but for one control character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
