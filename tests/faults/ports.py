"""Slips of a C++ port that are no convention: most have no named cause, and none may pass or be given a wrong one."""

from typing import NamedTuple

import cv2
import numpy as np

from tests.faults.deployment import Deployment


class Slip(NamedTuple):
    stage: str
    code: object
    """Stands for that stage's method of a `Deployment`."""
    causes: tuple = ()
    """Those that describe it truly, beside `unknown`."""

    def describes(self, found):
        return all(cause in (*self.causes, "unknown") for _, cause in found)

    def dumps(self, rig, **switches):
        port = type("Port", (Deployment,), {self.stage: self.code})(rig.network, rig.size, **switches)
        return {name: port(image) for name, image in rig.images.items()}


def on_input(stage, change, *causes):
    return Slip(stage, lambda self, x: getattr(Deployment, stage)(self, change(x.copy())), causes)


def on_output(stage, change, *causes):
    return Slip(stage, lambda self, x: np.float32(change(getattr(Deployment, stage)(self, x))), causes)


def times(*factors):
    return lambda rows: rows * np.float32(factors)


def plus(*terms):
    return lambda rows: rows + np.float32(terms)


def sheared(image):
    """Rows that are padded to a multiple of four bytes, or of 64, read as if they were not."""
    rows = image.reshape(len(image), -1)
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4 or 64)]).ravel()[: image.size].reshape(image.shape)


def filled_in_one_plane(self, image):
    self.fill = (114, 0, 0)
    return Deployment.preprocess(self, image)


def overlaps(a, b, union=True):
    shared = (np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return (a[5] == b[5]) * shared / ((a[2:4] - a[:2]).prod() + (b[2:4] - b[:2]).prod() - shared * union)


def suppress(order, union=True):
    def nms(self, rows):
        kept = []
        for row in rows[order(rows)]:
            kept += [row] * all(overlaps(row, other, union) <= self.iou for other in kept)
        return np.float32(kept).reshape(-1, 6)

    return nms


def erased_while_iterating(self, rows):
    rows, i = list(rows[np.argsort(-rows[:, 4])]), 0
    while i < len(rows):
        j = i + 1
        while j < len(rows):
            if overlaps(rows[i], rows[j]) > self.iou:
                del rows[j]
            j += 1
        i += 1
    return np.float32(rows).reshape(-1, 6)


def inverse(formula, swapped=False):
    def restore(self, rows):
        limit = np.tile(self.source if swapped else self.source[::-1], 2)
        return np.float32(np.column_stack([formula(rows[:, :4], self.pad, self.scale).clip(0, limit), rows[:, 4:]]))

    return restore


def without_coarsest_level(output):
    output[:, 4:, -output.shape[2] // 21 :] = 0
    return output


def without_class_0(output):
    output[:, 4] = 0
    return output


def as_rects(rows):
    corner, size = np.trunc(rows[:, :2]), np.trunc(rows[:, 2:4] - rows[:, :2])
    return np.column_stack([corner, corner + size, rows[:, 4:]])


def by_rank(rows):
    return np.argsort(-rows[:, 4])


SLIPS = {
    "a row pitch that is ignored": on_input("preprocess", sheared),
    "pixels read as signed chars": on_output(
        "preprocess", lambda x: np.where(x > 0.5, x - 256 / 255, x), "integer-wrap"
    ),
    "a grey image": on_input("preprocess", lambda x: cv2.cvtColor(x, cv2.COLOR_BGR2GRAY)[..., None].repeat(3, 2)),
    "divided by 255 twice": on_output("preprocess", lambda x: x / 255, "normalization"),
    "one plane copied twice": on_output("preprocess", lambda x: x[:, [0, 1, 1]]),
    "cv::Scalar(114) as the fill": Slip("preprocess", filled_in_one_plane, ("pad-value",)),
    "scores that are 3% low": on_output("decode", times(1, 1, 1, 1, 0.97, 1)),
    "scores in percent": on_output("decode", times(1, 1, 1, 1, 100, 1)),
    "classes counted from 1": on_output("decode", plus(0, 0, 0, 0, 0, 1)),
    "a class loop from 1": on_input("decode", without_class_0),
    "the coarsest level left out": on_input("decode", without_coarsest_level),
    "width for height": on_input("decode", lambda x: x[:, [0, 1, 3, 2, *range(4, x.shape[1])]], "box-format"),
    "cv::Rect in network pixels": on_output("decode", as_rects),
    "no sort before NMS": Slip("nms", suppress(lambda rows: slice(None))),
    "an ascending sort": Slip("nms", suppress(lambda rows: by_rank(rows)[::-1])),
    "a union that counts the overlap twice": Slip("nms", suppress(by_rank, False), ("iou-formula", "iou-threshold")),
    "erasing while iterating": Slip("nms", erased_while_iterating),
    "the last box left out": on_output("nms", lambda rows: rows[:-1]),
    "the best box left out": on_output("nms", lambda rows: rows[1:]),
    "the best box twice": on_output("nms", lambda rows: np.vstack([rows[:1], rows])),
    "times the scale": Slip("restore", inverse(lambda boxes, pad, scale: (boxes - pad) * scale)),
    "divided before the pad is off": Slip("restore", inverse(lambda b, pad, scale: b / scale - pad), ("pad-offset",)),
    "clipped to width for height": Slip("restore", inverse(lambda b, pad, scale: (b - pad) / scale, True)),
    "a pixel to the right": on_output("restore", plus(1, 0, 1, 0, 0, 0), "pad-offset"),
    "a pixel up": on_output("restore", plus(0, -1, 0, -1, 0, 0), "pad-offset"),
    "a pixel too large": on_output("restore", plus(0, 0, 1, 1, 0, 0)),
    "a scale that is 0.5% off": Slip("restore", inverse(lambda boxes, pad, scale: (boxes - pad) / scale * 0.995)),
}
