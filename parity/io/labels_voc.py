"""Pascal VOC labels: an XML file for each image."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from parity.core.errors import InputError
from parity.core.words import plural
from parity.io.labels import Labels, Objects, classes_by_name, files_in, left_out, pair_with_images, spelling

_AS_IN_COCO = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_Object = tuple[str, list[float], bool]
"""Its class's name, its corners, and whether it is marked as difficult."""


def holds_voc(source: Path) -> bool:
    """Whether it is such a file, or a folder with such files and no YOLO file of the same name beside them."""
    if not source.is_dir():
        return source.suffix.lower() == ".xml"
    found = [path for _, path in files_in(source, ".xml")]
    return bool(found) and not all(path.with_suffix(".txt").exists() for path in found) and any(map(_is_voc, found[:9]))


def _is_voc(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<annotation" in file.read(4096).replace(b"\0", b"")


def read_voc(source: Path, images: Mapping[str, Path], names: Sequence[str], masks: bool = False) -> Labels[Objects]:
    """Of an image with no file, nothing is known. A difficult object need not be found, as in the VOC challenge."""
    entries = files_in(source, ".xml") if source.is_dir() else [(source.name, source)]
    read = {name: _read_file(path) for name, path in pair_with_images(source, entries, images).items()}
    theirs = sorted({label for found, _ in read.values() for label, _, _ in found})
    own = set(map(spelling, names))
    renamed = [label if spelling(label) in own else _AS_IN_COCO.get(spelling(label), label) for label in theirs]
    index = {theirs[key]: place for key, place in classes_by_name(dict(enumerate(renamed)), names).items()}
    unknown = [label for label in theirs if label not in index]
    if unknown and not index:
        raise InputError(
            f"{source}: none of its classes, such as {unknown[0]!r}, is among the model's; "
            "if the model's names are missing or wrong, give `names` in a case file"
        )
    truths = {}
    for name, (found, size) in read.items():
        rows = [
            (x1, y1, x2 - x1, y2 - y1, (x2 - x1) * (y2 - y1), index[label], difficult)
            for label, (x1, y1, x2, y2), difficult in found
            if label in index
        ]
        truths[name] = Objects(np.array(rows, np.float64).reshape(-1, 7), [None] * len(rows) * masks, size)
    notes = [left_out(unknown)] if unknown else []
    hard = sum(int(truth.crowds.sum()) for truth in truths.values())
    return Labels(str(source), truths, notes + [f"{plural(hard, 'difficult object')} need not be found"] * bool(hard))


def _read_file(path: Path) -> tuple[list[_Object], tuple[int, int] | None]:
    try:
        root = ElementTree.parse(path).getroot()
    except (OSError, ValueError, LookupError, ElementTree.ParseError) as error:
        raise InputError(f"{path}: not readable XML ({error})") from error
    if root.tag != "annotation":
        raise InputError(f"{path}: not Pascal VOC labels, which start with <annotation>")
    found = []
    for number, entry in enumerate(root.findall("object"), 1):
        corners = [_number(entry, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
        if not (corners[0] <= corners[2] and corners[1] <= corners[3]):
            raise InputError(f"{path}: object {number} needs a <bndbox> with xmin <= xmax and ymin <= ymax")
        found.append((entry.findtext("name", "").strip(), corners, _number(entry, "difficult") == 1))
    height, width = (_number(root, f"size/{key}") for key in ("height", "width"))
    return found, (int(height), int(width)) if height > 0 and width > 0 else None


def _number(entry: ElementTree.Element, key: str) -> float:
    """NaN if there is none."""
    try:
        value = float(entry.findtext(key, "").replace(",", "."))
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan
