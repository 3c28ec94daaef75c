"""The models, each with labelled inputs."""

import json
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from benchmarks.measure import data
from benchmarks.verdicts import truth
from parity.io.samples import Samples
from parity.models.job import Job
from parity.models.reference import Reference

SCENES, CLASS_SCENES, CALIBRATION = 300, 2000, 16

IMAGENET = {
    "bicycle": 671, "car": 436, "motorcycle": 670, "airplane": 404, "bus": 874, "train": 705, "truck": 867, "boat": 814,
    "traffic light": 920, "bench": 703, "bird": 13, "cat": 281, "dog": 208, "horse": 339, "sheep": 348, "cow": 345,
    "elephant": 386, "bear": 294, "zebra": 340, "umbrella": 879, "bottle": 898, "wine glass": 572, "cup": 504,
    "bowl": 659, "banana": 954, "orange": 950, "broccoli": 937, "pizza": 963, "chair": 559, "couch": 831,
    "potted plant": 738, "toilet": 861, "tv": 664, "laptop": 620, "keyboard": 508, "clock": 892, "teddy bear": 850,
}  # fmt: skip
"""The ImageNet class that stands for each of these COCO classes."""


@dataclass
class Model:
    reference: Reference
    labelled: Samples
    """None of them is a calibration image."""
    scorer: object


def bundled(family, decode, folder):
    reference = Reference(Job.of(family, limit=CLASS_SCENES if family == "classifier" else SCENES))
    samples = reference.samples
    if family == "classifier":
        return Model(reference, samples, truth.Classes(reference.case.names))
    if family == "unet":
        return Model(reference, samples, truth.Pixels())
    return _detector(
        reference, samples, json.loads((samples[0].path.parents[1] / "annotations.json").read_text()), decode
    )


def real(family, weights, side, decode, folder):
    coco, paths = _coco()
    (listed := folder / "photos.txt").write_text("\n".join(map(str, paths)))
    options = {"weights": data("models", weights), "images": listed, "imgsz": side, "calibration_count": CALIBRATION}
    reference = Reference(Job.of(family, **options))
    return _detector(reference, reference.samples[:-CALIBRATION], coco, decode)


def on_crops(name, folder):
    """One of timm's, cut down to the classes that COCO has too, on crops of COCO's labelled objects."""
    import timm

    module = timm.create_model(name, pretrained=True).eval()
    for parameter in module.get_classifier().parameters():
        parameter.data = parameter.data[list(IMAGENET.values())]
    if not (folder / "crops").exists():
        _write_crops(folder / "crops")
    reference = Reference(Job.of("classifier", weights=module, images=folder / "crops", imgsz=128))
    return Model(reference, reference.samples[: -reference.case.calibration_count], truth.Classes(list(IMAGENET)))


def _detector(reference, samples, coco, decode):
    case = reference.case
    return Model(reference, samples, truth.Detections(coco, decode, case.nms.iou_threshold, case.imgsz[0]))


def _coco():
    """coco128 and coco_val158 as one data set, and its photos."""
    files = "coco128/annotations/instances_train2017.json", "coco_val158/annotations/instances_val2017.json"
    train, val = (json.loads(data(file).read_text()) for file in files)
    own = {category["name"]: category["id"] for category in val["categories"]}
    ids = {category["id"]: own[category["name"]] for category in train["categories"]}
    for entry in train["annotations"]:
        entry["category_id"] = ids[entry["category_id"]]
    objects = [entry | {"id": number} for number, entry in enumerate(train["annotations"] + val["annotations"], 1)]
    coco = val | {"images": train["images"] + val["images"], "annotations": objects, "info": {}}
    listed = {image["file_name"] for image in coco["images"]}
    return coco, [
        path for name in ("coco128", "coco_val158") for path in data(name).rglob("*.jpg") if path.name in listed
    ]


def _write_crops(folder):
    coco, paths = _coco()
    names, generator = {one["id"]: one["name"] for one in coco["categories"]}, np.random.default_rng(0)
    files, by_name = {image["id"]: image["file_name"] for image in coco["images"]}, {path.name: path for path in paths}
    for entry in coco["annotations"]:
        (x, y, width, height), name = entry["bbox"], names[entry["category_id"]]
        if name in IMAGENET and min(width, height) > 48 and not entry["iscrowd"]:
            photo = cv2.imread(str(by_name[files[entry["image_id"]]]))
            (folder / name).mkdir(parents=True, exist_ok=True)
            for _ in range(4):
                left, top, right, bottom = generator.uniform(0, 0.3, 4) * np.tile([width, height], 2)
                crop = photo[
                    int(max(y - top, 0)) : int(y + height + bottom), int(max(x - left, 0)) : int(x + width + right)
                ]
                gain = 160 / min(crop.shape[:2])
                crop = cv2.resize(crop, None, fx=gain, fy=gain, interpolation=cv2.INTER_AREA)
                cv2.imwrite(str(folder / name / f"{generator.integers(10**9):09d}.jpg"), crop)


FITTED = {
    "bundled yolov8": partial(bundled, "yolov8", truth.yolov8_rows),
    "bundled classifier": partial(bundled, "classifier", None),
    "bundled unet": partial(bundled, "unet", None),
    "yolov8n": partial(real, "yolov8", "yolov8n.pt", 320, truth.yolov8_rows),
    "resnet18": partial(on_crops, "resnet18.a1_in1k"),
    "bundled yolov8-seg": partial(bundled, "yolov8-seg", truth.yolov8_rows),
}
"""The models that the estimator's constants and the limits were set on."""
HELD_OUT = {
    "bundled yolov5": partial(bundled, "yolov5", truth.yolov5_rows),
    "yolov5n": partial(real, "yolov5", "yolov5n.pt", 320, truth.yolov5_rows),
    "mobilenetv3": partial(on_crops, "mobilenetv3_small_100.lamb_in1k"),
    "bundled yolov3": partial(bundled, "yolov3", truth.yolov3_rows),
    "yolov8n-seg": partial(real, "yolov8-seg", "yolov8n-seg.pt", 256, truth.yolov8_rows),
}
