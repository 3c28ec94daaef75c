"""A classifier's labels: a folder for each class."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from parity.core.errors import InputError
from parity.io.labels import Labels, classes_by_name, contradicts, pair_with_images


def read_class_folders(folder: Path, images: Mapping[str, Path], names: Sequence[str], classes: int) -> Labels[int]:
    """A folder for each class, named after the class or its number; else one for every class, in sorted order."""
    if not folder.is_dir():
        raise InputError(f"{folder}: a classifier's labels are a folder with one subfolder for each class")
    folders = sorted(entry for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    index, notes = classes_by_name({place: entry.name for place, entry in enumerate(folders)}, names), []
    if len(index) < len(folders):
        if all(entry.name.isdecimal() and int(entry.name) < classes for entry in folders):
            index = {place: int(entry.name) for place, entry in enumerate(folders)}
        elif len(folders) == classes and not contradicts(in_order := dict(enumerate(range(classes))), index):
            index = in_order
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
