"""Paints one labelled scene from a random generator."""

import colorsys
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Outline = NDArray[np.float64]

MAX_OBJECTS = 10
_SUBPIXEL_BITS = 4


def _polygon(corners: int, radii: tuple[float, ...] = (1.0,)) -> Outline:
    angles = (np.arange(corners) + 0.5) * 2 * np.pi / corners
    points = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return np.asarray(points * np.resize(radii, corners)[:, None])


_DISC = _polygon(32)
_SQUARE = _polygon(4) * 1.15
_ARM = np.array([[0.95, -0.3], [0.95, 0.3], [0.3, 0.3]])
_CROSS = np.concatenate([_ARM, _ARM[:, ::-1] * (-1, 1), -_ARM, _ARM[:, ::-1] * (1, -1)])

# Outlines (a second one is a hole) and hue in degrees (None: any). Swapping the red and blue
# channels turns each coloured class into its twin, so a BGR fault costs detections.
# Alphabetical, because folder-per-class data sets number their classes that way.
_KINDS: dict[str, tuple[list[Outline], float | None]] = {
    "blue ball": ([_DISC], 235),
    "cross": ([_CROSS], None),
    "cyan box": ([_SQUARE], 185),
    "red ball": ([_DISC], 0),
    "ring": ([_DISC, _DISC * 0.55], None),
    "star": ([_polygon(10, (1.1, 0.5))], None),
    "triangle": ([_polygon(3) * 1.15], None),
    "yellow box": ([_SQUARE], 52),
}
CLASSES: tuple[str, ...] = tuple(_KINDS)


@dataclass(frozen=True)
class Scene:
    """An RGB image, its instance map (0 is background, i + 1 is object i) and the classes."""

    image: Pixels
    instances: Pixels
    classes: tuple[int, ...]

    def boxes(self) -> list[tuple[int, ...]]:
        """x, y, width and height of each object's visible pixels."""
        masks = (self.instances == number + 1 for number in range(len(self.classes)))
        return [tuple(cv2.boundingRect(mask.view(np.uint8))) for mask in masks]


@dataclass(frozen=True)
class _Stamp:
    """A shape's coverage (0-255) of a window of the image."""

    window: tuple[slice, slice]
    coverage: Pixels


def _colour(rng: np.random.Generator, hue: float | None) -> NDArray[np.float32]:
    hue = rng.uniform(0, 360) if hue is None else rng.normal(hue, 13)
    rgb = colorsys.hsv_to_rgb(hue / 360 % 1, rng.uniform(0.45, 1), rng.uniform(0.5, 1))
    return np.array(rgb, np.float32) * 255


def _stamp(rng: np.random.Generator, image: Pixels, outlines: list[Outline], centre: Outline, size: float) -> _Stamp:
    """Stretch, turn and rasterise a shape whose centre lies inside the image."""
    angle, stretch = rng.uniform(0, 2 * np.pi), rng.uniform(0.8, 1.25)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    placed = [(line * (stretch, 1 / stretch)) @ turn * size / 2 + centre for line in outlines]
    low = np.clip(placed[0].min(axis=0) - 2, 0, centre).astype(int)
    high = np.clip(placed[0].max(axis=0) + 3, centre + 1, image.shape[1::-1]).astype(int)
    coverage = np.zeros((high - low)[::-1], np.uint8)
    points = [((line - low) * 2**_SUBPIXEL_BITS).astype(np.int32) for line in placed]
    cv2.fillPoly(coverage, points, (255,), cv2.LINE_AA, _SUBPIXEL_BITS)
    return _Stamp((slice(low[1], high[1]), slice(low[0], high[0])), coverage)


def _fill(rng: np.random.Generator, image: Pixels, stamp: _Stamp, hue: float | None, opacity: float) -> None:
    """Blend a mottled colour into the image under the stamp."""
    cells = int(rng.integers(2, 9))
    shades = rng.uniform(0.7, 1.1, (cells, cells, 1)) * _colour(rng, hue)
    paint = cv2.resize(shades.clip(0, 255).astype(np.uint8), stamp.coverage.shape[::-1])
    alpha = stamp.coverage * np.float32(opacity / 255)
    image[stamp.window] = cv2.blendLinear(paint, image[stamp.window], alpha, 1 - alpha)


