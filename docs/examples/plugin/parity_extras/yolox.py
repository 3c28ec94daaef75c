"""YOLOX: `[1, cells, 5+classes]`, with each box still relative to its cell."""

from dataclasses import dataclass
from pathlib import Path

import torch

from parity.families.base import Family
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import Head, cells, corners

STRIDES = (8, 16, 32)


@dataclass(frozen=True)
class CellHead(Head):
    size: tuple[int, int]

    @property
    def classes(self):
        return self.shapes[0][2] - 5

    def parts(self, outputs):
        return {"boxes": outputs[0][..., :4], "scores": outputs[0][..., 4:]}

    def dense(self, outputs):
        rows = outputs[0]
        grids = [cells((self.size[0] // stride, self.size[1] // stride), rows) for stride in STRIDES]
        strides = torch.cat([torch.full_like(grid, stride) for grid, stride in zip(grids, STRIDES, strict=True)])
        boxes = corners((rows[..., :2] + torch.cat(grids)) * strides, rows[..., 2:4].exp() * strides)
        return boxes, rows[..., 5:] * rows[..., 4:5], rows[..., :0]


class YoloX(Family):
    name = "yolox"
    stages = ("preprocess", "engine", "decode", "nms", "restore")

    def case_file(self):
        return Path(__file__).with_suffix(".toml")

    def fits(self, case, outputs):
        height, width = case.imgsz
        count = sum((height // stride) * (width // stride) for stride in STRIDES)
        return [output.sizes[1:-1] for output in outputs] == [(count,)]

    def pipeline(self, case, outputs):
        return DetectionPipeline(case, case.imgsz, CellHead((outputs[0].sizes,), case.imgsz))
