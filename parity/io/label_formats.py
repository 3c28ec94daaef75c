"""Choosing the reader for a detector's labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from parity.io.labels import Labels, Objects
from parity.io.labels_coco import read_coco
from parity.io.labels_voc import holds_voc, read_voc
from parity.io.labels_yolo import read_yolo
from parity.io.text import is_yaml


def read_objects(
    source: Path,
    images: Mapping[str, Path],
    names: Sequence[str],
    classes: int,
    masks: bool = False,
    keypoints: int = 0,
) -> Labels[Objects]:
    """With `masks`, each object's outline is read too, and with `keypoints`, so many key points."""
    if holds_voc(source):
        return read_voc(source, images, names, masks)
    read = read_yolo if source.is_dir() or is_yaml(source) else read_coco
    return read(source, images, names, classes, masks, keypoints)
