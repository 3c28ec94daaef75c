"""YOLO labels: a text file for each image, with a box, a box and its key points, or a polygon on each line."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from parity.core.detections import AREA_OF_BOX
from parity.core.errors import InputError
from parity.core.tensors import Array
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
    source: Path,
    images: Mapping[str, Path],
    names: Sequence[str],
    classes: int,
    masks: bool = False,
    keypoints: int = 0,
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
    truths = {name: _read_file(files.get(name), index, classes, masks, keypoints) for name in images}
    bare = len(images) - len(files)
    notes += [f"no label file for {plural(bare, 'image')}: treated as having no objects"] if bare else []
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


def _read_file(
    path: Path | None, index: Mapping[int, int | None], classes: int, masks: bool, keypoints: int
) -> Objects:
    rows, outlines, poses = [], [], []
    for number, line in enumerate(read_text(path).splitlines() if path else (), 1):
        where = f"{path}, line {number}"
        try:
            values = _numbers(line)
        except ValueError:
            raise InputError(f"{where}: {line.strip()[:60]!r} is not a row of numbers") from None
        if not values:
            continue
        label, *points = values
        points, pose = (points[:4], _pose(points[4:], keypoints, where)) if keypoints else (points, None)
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
            rows.append((left, top, width, height, width * height * (AREA_OF_BOX if keypoints else 1), ours, 0))
            poses.append(pose)
            outlines.append([points] if len(points) > 4 else None)
    table = np.array(poses, np.float64).reshape(-1, keypoints, 3) if keypoints else None
    return Objects(np.array(rows, np.float64).reshape(-1, 7), outlines if masks else [], relative=True, points=table)


def _pose(values: list[float], count: int, where: str) -> Array:
    """`[count,3]`. Without a third value, a key point is labelled unless it is negative or lies at 0, 0."""
    if len(values) not in (2 * count, 3 * count):
        raise InputError(f"{where}: {len(values) + 5} values; expected a class, a box and {count} key points")
    points = np.reshape(values, (count, -1))
    if not (np.isfinite(points).all() and points[:, :2].max() <= 1 + _MARGIN):
        raise InputError(f"{where}: key points must be fractions of the image's sides, from 0 to 1")
    return points if points.shape[1] == 3 else np.column_stack([points, (points >= 0).all(1) & points.any(1)])


def _numbers(line: str) -> list[float]:
    """Where spaces or semicolons part the values, a comma within one is a decimal comma."""
    line = line.partition("#")[0].replace('"', "")
    words = [word.strip(",") for word in line.replace(";", " ").split()]
    if len(words) < 5:
        words = re.split(r"[\s,;]+", line)
    return [float(word.replace(",", ".")) for word in words if word]
