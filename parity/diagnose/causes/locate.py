"""Finding the image in a target's input: how its bytes are to be read, and roughly where and how it lies."""

from collections.abc import Iterator
from itertools import product
from operator import itemgetter

import cv2
import numpy as np
from msgspec.structs import replace

from parity.core.tensors import Array
from parity.diagnose.causes.base import Cause, dtype_cause
from parity.diagnose.causes.recipe import INTERLEAVED, PLANAR, TURNS, Colour, centred, layout_cause
from parity.diagnose.causes.sources import wrap_cause
from parity.io.images import turned
from parity.stages.geometry import Placement, place
from parity.stages.preprocess import Preprocess

_THUMBNAIL = 80
_SURE = 0.985
"""The correlation of thumbnails at which no other turn is tried."""
_TAME = 1000.0
"""Unwritten memory may hold any number, which would swamp a correlation."""


def pictures(stage: Preprocess, tensor: Array) -> Iterator[tuple[Array, Cause | None]]:
    """`tensor` as `[H,W,3]`: as it is declared, then under the mix-ups that make it smoothest."""
    planar = stage.settings.layout == "nchw"

    def declared(values: Array) -> Array:
        values = values.reshape(tensor.shape[1:])
        return values.transpose(1, 2, 0) if planar else values

    plain = declared(tensor)
    height, width, _ = plain.shape
    flat = np.ascontiguousarray(tensor).reshape(-1)
    readings = [
        (flat.reshape(height, width, 3), layout_cause(stage, INTERLEAVED)),
        (flat.reshape(3, height, width).transpose(1, 2, 0), layout_cause(stage, PLANAR)),
        (plain.reshape(3, height, width).transpose(1, 2, 0), layout_cause(stage, PLANAR)),
    ]
    if tensor.dtype.itemsize > 1 and tensor.dtype != np.float16:
        verb = "saved" if tensor.dtype.kind in "iu" else "read"
        cause = dtype_cause(stage.name, f"float16 {verb} as {tensor.dtype.name}")
        readings.append((declared(flat.view(np.float16)[: flat.size]), cause))
    own = _roughness(plain)
    smoother = sorted((rough, i) for i, (values, _) in enumerate(readings) if (rough := _roughness(values)) != own)
    yield plain.astype(np.float32), None
    yield from _unwrapped(stage, plain.astype(np.float32))
    for _, index in smoother[:2]:
        yield readings[index][0].astype(np.float32), readings[index][1]


def _unwrapped(stage: Preprocess, picture: Array) -> Iterator[tuple[Array, Cause]]:
    """The picture with its levels brought back into a byte's range, if some lie one turn outside it."""
    colour = Colour.of(stage.settings)
    levels = colour.levels(picture)
    turns = np.floor((levels + 0.5) / 256)
    if np.abs(turns).max() == 1 and not (turns.min() < 0 < turns.max()):
        words = "pixels pass through a signed byte" if turns.min() < 0 else "the mean is subtracted from unsigned bytes"
        yield colour.apply(levels - 256 * turns), wrap_cause(words)


def _tamed(values: Array) -> Array:
    return np.clip(np.nan_to_num(values.astype(np.float32)), -_TAME, _TAME)


