"""The families against other people's models and code."""

import json

import cv2
import numpy as np
import pytest
import torch

from parity import api
from parity.compare.detections import match
from parity.core.tensors import first
from parity.measure.dataset import DataSet
from parity.models.job import Job
from parity.models.reference import Reference
from parity.stages.masks import mask_iou


def test_classic_yolov5_matches_a_public_fp16_export(data, photos, tmp_path):
    files = {"weights": data / "models" / "yolov5n.pt", "onnx": data / "deployed" / "yolov5n_fp16.onnx"}
    results = api.run("yolov5", images=photos, limit=2, out=tmp_path, **files)
    assert results.verdict == "pass", (results.reason, results.findings)
    (target,) = results.targets
    assert target.precision == "fp16" and target.agreement.counts["kept"] >= 3 and target.agreement.loss < 0.02
    assert target.coverage.compared > 150
    assert results.class_names[:2] == ["person", "bicycle"]


def test_classic_yolov5_scores_its_known_map(data, photos, tmp_path):
    (labels,) = (data / "coco128").rglob("*.json")
    reference = Reference(Job.of("yolov5", weights=data / "models" / "yolov5n.pt", images=photos, labels=labels))
    dataset = DataSet(reference)
    metric, scored = dataset.metric, reference.variant(case=dataset.metric.evaluation_case())
    kept = {sample.name: metric.keep(sample, scored.trace(sample)) for sample in dataset.samples}
    assert metric.score(kept, dataset.labels).headline == pytest.approx(0.3517, abs=1e-3)


@pytest.mark.parametrize(("family", "weights"), [("yolov5", "yolov5n.pt"), ("yolov8", "yolov8n.pt")])
def test_raw_heads_decode_to_what_the_whole_model_gives(family, weights, data, photos):
    options = {"weights": data / "models" / weights, "images": photos, "imgsz": "256x320"}
    whole, raw = (Reference(Job.of(family, decode={"raw": raw}, **options)) for raw in (False, True))
    assert len(whole.output_specs) == 1 and len(raw.output_specs) == 3
    wanted, got = (first(side.trace(side.samples[0])["decode"]) for side in (whole, raw))
    assert len(wanted) > 3
    np.testing.assert_allclose(got, wanted, atol=2e-3)


def test_masks_are_those_of_ultralytics(data, photos):
    from ultralytics import YOLO

    weights = data / "models" / "yolov8n-seg.pt"
    reference, theirs = Reference(Job.of("yolov8-seg", weights=weights, images=photos, imgsz=320)), YOLO(weights)
    overlaps = []
    for sample in reference.samples[:6]:
        trace = reference.trace(sample)
        (found,) = theirs.predict(sample.image, imgsz=320, rect=False, verbose=False, device="cpu")
        matches = match(first(trace["restore"]), found.boxes.data.numpy())
        assert (
            not len(matches.new)
            and not first(trace["masks"])[np.delete(range(len(matches.reference)), matches.left)].any()
        )
        for ours, other in zip(matches.left, matches.right, strict=True):
            overlaps.append(mask_iou(first(trace["masks"])[ours], found.masks.data[other].numpy().astype(np.uint8)))
    assert len(overlaps) > 10 and min(overlaps) > 0.999


def test_resnet_is_fed_and_read_as_timm_does(photos):
    timm = pytest.importorskip("timm")
    from PIL import Image

    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError:
        pytest.skip("resnet18.a1_in1k cannot be downloaded")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    reference = Reference(Job.of("classifier", weights=model, images=photos))
    assert (reference.case.preprocess.sampling, reference.case.preprocess.crop_fraction) == ("cubic", 0.95)
    for sample in reference.samples[:8]:
        trace, wanted = reference.trace(sample), transform(Image.fromarray(sample.image[..., ::-1]))[None]
        np.testing.assert_allclose(first(trace["preprocess"]), wanted, atol=1e-5)
        with torch.no_grad():
            shares, classes = model(wanted).softmax(1)[0].topk(5)
        np.testing.assert_allclose(first(trace["decode"]), np.column_stack([classes, shares]), atol=1e-4)


def test_a_torchvision_preset_is_read_from_the_model(photos):
    models = pytest.importorskip("torchvision.models")
    from PIL import Image

    model = models.squeezenet1_1()
    model.transforms = preset = models.ResNet50_Weights.IMAGENET1K_V2.transforms()
    reference = Reference(Job.of("classifier", weights=model, images=photos))
    for sample in reference.samples[:8]:
        wanted = preset(Image.fromarray(sample.image[..., ::-1]))[None]
        np.testing.assert_allclose(first(reference.feeds(sample)), wanted, atol=1e-5)


def test_the_gates_miou_is_what_a_plain_count_gives(tmp_path):
    from parity.demo.networks import load

    results = api.gate("unet", backend="onnxruntime", precision="fp32", limit=8, out=tmp_path)
    scenes, network = Job.of("unet").family.demo_scenes("val", 8), load("unet")
    classes = len(network.names) + 1
    confusion = np.zeros((classes, classes))
    for entry in json.loads((scenes / "annotations.json").read_text())["images"]:
        image = cv2.resize(cv2.imread(str(scenes / "images" / entry["file_name"]), cv2.IMREAD_COLOR_RGB), (256, 256))
        truth = cv2.imread(str(scenes / "masks" / entry["file_name"].replace("jpg", "png")), cv2.IMREAD_GRAYSCALE)
        with torch.no_grad():
            best = network(torch.tensor(image).permute(2, 0, 1)[None] / 255).argmax(1, keepdim=True).float()
        best = torch.nn.functional.interpolate(best, truth.shape, mode="nearest-exact").long().numpy()
        np.add.at(confusion, (truth.ravel(), best.ravel()), 1)
    union = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    expected = (confusion.diagonal()[union > 0] / union[union > 0]).mean()
    accuracy = results.targets[0].accuracy
    assert accuracy.metric == "mIoU" and expected > 0.6
    assert accuracy.reference_map == pytest.approx(expected, abs=1e-3) and accuracy.map == pytest.approx(
        expected, abs=1e-3
    )
