"""The further tasks on real models, and against the tools that define them."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from parity import api
from parity.accuracy.choice import metric_for
from parity.compare.overlaps import prob_iou
from parity.core.case import Case, DecodeSettings
from parity.core.detections import Columns, Detections, centre_and_size
from parity.core.errors import InputError
from parity.core.tensors import Sample, first
from parity.demo.networks import load
from parity.families.checkpoints import load_module
from parity.families.recognition import recognise
from parity.models.job import Job
from parity.models.reference import Reference
from parity.stages.detection import OrientedPipeline
from parity.stages.heads import DecodedHead
from tests.families.tasks import Task
from tests.gating import scenes


@pytest.mark.parametrize(
    ("file", "family"),
    [
        ("models/yolov8n.pt", "yolov8"),
        ("models/yolov8n-seg.pt", "yolov8-seg"),
        ("models/yolov5n.pt", "yolov5"),
        ("deployed/yolov5n_fp16.onnx", "yolov5"),
        ("field/yolo26n_custom.pt", "yolo26"),
        ("field/yolo26n_dynint8.onnx", "yolo26"),
        ("field/yolo11n-pose.pt", "yolov8-pose"),
        ("field/yolov8n-cls_8.0.58.pt", "classifier"),
        ("field/yolov8n_operators.onnx", "yolov8"),
        ("field/yolox_nano.onnx", "yolox"),
        ("field/rfb320.onnx", "custom"),
    ],
)
def test_the_family_is_read_from_the_file(data, file, family):
    assert recognise(data / file) == family


@pytest.mark.parametrize(("task", "family"), [("plain", "yolov8"), ("yolov8-pose", "custom"), ("yolov8-obb", "custom")])
def test_without_metadata_key_points_and_angles_are_not_taken_for_classes(task, family):
    module = load("yolov8") if task == "plain" else Task(task).eval()
    assert (
        recognise(Reference(Job.of("custom", weights=module, imgsz=160, images=scenes(1) / "images")).graph) == family
    )


def pycocotools_map(labels, found, kind):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(labels)
    evaluator = COCOeval(truth, truth.loadRes(found), kind)
    evaluator.params.imgIds = sorted({entry["image_id"] for entry in found})
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[:2].tolist()


def scored(reference, labels):
    metric = metric_for(reference.pipeline, reference.case)
    truth = metric.read_labels(labels, reference.samples.paths)
    kept = {one.name: metric.keep(one, reference.trace(one)) for one in reference.samples.only(list(truth.truths))}
    return metric.score(kept, truth).figures, kept


def test_key_point_map_is_pycocotools(data):
    labels = data / "coco_val158/annotations/person_keypoints_val2017.json"
    options = {"images": data / "coco_val158/images", "imgsz": 192, "limit": 60, "decode": {"score_threshold": 0.001}}
    figures, kept = scored(Reference(Job.of("yolov8-pose", weights=data / "field/yolo11n-pose.pt", **options)), labels)
    found = [
        {"image_id": int(name), "category_id": 1, "score": row[4], "keypoints": row[6:]}
        for name, one in kept.items()
        for row in one.rows(57).tolist()
    ]
    assert figures["keypoint mAP50-95"].value > 0.05 and {entry["image_id"] for entry in found} == set(map(int, kept))
    ours = [figures[name].value for name in ("keypoint mAP50-95", "keypoint mAP50")]
    assert ours == pytest.approx(pycocotools_map(labels, found, "keypoints"), abs=1e-6)


def test_oriented_boxes_as_ultralytics_has_them(data):
    """The network is stood in for by noisy copies of dota8's labels."""
    from ultralytics.utils import metrics, nms, ops

    paths, random = sorted((data / "field/dota8/images").rglob("*.jpg")), np.random.default_rng(0)
    head = DecodedHead(((1, 20, 600),), 1, columns=Columns(angle=True))
    pipeline, kept, exact = OrientedPipeline(Case("", decode=DecodeSettings(0.1)), (512, 640), head), {}, {}
    metric = metric_for(pipeline, Case(""))
    for path in paths:
        table = np.loadtxt(str(path).replace("images", "labels").replace(".jpg", ".txt"), ndmin=2)
        sample = Sample(path.stem, path, cv2.imread(str(path)))
        truth = ops.xyxyxyxy2xywhr(np.float32(table[:, 1:] * (sample.size[::-1] * 4)))
        boxes = (truth * [0.5, 0.5, 0.5, 0.5, 1] + [64, 0, 0, 0, 0])[chosen := random.integers(len(truth), size=600)]
        boxes += random.normal(0, [1, 1, 0.5, 0.5, 0.1], boxes.shape)
        scores = np.eye(15)[table[chosen, 0].astype(int)] * random.random((600, 1))
        output = np.float32(np.hstack([boxes[:, :4], scores, boxes[:, 4:]]).T[None])
        trace = pipeline.finish(sample, {"engine": {"": output}})
        (theirs,) = nms.non_max_suppression(torch.tensor(output), 0.1, 0.7, nc=15, rotated=True)
        theirs[:, :4] = ops.scale_boxes((512, 640), theirs[:, :4], sample.size, xywh=True)
        rows = first(trace["restore"])
        np.testing.assert_allclose(np.hstack([*centre_and_size(rows), rows[:, 4:]]), theirs, atol=2e-3)
        xywhr = theirs[:, [0, 1, 2, 3, 6]]
        np.testing.assert_allclose(prob_iou(rows[:, None], rows), metrics.batch_probiou(xywhr, xywhr), atol=2e-3)
        kept[path.stem] = metric.keep(sample, trace)
        corners = np.hstack([truth[:, :2] - truth[:, 2:4] / 2, truth[:, :2] + truth[:, 2:4] / 2])
        exact[path.stem] = Detections.of(corners, np.ones(len(truth)), table[:, 0], truth[:, 4]).rows
    labels = metric.read_labels(data / "field/dota8/labels", {path.stem: path for path in paths})

    def score(sign):
        turned = {name: metric.keep_rows(kept[name].size, rows * ([1] * 6 + [sign])) for name, rows in exact.items()}
        return metric.score(turned, labels).headline

    assert score(1) == pytest.approx(1) and score(-1) < 0.8 and 0.3 < metric.score(kept, labels).headline < 0.95


