"""Seeded, labelled scenes, written as ordinary data sets.

A scene depends only on its split and index, so a longer set starts with the shorter one and
differently named splits share nothing. The bundled weights saw the split "train" alone.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from parity.demo.painting import CLASSES, Pixels, Scene, paint_portrait, paint_scene

__all__ = ["CLASSES", "class_scene", "scene", "write_class_scenes", "write_scenes"]


def _generator(name: str, index: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(name.encode()), index])


def scene(split: str, index: int) -> Scene:
    """The scene at `index` of a split, for detection and segmentation."""
    return paint_scene(_generator(f"scenes/{split}", index))


def class_scene(split: str, index: int) -> Scene:
    """The single-object scene at `index` of a split; the classes take turns."""
    return paint_portrait(_generator(f"classes/{split}", index), index % len(CLASSES))


def _write_image(path: Path, pixels: Pixels) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    path.write_bytes(cv2.imencode(path.suffix, stored)[1].tobytes())


def _run_lengths(mask: Pixels) -> list[int]:
    """COCO's uncompressed RLE: column by column, starting with a run of zeros."""
    edges = np.flatnonzero(np.diff(mask.ravel(order="F"), prepend=np.uint8(0)))
    return [int(run) for run in np.diff(edges, prepend=0, append=mask.size)]


def write_scenes(folder: Path, split: str, count: int) -> None:
    """Write images/, labels/ (YOLO), masks/ (class + 1) and annotations.json (COCO, class + 1)."""
    (folder / "labels").mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for index in range(count):
        painted, stem = scene(split, index), f"{split}_{index:05d}"
        height, width = painted.instances.shape
        semantic = np.array([0, *(label + 1 for label in painted.classes)], np.uint8)
        _write_image(folder / "images" / f"{stem}.jpg", painted.image)
        _write_image(folder / "masks" / f"{stem}.png", semantic[painted.instances])
        images.append({"id": index + 1, "file_name": f"{stem}.jpg", "width": width, "height": height})
        rows = []
        for number, (x, y, w, h) in enumerate(painted.boxes()):
            label, mask = painted.classes[number], (painted.instances == number + 1).view(np.uint8)
            box = ((x + w / 2) / width, (y + h / 2) / height, w / width, h / height)
            rows.append(f"{label} " + " ".join(f"{value:.6f}" for value in box) + "\n")
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": index + 1,
                    "category_id": label + 1,
                    "bbox": [x, y, w, h],
                    "area": int(np.count_nonzero(mask)),
                    "iscrowd": 0,
                    "segmentation": {"size": [height, width], "counts": _run_lengths(mask)},
                }
            )
        (folder / "labels" / f"{stem}.txt").write_text("".join(rows))
    coco = {
        "info": {"description": f"Parity's generated scenes, split {split}"},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)],
    }
    (folder / "annotations.json").write_text(json.dumps(coco))


def write_class_scenes(folder: Path, split: str, count: int) -> None:
    """Write `count` single-object images in all, as folder/<class name>/*.jpg."""
    for name in CLASSES:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        painted = class_scene(split, index)
        path = folder / CLASSES[painted.classes[0]] / f"{split}_{index:05d}.jpg"
        _write_image(path, painted.image)