def _background(rng: np.random.Generator, height: int, width: int) -> Pixels:
    """Colour clouds under a finer texture, with unlabelled lines, blobs and look-alikes."""
    clouds = rng.uniform(60, 180) + rng.normal(0, 24, (4, 4, 3)) + rng.normal(0, 24, (4, 4, 1))
    image = cv2.resize(clouds.clip(0, 255).astype(np.uint8), (width, height))
    grain = cv2.resize(rng.integers(0, 256, (*rng.integers(6, 70, 2), 3), np.uint8), (width, height))
    share = rng.uniform(0.05, 0.3)
    canvas = np.asarray(cv2.addWeighted(image, 1 - share, grain, share, 0), np.uint8)
    for _ in range(rng.integers(3, 12)):
        start, end = (rng.random((2, 2)) * (width, height)).astype(int).tolist()
        colour = (_colour(rng, None) * 0.6 + 40).tolist()
        cv2.line(canvas, start, end, colour, int(rng.integers(1, 4)))
    for _ in range(rng.integers(3, 9)):
        if rng.random() < 0.4:  # a ball or a box of a colour that no class has
            outline, hue = (_DISC, _SQUARE)[rng.integers(2)], float(rng.choice([120, 298]))
        else:
            outline, hue = _polygon(7, tuple(rng.uniform(0.3, 1.1, 7))), None
        size = rng.uniform(0.05, 0.22) * max(height, width)
        stamp = _stamp(rng, canvas, [outline], rng.random(2) * (width, height), size)
        _fill(rng, canvas, stamp, hue, rng.uniform(0.3, 0.9))
    return canvas


def _opacity(rng: np.random.Generator) -> float:
    return rng.uniform(0.42, 0.7) if rng.random() < 0.25 else rng.uniform(0.75, 1)


def _photograph(rng: np.random.Generator, image: Pixels) -> Pixels:
    """Add lens blur and sensor noise."""
    blurred = cv2.GaussianBlur(image, (5, 5), rng.uniform(0.3, 1.2))
    noise = np.frombuffer(rng.bytes(image.size), np.uint8).reshape(image.shape)
    strength = rng.uniform(0.02, 0.16)
    return np.asarray(cv2.addWeighted(blurred, 1, noise, strength, -127.5 * strength), np.uint8)


def _size(rng: np.random.Generator, shortest: int, longest: int) -> tuple[int, int]:
    long = int(rng.integers(int(shortest * 1.3), longest + 1))
    short = max(shortest, int(long * rng.uniform(0.55, 1)))
    return (long, short) if rng.random() < 0.4 else (short, long)


def paint_scene(rng: np.random.Generator) -> Scene:
    """Overlapping objects, small to large, on clutter; 200 to 480 pixels a side."""
    height, width = _size(rng, 200, 480)
    image = _background(rng, height, width)
    instances = np.zeros((height, width), np.uint8)
    classes: list[int] = []
    spare = np.zeros(MAX_OBJECTS + 1)  # pixels that each object may still lose to later ones
    fractions = np.exp(rng.uniform(np.log(0.05), np.log(0.45), int(rng.integers(3, MAX_OBJECTS + 1))))
    for fraction in np.sort(fractions)[::-1]:
        label = int(rng.integers(len(CLASSES)))
        outlines, hue = _KINDS[CLASSES[label]]
        centre = rng.uniform(0.04, 0.96, 2) * (width, height)
        stamp = _stamp(rng, image, outlines, centre, fraction * max(height, width))
        inside = stamp.coverage > 127
        hidden = np.bincount(instances[stamp.window][inside], minlength=len(spare))
        if (hidden > spare)[1:].any():
            continue
        classes.append(label)
        spare -= hidden
        spare[len(classes)] = 0.45 * inside.sum()
        instances[stamp.window][inside] = len(classes)
        _fill(rng, image, stamp, hue, _opacity(rng))
    return Scene(_photograph(rng, image), instances, tuple(classes))


def paint_portrait(rng: np.random.Generator, label: int) -> Scene:
    """One object of the given class, near enough to the centre to survive a centre crop."""
    height, width = _size(rng, 150, 280)
    image = _background(rng, height, width)
    outlines, hue = _KINDS[CLASSES[label]]
    short = min(height, width)
    centre = np.array([width, height]) / 2 + rng.uniform(-0.2, 0.2, 2) * short
    stamp = _stamp(rng, image, outlines, centre, rng.uniform(0.18, 0.65) * short)
    _fill(rng, image, stamp, hue, _opacity(rng) ** 1.4)
    instances = np.zeros((height, width), np.uint8)
    instances[stamp.window] = stamp.coverage > 127
    return Scene(_photograph(rng, image), instances, (label,))
