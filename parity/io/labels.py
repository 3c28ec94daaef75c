"""What the label formats share: their types, and pairing labels with images and with the model's classes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path, PurePath
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from parity.core.errors import InputError
from parity.core.tensors import Array
from parity.core.words import plural

T = TypeVar("T")
_Likeness: TypeAlias = tuple[int, int, bool]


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
    points: Array | None = None
    """`[objects, key points, 3]`: x, y, and 0 where it is not labelled. `None` unless they were asked for."""

    @property
    def rects(self) -> Array:
        return self.rows[:, :4]

    @property
    def areas(self) -> Array:
        return self.rows[:, 4]

    @property
    def classes(self) -> Array:
        return self.rows[:, 5]

    @property
    def crowds(self) -> Array:
        return self.rows[:, 6] > 0

    def in_pixels(self, size: tuple[int, int]) -> "Objects":
        if not self.relative:
            return self
        height, width = size
        outlines = [one and [(np.reshape(one[0], (-1, 2)) * (width, height)).ravel().tolist()] for one in self.outlines]
        points = None if self.points is None else self.points * (width, height, 1)
        return Objects(self.rows * (width, height, width, height, width * height, 1, 1), outlines, size, points=points)


def spelling(name: object) -> str:
    """A class name without its case and separators."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def pair_with_images(source: object, entries: Iterable[tuple[str, T]], images: Mapping[str, Path]) -> dict[str, T]:
    """For each image, the entry whose path has its stem; of several, the one whose folders are most like its own.

    Stems repeat across folders, so an image with no label must not borrow another's.
    """
    by_stem: dict[str, list[tuple[PurePath, T]]] = defaultdict(list)
    for text, entry in entries:
        path = PurePath(text.replace("\\", "/").casefold())
        by_stem[path.stem].append((path, entry))
    folders = {path.parts[:-1] for found in by_stem.values() for path, _ in found}
    claims: dict[str, tuple[_Likeness, PurePath, T]] = {}
    strongest: dict[PurePath, _Likeness] = {}
    for name, image in images.items():
        own = PurePath(str(image.absolute()).casefold())
        found = [pair for pair in by_stem.get(own.stem, ()) if not _in_a_sibling(pair[0], own, folders)]
        if likeness := [_likeness(path, own) for path, _ in found]:
            best = max(likeness)
            if likeness.count(best) > 1:
                raise InputError(f"{source}: more than one label could belong to {image}")
            path, entry = found[likeness.index(best)]
            claims[name], strongest[path] = (best, path, entry), max(best, strongest.get(path, best))
    if not claims:
        example = next(iter(images.values())).name
        raise InputError(f"{source}: has no label for any of the images, such as {example}")
    return {name: entry for name, (best, path, entry) in claims.items() if best == strongest[path]}


def _likeness(label: PurePath, image: PurePath) -> _Likeness:
    folders = label.parts[:-1]
    shared = sum(part in image.parts[:-1] for part in folders)
    return shared, shared - len(folders), label.suffix == image.suffix


def _in_a_sibling(label: PurePath, image: PurePath, folders: Set[tuple[str, ...]]) -> bool:
    """Whether the label lies in such a folder as `train`, beside the `val` that is named like the image's own."""
    home = next((part for part in reversed(image.parts[:-1]) if part != "images"), "")
    parts = label.parts[:-1]
    return home not in parts and any((*parts[:at], home, *parts[at + 1 :]) in folders for at in range(len(parts)))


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
    """The model's class for each of the labels' ids that has the same name.

    Case and separators count only where they tell classes apart, as `A` from `a`. Names that repeat pair in order.
    """
    index: dict[int, int] = {}
    for spelt in (spelling, str):
        groups: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, named in enumerate((theirs.items(), enumerate(names))):
            for key, name in named:
                groups[spelt(name)][side].append(key)
        groups.pop("", None)
        for keys, places in groups.values():
            if places:
                index.update(zip(keys, places if len(places) == len(keys) else repeat(places[0]), strict=False))
    return index


def contradicts(index: Mapping[int, int], named: Mapping[int, int]) -> bool:
    """Whether pairing the classes so would part two that have the same name."""
    return any(index.get(key, place) != place for key, place in named.items())


def left_out(unknown: Sequence[object]) -> str:
    return f"left out {plural(len(unknown), 'labelled class')} that the model lacks, such as {unknown[0]!r}"