def test_detr_as_its_image_processor_has_it(data):
    from transformers import AutoImageProcessor, DetrForObjectDetection

    name, labels = "facebook/detr-resnet-50", data / "coco_val158/annotations/instances_val2017.json"
    model = DetrForObjectDetection.from_pretrained(name).eval()
    processor = AutoImageProcessor.from_pretrained(name, size={"height": 256, "width": 320}, backend="pil")
    options = {"images": data / "coco_val158/images", "imgsz": "256x320", "limit": 3, "decode": {"score_threshold": 0}}
    reference, found = Reference(Job.of(recognise(model), weights=model, **options)), []
    figures, kept = scored(reference, labels)
    for sample in reference.samples:
        pixels = processor(Image.open(sample.path).convert("RGB"), return_tensors="pt")["pixel_values"]
        np.testing.assert_allclose(first(reference.feeds(sample)), pixels, atol=1e-5)
        with torch.no_grad():
            (theirs,) = processor.post_process_object_detection(model(pixels), 0, [sample.size])
        boxes = theirs["boxes"].numpy().clip(0, sample.size[::-1] * 2)
        rows = Detections.of(boxes, theirs["scores"], theirs["labels"]).rows
        np.testing.assert_allclose(kept[sample.name].rows(6), rows[np.argsort(-rows[:, 4], kind="stable")], atol=0.02)
        found += [
            {"image_id": int(sample.name), "category_id": int(label), "score": score, "bbox": [x, y, x2 - x, y2 - y]}
            for (x, y, x2, y2), score, label in zip(
                *(theirs[k].tolist() for k in ("boxes", "scores", "labels")), strict=True
            )
        ]
    assert figures["mAP50-95"].value == pytest.approx(pycocotools_map(labels, found, "bbox")[0], abs=0.002)


def faces(scores, boxes):
    return boxes[0] * [320, 240, 320, 240], scores[0, :, 1:]


def test_any_detector_through_a_function(data, photos, tmp_path):
    options = {"weights": data / "field/rfb320.onnx", "images": photos / "000000000036.jpg", "out": tmp_path}
    options |= {"preprocess": {"divisor": 128, "mean": [127 / 128] * 3}, "precision": "fp32", "backend": "onnxruntime"}
    results = api.run("detector", decode={"function": f"{__name__}:faces"}, **options)
    assert results.verdict == "pass" and results.targets[0].agreement.counts["kept"] >= 1
    with pytest.raises(InputError, match=r"must return two arrays"):
        api.run("detector", decode={"function": "builtins:print"}, **options)


@pytest.mark.parametrize(
    ("nms_free", "shape", "words"), [(None, (1, 300, 6), "one-to-one"), (False, (1, 5, 336), "one-to-many")]
)
def test_either_head_of_yolo26(data, photos, nms_free, shape, words):
    options = {"weights": data / "field/yolo26n_custom.pt", "images": photos, "imgsz": 128}
    reference = Reference(Job.of("yolo26", decode={"nms_free": nms_free} if nms_free is False else {}, **options))
    assert reference.output_specs[0].shape == shape and words in reference.pipeline.notes[0]
    assert (reference.case.nms.iou_threshold == 1) == (nms_free is None)


@pytest.mark.parametrize(("shape", "nms_free"), [((1, 300, 6), True), ((1, 5, 336), False)])
def test_dumps_tell_which_head(data, tmp_path, shape, nms_free):
    (tmp_path / "a").mkdir()
    np.save(tmp_path / "a/engine.npy", np.full(shape, 1 if nms_free else 0.5, np.float32))
    job = Job.of("yolo26", weights=data / "field/yolo26n_custom.pt", dumps=tmp_path, imgsz=128)
    assert Reference(job).output_specs[0].shape == shape


def test_an_old_classifier_with_its_own_transforms(data, photos):
    case = Reference(Job.of("classifier", weights=data / "field/yolov8n-cls_8.0.58.pt", images=photos)).case
    assert (case.imgsz[0], case.preprocess.crop_fraction, case.preprocess.antialias) == (case.imgsz[1], 1, False)


def test_a_size_that_the_strides_do_not_divide(data, photos, tmp_path):
    with pytest.raises(InputError, match=r"strides, up to 32, must divide.*--imgsz 128x128"):
        api.run("yolov8", weights=data / "models/yolov8n.pt", images=photos, imgsz=100, out=tmp_path)


def test_a_checkpoint_that_dill_wrote_is_named(tmp_path, monkeypatch):
    import sys
    import types

    def _create_function(): ...

    _create_function.__module__, _create_function.__qualname__ = "dill._dill", "_create_function"
    for name in ("dill", "dill._dill"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(_create_function=_create_function))
    torch.save({"model": torch.nn.Identity(), "schedule": _create_function}, tmp_path / "best.pt")
    monkeypatch.undo()
    with pytest.raises(InputError, match=r"best\.pt was saved with dill"):
        load_module(tmp_path / "best.pt", trust=False)
