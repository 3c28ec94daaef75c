"""Accuracy against labels, from a network's raw outputs. Decoding, NMS and scoring use none of Parity's code."""

import contextlib
import io

import cv2
import numpy as np
import torch
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import batched_nms

MOST_BOXES, MOST_MASKS = 100, 25


def yolov8_rows(outputs):
    """Centre and size, class scores, and mask coefficients."""
    rows = outputs[0][0].T
    end = rows.shape[1] - 32 * (len(outputs) - 1)
    return rows[:, :4], rows[:, 4:end], rows[:, end:]


def yolov5_rows(outputs):
    rows = outputs[0][0]
    rows = rows[rows[:, 4] > 0.001]
    return rows[:, :4], rows[:, 5:] * rows[:, 4:5], rows[:, :0]


def yolov3_rows(outputs):
    from parity.demo.designs import YoloV3

    levels = []
    for output, stride, anchors in zip(outputs, YoloV3.strides, YoloV3.anchors, strict=True):
        logits = output[0].reshape(3, -1, *output.shape[2:]).transpose(0, 2, 3, 1)
        rows = 1 / (1 + np.exp(-logits))
        rows[..., :2] = (rows[..., :2] + np.indices(output.shape[2:])[::-1].transpose(1, 2, 0)) * stride
        rows[..., 2:4] = np.exp(logits[..., 2:4]) * np.reshape(anchors, (3, 1, 1, 2))
        levels.append(rows.reshape(-1, rows.shape[-1]))
    return yolov5_rows([np.concatenate(levels)[None]])


class Detections:
    """mAP50-95 by pycocotools: of the boxes and, if the network gives prototypes, of the masks."""

    def __init__(self, coco, decode, iou, side):
        self.decode, self.iou, self.side = decode, iou, side
        self.ids = {image["file_name"]: image["id"] for image in coco["images"]}
        self.categories = sorted(category["id"] for category in coco["categories"])
        self.labels = COCO()
        self.labels.dataset = coco
        with contextlib.redirect_stdout(io.StringIO()):
            self.labels.createIndex()

    def read(self, sample, outputs):
        boxes, scores, extras = self.decode(outputs)
        anchors, classes = np.nonzero(scores > 0.001)
        best = np.argsort(-scores[anchors, classes])[:1500]
        anchors, classes = anchors[best], classes[best]
        boxes, scores = boxes[anchors], scores[anchors, classes]
        corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        kept = batched_nms(*map(torch.from_numpy, (corners, scores, classes)), self.iou)[:MOST_BOXES].tolist()
        size = np.array(sample.size[::-1])
        gain = self.side / size.max()
        pad = (self.side - np.round(size * gain)) // 2
        source = np.clip((corners - np.tile(pad, 2)) / gain, 0, np.tile(size, 2))
        sides = np.hstack([source[:, :2], source[:, 2:] - source[:, :2]])
        image = self.ids[sample.path.name]
        found = [{"image_id": image, "category_id": self.categories[classes[i]], "score": scores[i]} for i in kept]
        results = {"bbox": [entry | {"bbox": sides[i].tolist()} for i, entry in zip(kept, found, strict=True)]}
        if extras.shape[1]:
            results["segm"] = [
                entry | {"segmentation": _mask(extras[anchors[i]], outputs[1][0], source[i], gain, pad, sample.size)}
                for i, entry in zip(kept[:MOST_MASKS], found, strict=False)
            ]
        return image, results

    def score(self, readings):
        figures = []
        for kind in readings[0][1]:
            with contextlib.redirect_stdout(io.StringIO()):
                found = self.labels.loadRes([entry for _, results in readings for entry in results[kind]])
                evaluation = COCOeval(self.labels, found, kind)
                params = evaluation.params
                params.imgIds = [image for image, _ in readings]
                params.areaRng, params.areaRngLbl, params.maxDets = params.areaRng[:1], ["all"], [MOST_BOXES]
                evaluation.evaluate()
                evaluation.accumulate()
            precision = evaluation.eval["precision"]
            figures.append(float(precision[precision > -1].mean()))
        return figures


def _mask(coefficients, prototypes, box, gain, pad, size):
    x1, y1, x2, y2 = np.round(box).astype(int)
    mask = np.zeros(size, np.uint8, order="F")
    if x2 > x1 and y2 > y1:
        x, y = ((np.array([x1, y1]) + 0.5) * gain + pad) / 4 - 0.5
        matrix, flags = np.array([[gain / 4, 0, x], [0, gain / 4, y]]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        logits = np.tensordot(coefficients, prototypes, 1)
        mask[y1:y2, x1:x2] = cv2.warpAffine(logits, matrix, (x2 - x1, y2 - y1), flags=flags) > 0
    return rle.encode(mask)


class Pixels:
    """mIoU at the size of the network's output."""

    def read(self, sample, outputs):
        classes, chosen = outputs[0].shape[1], outputs[0][0].argmax(0)
        labels = cv2.imread(str(sample.path.parents[1] / "masks" / f"{sample.path.stem}.png"), cv2.IMREAD_UNCHANGED)
        labels = cv2.resize(labels, chosen.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT).astype(int)
        return np.bincount((labels * classes + chosen).ravel(), minlength=classes**2).reshape(classes, classes)

    def score(self, readings):
        table = np.sum(readings, 0)
        return [float(np.mean(table.diagonal() / (table.sum(0) + table.sum(1) - table.diagonal())))]


class Classes:
    """Top-1, where each image lies in the folder of its class."""

    def __init__(self, names):
        self.names = names

    def read(self, sample, outputs):
        return self.names[outputs[0].argmax()] == sample.path.parent.name

    def score(self, readings):
        return [float(np.mean(readings))]
