"""COCO JSON labels."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from parity.core.errors import InputError
from parity.io.labels import Labels, Objects, classes_by_name, contradicts, left_out, pair_with_images
from parity.io.text import read_text

_COCO_IDS = [key for key in range(1, 91) if key not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
"""COCO numbers 91 categories and labels 80 of them, which models number from 0."""


_Outline = list[Any] | dict[str, Any] | Literal[""] | None


class _Image(Struct):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Category(Struct):
    id: int
    name: str = ""


class _Annotation(Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: int | bool | None = 0
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    """Most of the file, so it is parsed only where masks are scored."""
    keypoints: msgspec.Raw = msgspec.Raw(b"null")


class _File(Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(
    path: Path, images: Mapping[str, Path], names: Sequence[str], classes: int, masks: bool = False, keypoints: int = 0
) -> Labels[Objects]:
    """A listed image with no annotations shows nothing. Of an image that is not listed, nothing is known."""
    try:
        file = msgspec.json.decode(read_text(path), type=_File, strict=False)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: not COCO instance labels ({str(error).replace('`$.', '`')})") from error
    listed = pair_with_images(path, ((image.file_name, image) for image in file.images), images)
    uses = Counter(key for key, _ in {(str(image.id), image.file_name) for image in file.images})
    if shared := next((image for image in listed.values() if uses[str(image.id)] > 1), None):
        raise InputError(f"{path}: {shared.file_name} shares its id {shared.id} with another image; renumber them")
    index, notes = _classes(path, file, names, classes)
    by_image = defaultdict(list)
    for annotation in file.annotations:
        if annotation.category_id in index:
            by_image[str(annotation.image_id)].append(annotation)
    truths = {}
    for name, image in listed.items():
        found = by_image[str(image.id)]
        rows = [(*a.bbox, a.area or a.bbox[2] * a.bbox[3], index[a.category_id], bool(a.iscrowd)) for a in found]
        outlines = [_outline(path, a) for a in found] if masks else []
        size = (image.height, image.width) if image.height and image.width else None
        points = np.reshape([_points(path, a, keypoints) for a in found], (-1, keypoints, 3)) if keypoints else None
        truths[name] = Objects(np.array(rows, np.float64).reshape(-1, 7), outlines, size, points=points)
    return Labels(str(path), truths, notes)


def _points(path: Path, annotation: _Annotation, count: int) -> list[float]:
    try:
        values = msgspec.json.decode(annotation.keypoints, type=list[float] | None) or [0.0] * 3 * count
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path}: the key points of an object in image {annotation.image_id} are not numbers"
        ) from error
    if len(values) != 3 * count:
        raise InputError(f"{path}: an object has {len(values) / 3:g} key points, but the model has {count}")
    return values


def _outline(path: Path, annotation: _Annotation) -> Any:
    try:
        outline = msgspec.json.decode(annotation.segmentation, type=_Outline, strict=False)
        if isinstance(outline, list) and outline and isinstance(outline[0], list):
            outline = msgspec.convert(outline, list[list[float]], strict=False)
        elif isinstance(outline, list):
            outline = msgspec.convert(outline, list[float], strict=False)
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path}: a segmentation in image {annotation.image_id} is neither polygons nor RLE"
        ) from error
    if isinstance(outline, list) and outline and not isinstance(outline[0], list):
        outline = [outline]  # Some tools write a lone polygon without the list around it.
    return ([polygon for polygon in outline if len(polygon) >= 6] if isinstance(outline, list) else outline) or None


def _classes(path: Path, file: _File, names: Sequence[str], classes: int) -> tuple[dict[int, int], list[str]]:
    """The model's class for each category: by name, else by order, if that contradicts no name."""
    theirs = {category.id: category.name for category in sorted(file.categories, key=lambda category: category.id)}
    used = {annotation.category_id for annotation in file.annotations}
    if strays := used - theirs.keys():
        raise InputError(f"{path}: category {min(strays)} is used but not listed under `categories`")
    named = classes_by_name(theirs, names)
    if used <= named.keys():
        return named, []
    orders = [list(theirs)] if len(theirs) == classes else []
    is_coco = named or theirs.get(1) == "person" or max(theirs) > len(_COCO_IDS)
    if classes == len(_COCO_IDS) and used <= set(_COCO_IDS) and is_coco:
        orders.append(_COCO_IDS)
    if list(theirs) == list(range(classes + 1)) and 0 not in used:  # A background or a parent category comes first.
        orders.append(list(theirs)[1:])
    for order in orders:
        index = {key: place for place, key in enumerate(order)}
        if not contradicts(index, named):
            return index, ["the labels' categories were paired with the model's classes by id, as not all names match"]
    unknown = [theirs[key] for key in sorted(used - named.keys())]
    if not used & named.keys():
        raise InputError(
            f"{path}: none of its categories, such as {unknown[0]!r}, is among the model's {classes} classes; "
            "if the model's names are wrong, give `names` in a case file"
        )
    return named, [left_out(unknown)]
