"""Small pictures, and keeping the worst few of many."""

from collections.abc import Callable
from typing import Generic, TypeVar

import cv2
import numpy as np

from parity.core.evidence import HeatMap
from parity.core.tensors import Array

T = TypeVar("T")

PHOTO_SIDE = 640


class Worst(Generic[T]):
    """The `most` items of highest severity; among equals, the first. An item is made only if it would be kept."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._kept: list[tuple[float, T]] = []

    def offer(self, severity: float, make: Callable[[], T]) -> None:
        if len(self._kept) < self._most or severity > self._kept[-1][0]:
            self._kept = sorted([*self._kept, (severity, make())], key=lambda entry: -entry[0])[: self._most]

    @property
    def items(self) -> list[T]:
        return [item for _, item in self._kept]


def shrink(image: Array, side: int, method: int = cv2.INTER_AREA) -> Array:
    """`image` with no side longer than `side`."""
    gain = side / max(image.shape[:2])
    if gain >= 1:
        return image
    return cv2.resize(image, [max(1, round(length * gain)) for length in image.shape[1::-1]], interpolation=method)


def jpeg(image: Array) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 70])[1].tobytes()


def png(image: Array) -> bytes:
    return cv2.imencode(".png", image, [cv2.IMWRITE_PNG_COMPRESSION, 6])[1].tobytes()


def heat_map(errors: Array, side: int, encode: Callable[[Array], bytes] = png) -> HeatMap:
    """Of a 2-D array of absolute errors. A cell shows the largest that it covers, so that no lone error is lost."""
    for axis, length in enumerate(errors.shape):
        if length > side:
            errors = np.maximum.reduceat(errors, np.arange(side) * length // side, axis)
    finite = np.isfinite(errors)
    peak = float(errors.max(where=finite, initial=0))
    levels = np.where(finite, errors / (peak or 1), 1) * 255
    return HeatMap(picture=encode(cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_INFERNO)), peak=peak)
