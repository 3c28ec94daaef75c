"""A YOLO deployment as an engineer might write it, with switches for faults. It shares no code with Parity."""

from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image


def bilinear(image, ys, xs):
    ys, xs = np.clip(ys, 0, image.shape[0] - 1), np.clip(xs, 0, image.shape[1] - 1)
    y0, x0 = ys.astype(int), xs.astype(int)
    y1, x1 = np.minimum(y0 + 1, image.shape[0] - 1), np.minimum(x0 + 1, image.shape[1] - 1)
    fy, fx = np.float32(ys - y0)[:, None, None], np.float32(xs - x0)[None, :, None]
    tall = image[y0] * (1 - fy) + image[y1] * fy
    return tall[:, x0] * (1 - fx) + tall[:, x1] * fx


def resize(image, h, w, how):
    sy, sx = image.shape[0] / h, image.shape[1] / w
    if how == "float":
        return bilinear(image, (np.arange(h) + 0.5) * sy - 0.5, (np.arange(w) + 0.5) * sx - 0.5)
    if how == "asymmetric":
        return bilinear(image, np.arange(h) * sy, np.arange(w) * sx)
    if how == "corners":
        return bilinear(image, np.linspace(0, image.shape[0] - 1, h), np.linspace(0, image.shape[1] - 1, w))
    if how == "warp":
        matrix = np.array([[sx, 0, sx / 2 - 0.5], [0, sy, sy / 2 - 0.5]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(np.float32(image), matrix, (w, h), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    if how == "pillow":
        return np.asarray(Image.fromarray(image).resize((w, h), Image.BILINEAR))
    return cv2.resize(image, (w, h), interpolation=getattr(cv2, f"INTER_{how.upper()}"))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@dataclass
class Deployment:
    network: object
    size: int
    # preprocess
    turn: int = 0
    mirror: bool = False
    fit: str = "letterbox"
    rectangle: bool = False
    position: object = 0.5
    sampler: str = "linear"
    fill: object = 114
    bgr: bool = False
    mean: object = 0.0
    std: object = 255.0
    interleaved: bool = False
    half_as_uint16: str = ""
    # engine
    fp16: bool = False
    mislabelled: bool = False
    # decode
    rows_first: bool = False
    objectness: bool = False
    twice: bool = False
    threshold: float = 0.25
    boxes: str = "right"
    # nms
    iou: float = 0.7
    plus_one: bool = False
    unclamped: bool = False
    agnostic: bool = False
    cap: int = 300
    nms_boxes: str = "right"
    reverse_ties: bool = False
    # restore
    pad_error: object = None
    unrounded: bool = False
    whole: object = None

    def preprocess(self, image):
        image = np.ascontiguousarray(np.rot90(image[:, ::-1] if self.mirror else image, self.turn))
        self.source = h, w = image.shape[:2]
        scale = (max if self.fit == "crop" else min)(self.size / h, self.size / w)
        nh, nw = (self.size, self.size) if self.fit == "stretch" else (round(h * scale), round(w * scale))
        ch, cw = (-(-n // 32) * 32 for n in (nh, nw)) if self.rectangle else (self.size, self.size)
        top, left = (-(-n // 2) if self.position == "up" else int(n * self.position) for n in (ch - nh, cw - nw))
        self.pad, self.scale = np.array([left, top] * 2, float), np.array([nw / w, nh / h] * 2)
        content = resize(image, nh, nw, self.sampler)
        if self.fit == "crop":
            canvas = np.float32(content[-top : ch - top, -left : cw - left])
        else:
            canvas = np.empty((ch, cw, 3), np.float32)
            canvas[:] = np.random.default_rng(h).uniform(0, 255, canvas.shape) if self.fill is None else self.fill
            canvas[top : top + nh, left : left + nw] = content
        values = np.float32(((canvas if self.bgr else canvas[..., ::-1]) - self.mean) / self.std)
        return np.ascontiguousarray(values.reshape(3, ch, cw) if self.interleaved else values.transpose(2, 0, 1))[None]

    def engine(self, tensor):
        return self.network(tensor, self.fp16)

    def decode(self, output):
        table = np.float32(output[0].reshape(output.shape[:0:-1]) if self.rows_first else output[0].T)
        scores = table[:, 5:] * table[:, 4:5] if self.objectness else table[:, 4:]
        best, classes = scores.max(1), scores.argmax(1)
        best = sigmoid(best) if self.twice else best
        x, y, w, h = table[:, :4].T
        corners = {
            "right": (x - w / 2, y - h / 2, x + w / 2, y + h / 2),
            "raw": (x, y, w, h),
            "from centre": (x, y, x + w, y + h),
            "rect": (x - w / 2, y - h / 2, w, h),
        }[self.boxes]
        rows = np.float32(np.column_stack([*corners, best, classes])[best > self.threshold])
        return rows[::-1] if self.reverse_ties else rows

    def nms(self, rows):
        rows, kept = rows[np.argsort(-rows[:, 4], kind="stable")], []
        while len(rows) and len(kept) < self.cap:
            kept.append(best := rows[0])
            rows = rows[1:]
            a, b = best[None, :4].copy(), rows[:, :4].copy()
            if self.nms_boxes == "as rect":
                a[:, 2:] += a[:, :2]
                b[:, 2:] += b[:, :2]
            sides = np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2]) + self.plus_one
            shared = (sides if self.unclamped else sides.clip(0)).prod(1)
            area_a, area_b = ((box[:, 2:] - box[:, :2] + self.plus_one).prod(1) for box in (a, b))
            with np.errstate(all="ignore"):
                beaten = shared / (area_a + area_b - shared) > self.iou
            rows = rows[~(beaten & (self.agnostic | (rows[:, 5] == best[5])))]
        return np.float32(kept).reshape(-1, 6)

    def restore(self, rows):
        h, w = self.source
        pad, scale = self.pad, self.scale
        if self.unrounded:
            scale = min(self.size / h, self.size / w)
            pad = np.array([self.size - w * scale, self.size - h * scale] * 2) / 2
        if self.pad_error is not None:
            pad = pad * self.pad_error[0] + np.tile(self.pad_error[1:], 2)
        rows = rows.copy()
        rows[:, :4] = np.clip((rows[:, :4] - pad) / scale, 0, [w, h, w, h])
        if self.whole:
            rows[:, :4] = self.whole(rows[:, :4])
        return rows

    def __call__(self, image):
        dumps, value = {}, image
        for stage in ("preprocess", "engine", "decode", "nms", "restore"):
            dumps[stage] = value = getattr(self, stage)(value)
        if self.mislabelled:
            dumps["engine"] = np.ascontiguousarray(dumps["engine"].transpose(0, 2, 1)).reshape(dumps["engine"].shape)
        if self.half_as_uint16:
            dumps[self.half_as_uint16] = np.float16(dumps[self.half_as_uint16]).view(np.uint16)
        return dumps
