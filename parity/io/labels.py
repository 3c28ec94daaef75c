"""What the label formats share, and those with one label for an image: class folders and PNG masks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Generic, TypeVar

import numpy as np
from PIL import Image

from parity.core.errors import InputError
from parity.core.tensors import Array

T = TypeVar("T")

IGNORED_PIXEL = 255


@dataclass
class Labels(Generic[T]):
    source: str
    truths: dict[str, T]
    """By the image's name. An image that is not here has no known truth, and cannot be scored."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Objects:
    """The labelled objects of one image."""

    rows: Array
    """x, y, width, height, area, class, and 1 for a crowd."""
    outlines: list[Any]
    """COCO polygons or RLE for each row, or `None` where it has only a box. Empty unless masks were asked for."""
    size: tuple[int, int] | None = None
    """The image's height and width, if the labels state them."""
    relative: bool = False
    """Coordinates are fractions of the image's sides."""

    def in_pixels(self, size: tuple[int, int]) -> "Objects":
        if not self.relative:
            return self
        height, width = size
        outlines = [one and [(np.reshape(one[0], (-1, 2)) * (width, height)).ravel().tolist()] for one in self.outlines]
        return Objects(self.rows * (width, height, width, height, width * height, 1, 1), outlines, size)


def spelling(name: object) -> str:
    """A class name without its case and separators."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def pair_with_images(source: object, entries: Iterable[tuple[str, T]], images: Mapping[str, Path]) -> dict[str, T]:
    """For each image, the entry whose path has its stem; of several, the one whose folders are most like its own."""
    by_stem: dict[str, list[tuple[PurePath, T]]] = defaultdict(list)
    for text, entry in entries:
        path = PurePath(text.replace("\\", "/").casefold())
        by_stem[path.stem].append((path, entry))
    paired = {}
    for name, image in images.items():
        found = by_stem.get(image.stem.casefold(), [])
        if len(found) > 1:
            own = PurePath(str(image.absolute()).casefold())
            likeness = [(_shared_folders(path, own), path.suffix == own.suffix) for path, _ in found]
            if likeness.count(max(likeness)) > 1:
                raise InputError(f"{source}: more than one label could belong to {image}")
            found = [found[likeness.index(max(likeness))]]
        if found:
            paired[name] = found[0][1]
    if not paired:
        example = next(iter(images.values())).name
        raise InputError(f"{source}: has no label for any of the images, such as {example}")
    return paired


def _shared_folders(label: PurePath, image: PurePath) -> tuple[int, int]:
    folders = label.parts[:-1]
    shared = sum(part in image.parts[:-1] for part in folders)
    return shared, shared - len(folders)


def files_in(folder: Path, suffix: str) -> list[tuple[str, Path]]:
    """Each file with this suffix at any depth, with its path inside `folder`."""
    if not folder.is_dir():
        raise InputError(f"{folder}: {'not a folder of labels' if folder.exists() else 'no such file or folder'}")
    found = (path for path in folder.rglob("*") if path.suffix.lower() == suffix and not path.name.startswith("."))
    return [(str(path.relative_to(folder)), path) for path in sorted(found)]


def beside_images(images: Mapping[str, Path], folder: str, suffix: str) -> list[tuple[str, Path]]:
    """The label files that a data set implies: `images` in a path becomes `folder`, else they lie with the images."""
    places = set()
    for parent in {path.absolute().parent for path in images.values()}:
        at = max((index for index, part in enumerate(parent.parts) if part.lower() == "images"), default=None)
        swapped = parent if at is None else Path(*parent.parts[:at], folder, *parent.parts[at + 1 :])
        places.add(swapped if swapped.is_dir() else parent)
    found = {path for place in places for _, path in files_in(place, suffix)} - {p.absolute() for p in images.values()}
    return [(str(path), path) for path in sorted(found)]


def classes_by_name(theirs: Mapping[int, object], names: Sequence[str]) -> dict[int, int]:
    """The model's class for each of the labels' ids that has the same name."""
    ours = {spelling(name): index for index, name in reversed(list(enumerate(names)))}
    return {key: ours[spelling(name)] for key, name in theirs.items() if spelling(name) in ours}


def read_class_folders(folder: Path, images: Mapping[str, Path], names: Sequence[str], classes: int) -> Labels[int]:
    """A folder for each class, named after the class or its number; else one for every class, in sorted order."""
    if not folder.is_dir():
        raise InputError(f"{folder}: a classifier's labels are a folder with one subfolder for each class")
    folders = sorted(entry for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    index, notes = classes_by_name({place: entry.name for place, entry in enumerate(folders)}, names), []
    if len(index) < len(folders):
        if all(entry.name.isdecimal() and int(entry.name) < classes for entry in folders):
            index = {place: int(entry.name) for place, entry in enumerate(folders)}
        elif len(folders) == classes:
            index = {place: place for place in range(classes)}
            notes.append("the class folders do not bear the model's class names, so their sorted order was used")
        else:
            odd = next(entry.name for place, entry in enumerate(folders) if place not in index)
            raise InputError(f"{folder}: {odd!r} is neither the name nor the number of one of the model's classes")
    entries = [
        (str(path.relative_to(folder)), index[place])
        for place, entry in enumerate(folders)
        for path in entry.rglob("*")
        if path.is_file()
    ]
    return Labels(str(folder), pair_with_images(folder, entries, images), notes)


def read_mask(path: Path, size: tuple[int, int], classes: int) -> Array:
    """A PNG whose grey levels or palette indices are class numbers, with -1 for the pixels to ignore."""
    try:
        with Image.open(path) as image:
            mask = np.asarray(image).astype(np.int32)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable PNG") from error
    if mask.ndim == 3:
        if mask.shape[2] > 2 and (mask[..., :3] != mask[..., :1]).any():
            raise InputError(f"{path}: a colour mask; save class numbers as grey levels or palette indices")
        mask = mask[..., 0]
    if mask.shape != size:
        raise InputError(f"{path}: the mask is {mask.shape[1]}x{mask.shape[0]}, but its image is {size[1]}x{size[0]}")
    if classes <= IGNORED_PIXEL:
        black_and_white = classes == 2 and not (mask == 1).any()
        mask[mask == IGNORED_PIXEL] = 1 if black_and_white else -1
    if mask.max() >= classes:
        raise InputError(f"{path}: holds class {mask.max()}, but the model's classes are 0 to {classes - 1}")
    return mask
