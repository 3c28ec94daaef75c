"""YOLO labels: a text file for each image, with a box or a polygon on each line."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from parity.core.errors import InputError
from parity.core.words import plural
from parity.io.labels import (
    Labels,
    Objects,
    beside_images,
    classes_by_name,
    contradicts,
    files_in,
    left_out,
    pair_with_images,
)
from parity.io.samples import read_data_set
from parity.io.text import is_yaml, read_text

_MARGIN = 0.5
"""Tools let a box reach past the image's edge; a value further out than this is in pixels."""


def read_yolo(
    source: Path, images: Mapping[str, Path], names: Sequence[str], classes: int, masks: bool = False
) -> Labels[Objects]:
    """`source` is a folder or a data set YAML. An image with no file shows nothing, as in Ultralytics."""
    index: Mapping[int, int | None] = {number: number for number in range(classes)}
    notes: list[str] = []
    if is_yaml(source) and not source.is_dir():
        entries = beside_images(images, "labels", ".txt")
        index, notes = _renumbered(source, names, classes) or (index, notes)
    else:
        entries = files_in(source, ".txt")
    files = pair_with_images(source, entries, images)
    truths = {name: _read_file(files.get(name), index, classes, masks) for name in images}
    bare = len(images) - len(files)
    notes += [f"no label file for {plural(bare, 'image')}: taken to show nothing"] if bare else []
    return Labels(str(source), truths, notes)


def _renumbered(file: Path, names: Sequence[str], classes: int) -> tuple[dict[int, int | None], list[str]] | None:
    """A data set may list the model's classes in another order, only some of them, or others too, which get `None`."""
    listed = read_data_set(file).get("names")
    pairs = listed.items() if isinstance(listed, dict) else enumerate(listed if isinstance(listed, list) else ())
    theirs = {int(key): name for key, name in pairs if str(key).isdecimal()}
    named = classes_by_name(theirs, names)
    unknown = [name for key, name in theirs.items() if key not in named]
    if not named or (unknown and len(theirs) == classes and not contradicts({key: key for key in theirs}, named)):
        return None
    return {key: named.get(key) for key in theirs}, [left_out(unknown)] if unknown else []


def _read_file(path: Path | None, index: Mapping[int, int | None], classes: int, masks: bool) -> Objects:
    rows, outlines = [], []
    for number, line in enumerate(read_text(path).splitlines() if path else (), 1):
        where = f"{path}, line {number}"
        try:
            values = _numbers(line)
        except ValueError:
            raise InputError(f"{where}: {line.strip()[:60]!r} is not a row of numbers") from None
        if not values:
            continue
        label, *points = values
        if len(points) != 4 and (len(points) < 6 or len(points) % 2):
            raise InputError(f"{where}: {len(values)} values; expected a class, then a box or a polygon's points")
        if not all(-_MARGIN <= value <= 1 + _MARGIN for value in points):
            raise InputError(f"{where}: coordinates must be fractions of the image's sides, from 0 to 1")
        if label not in index:
            raise InputError(f"{where}: class {label:g} is not one of the model's {classes}, which start at 0")
        if len(points) == 4:
            width, height = points[2:]
            left, top = points[0] - width / 2, points[1] - height / 2
        else:
            left, top = min(points[::2]), min(points[1::2])
            width, height = max(points[::2]) - left, max(points[1::2]) - top
        if width < 0 or height < 0:
            raise InputError(f"{where}: a box with a negative side")
        if (ours := index[int(label)]) is not None:
            rows.append((left, top, width, height, width * height, ours, 0))
            outlines.append([points] if len(points) > 4 else None)
    return Objects(np.array(rows, np.float64).reshape(-1, 7), outlines if masks else [], relative=True)


def _numbers(line: str) -> list[float]:
    """Where spaces or semicolons part the values, a comma within one is a decimal comma."""
    line = line.partition("#")[0].replace('"', "")
    words = [word.strip(",") for word in line.replace(";", " ").split()]
    if len(words) < 5:
        words = re.split(r"[\s,;]+", line)
    return [float(word.replace(",", ".")) for word in words if word]