def _roughness(picture: Array) -> float:
    """How much neighbouring pixels and channels differ, against the spread of the values."""
    values = _tamed(picture[:: max(len(picture) // 32, 1)])
    values -= values.mean((0, 1))
    spread = float(np.abs(values).mean())
    return (
        float(np.abs(np.diff(values, axis=1)).mean() + np.abs(np.diff(values, axis=2)).mean()) / spread if spread else 9
    )


def _sizes(stage: Preprocess, source: tuple[int, int], canvas: tuple[int, int]) -> list[tuple[int, int]]:
    """The sizes that an image might be resized to, the expected one first."""
    settings = stage.settings
    fits = [settings, *(replace(settings, fit=fit, crop_fraction=1.0) for fit in ("letterbox", "stretch", "crop"))]
    fits += [replace(settings, fit="crop", crop_fraction=fraction) for fraction in (0.875, 0.9, 0.95, 224 / 232)]
    sizes = [place(source, canvas, fit).resized for fit in fits]
    if canvas != stage.size:
        sizes.insert(0, stage.placement(source).resized)
    if settings.fit == "crop":
        sizes.append((int(canvas[0] / settings.crop_fraction), int(canvas[1] / settings.crop_fraction)))
    if np.less_equal(source, canvas).all():  # Never enlarged.
        sizes.append(source)
    return list(dict.fromkeys(sizes))


def _slide(
    content: Array, canvas: Array, near: tuple[int, int] | None = None, reach: int = 0
) -> tuple[float, int, int]:
    """The correlation and offset at which two grey images agree best; with `near`, within `reach` of that offset."""
    starts, template, field = [], [], []
    for axis in (0, 1):
        size, room = content.shape[axis], canvas.shape[axis]
        low, high = (near[axis] - reach, near[axis] + reach) if near else sorted((0, room - size))
        # The part of the content that lies on the canvas at every offset, less an edge that the padding may tint.
        start, stop = max(-low, 0) + 1, min(size, room - high) - 1
        if stop - start < 2:
            return -1.0, *(near or (0, 0))
        starts.append(low)
        template.append(slice(start, stop))
        field.append(slice(start + low, stop + high))
    scores = np.nan_to_num(cv2.matchTemplate(canvas[tuple(field)], content[tuple(template)], cv2.TM_CCOEFF_NORMED))
    row, column = np.unravel_index(scores.argmax(), scores.shape)
    return float(scores[row, column]), starts[0] + int(row), starts[1] + int(column)


def _shrunk(grey: Array, size: tuple[int, ...], step: float) -> Array:
    return cv2.resize(grey, [max(round(n / step), 1) for n in size[::-1]], interpolation=cv2.INTER_AREA)


def locate(stage: Preprocess, image: Array, picture: Array) -> Iterator[tuple[int, list[Placement]]]:
    """The likeliest turns and sizes, each with the placements within a pixel of where the image seems to lie."""
    canvas = picture.shape[0], picture.shape[1]
    weights, step = np.full((1, 3), 1 / 3, np.float32), max(max(canvas) / _THUMBNAIL, 1)
    grey = cv2.transform(_tamed(picture), weights)
    upright = cv2.transform(image, weights)
    small = _shrunk(grey, canvas, step)
    thumbnail = _shrunk(upright, upright.shape, max(max(upright.shape) / (4 * _THUMBNAIL), 1)).astype(np.float32)
    found = []
    for turn in range(len(TURNS)):
        source = (image.shape[1], image.shape[0]) if turn % 2 else (image.shape[0], image.shape[1])
        for size in _sizes(stage, source, canvas):
            content = _shrunk(turned(thumbnail, turn), size, step)
            middle = centred((content.shape[0], content.shape[1]), (small.shape[0], small.shape[1]))
            score, top, left = max(_slide(content, small), _slide(content, small, middle, 1))
            found.append((score, turn, source, size, (round(top * step), round(left * step))))
        if max(found)[0] > _SURE:
            break
    best = max(found)[0]
    for score, turn, source, size, near in sorted(found, key=lambda entry: -round(entry[0], 2))[:3]:
        if score > max(best - 0.1, 0.5):
            content = cv2.resize(turned(upright, turn), size[::-1]).astype(np.float32)
            _, top, left = _slide(content, grey, near, int(step) + 2)
            yield turn, _around(stage, Placement(source, size, (top, left), canvas))
    if rough := _rescaled(stage, upright, thumbnail, grey, step):
        yield 0, _around(stage, rough)


def _rescaled(stage: Preprocess, upright: Array, thumbnail: Array, grey: Array, step: float) -> Placement | None:
    """The centred image at whatever scale fits, as after a crop of any fraction."""
    source, canvas = (upright.shape[0], upright.shape[1]), (grey.shape[0], grey.shape[1])
    small, usual = _shrunk(grey, canvas, step), min(stage.placement(source).resized)

    def fit(side: float, coarse: bool) -> tuple[float, Placement]:
        height, width = (max(int(n * int(side) / min(source)), 1) for n in source)
        content = _shrunk(thumbnail, (height, width), step) if coarse else cv2.resize(upright, (width, height))
        field = small if coarse else grey
        score, top, left = _slide(content.astype(np.float32), field, centred(content.shape[:2], field.shape[:2]), 1)
        return score, Placement(source, (height, width), (top, left), canvas)

    score, rough = max((fit(side, True) for side in np.arange(0.7 * usual, 1.4 * usual, step)), key=itemgetter(0))
    sides = min(rough.resized) + np.arange(-int(step) - 1, int(step) + 2)
    return max((fit(side, False) for side in sides.tolist()), key=itemgetter(0))[1] if score > 0.9 else None


def _around(stage: Preprocess, rough: Placement) -> list[Placement]:
    """The reference's own placement comes first, if it is among them."""
    gain = max(rough.gain) if np.greater(rough.resized, rough.canvas).any() else min(rough.gain)
    gain = next((g for g, a, b in zip(rough.gain, rough.resized, rough.canvas, strict=True) if a == b), gain)
    exact = np.multiply(rough.source, gain)
    sizes = [rough.resized]
    for rounded in (np.floor(exact + 1e-9), np.floor(exact + 0.5), np.ceil(exact - 1e-9), np.ceil(exact - 1e-9) - 1):
        if np.abs(rounded - rough.resized).max() <= 1 and rounded.min() >= 1:
            sizes.append((int(rounded[0]), int(rounded[1])))
    right = place(rough.source, rough.canvas, stage.settings).offset
    offsets = [(rough.offset[0] + down, rough.offset[1] + across) for down, across in product((0, -1, 1), repeat=2)]
    usual = [offset for offset in (right, (0, 0)) if np.abs(np.subtract(offset, rough.offset)).max() <= 3]
    pairs = dict.fromkeys(product(sizes, [*usual, *offsets]))
    return [Placement(rough.source, size, offset, rough.canvas) for size, offset in pairs]
