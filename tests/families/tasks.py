"""The bundled detector with the head of each further task, and that task's ways to go wrong."""

import numpy as np
import torch
from torch import nn

from parity.demo.networks import load

SIZE = 160
LAYER = "/net/backbone/p3/p3.0/act/Mul"


class Task(nn.Module):
    """Its boxes and scores are trained. Key points and angles are smooth functions of the features."""

    imgsz = (SIZE, SIZE)

    def __init__(self, family):
        super().__init__()
        self.net, self.family = load("yolov8"), family
        self.names = self.net.names
        torch.manual_seed(0)
        self.extras = nn.Conv1d(4, 15, 1)

    def forward(self, images):
        output = self.net(images / 255 if self.family == "yolox" else images)
        boxes, scores = output[:, :4], output[:, 4:]
        if self.family == "yolov8-obb":
            return torch.cat([output, self.extras(boxes / 50)[:, :1].tanh() + 0.6], 1)
        if self.family == "yolov8-pose":
            free = self.extras(boxes / 50).view(1, 5, 3, -1)
            points = boxes[:, None, :2] + free[:, :, :2].tanh() * boxes[:, None, 2:] / 2
            return torch.cat([output, torch.cat([points, (free[:, :, 2:] + 2).sigmoid()], 2).flatten(1, 2)], 1)
        boxes, scores = boxes.transpose(1, 2), scores.transpose(1, 2)
        if self.family == "yolox":
            levels = [(np.indices((SIZE // n,) * 2)[::-1].reshape(2, -1).T, n) for n in (8, 16, 32)]
            table = boxes.new_tensor(np.vstack([np.c_[cells, np.full(len(cells), n)] for cells, n in levels]))
            raw = [boxes[..., :2] / table[:, 2:] - table[:, :2], (boxes[..., 2:] / table[:, 2:]).log()]
            best = (scores.amax(2, keepdim=True) + 0.01).sqrt()
            return torch.cat([*raw, best, scores / best], 2)
        if self.family == "detector":
            return scores, boxes / SIZE
        if self.family == "detr":
            return torch.cat([scores + 1e-4, 1.0001 - scores.amax(2, keepdim=True)], 2).log(), boxes / SIZE
        best, index = scores.amax(2).topk(100, 1)
        boxes, scores = (part.gather(1, index[..., None].expand(-1, -1, part.shape[2])) for part in (boxes, scores))
        if self.family == "rt-detr":
            return ((scores + 1e-3) / (1.001 - scores)).log(), boxes / SIZE
        corners = [boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2]
        return torch.cat([*corners, best[..., None], scores.argmax(2, keepdim=True).float()], 2)


def decode(scores, boxes):
    centre, size = np.split(boxes[0] * SIZE, 2, 1)
    return np.hstack([centre - size / 2, centre + size / 2]), scores[0]


_PLAIN = {"fit": "letterbox", "antialias": False, "mean": [0, 0, 0], "std": [1, 1, 1], "channels": "rgb"}
SETTINGS = {
    "yolo26": {},
    "yolov8-pose": {"decode": {"keypoints": [5, 3]}},
    "yolov8-obb": {},
    "yolox": {"preprocess": _PLAIN},
    "detr": {"preprocess": _PLAIN},
    "rt-detr": {"preprocess": _PLAIN},
    "detector": {"preprocess": _PLAIN, "decode": {"function": "tests.families.tasks:decode"}},
}
