"""Causes for the families that stretch or crop, or that give masks, pixels or classes."""

import cv2
import numpy as np
import pytest

from parity import api
from parity.stages.nms import Nms
from tests.faults.suite import named, scenes


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return scenes(tmp_path_factory.mktemp("scenes"), 2)[0].parent


@pytest.fixture
def run(images, tmp_path):
    return lambda model, **options: api.run(model, images=images, out=tmp_path, **options)


@pytest.mark.parametrize("model", ["yolov8-seg", "yolov5", "unet", "classifier"])
def test_the_last_stage_alone(run, images, tmp_path, model):
    folder, _ = api.inputs(model, images=images, out=tmp_path)
    assert run(model, dumps=folder).verdict == "pass"
    swapped, _ = api.inputs(model, images=images, out=tmp_path / "bgr", preprocess={"channels": "bgr"})
    for file in [*swapped.glob("*/preprocess.*"), *swapped.glob("*/engine.*")]:
        file.unlink()
    assert named(run(model, dumps=swapped)) == [("preprocess", "channel-order")]


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        ("classifier", {"fit": "stretch", "channels": "bgr"}, {"stretch", "channel-order"}),
        ("classifier", {"antialias": False, "mean": [0.1, 0.2, 0.3]}, {"resize-sampling", "normalization"}),
        ("classifier", {"crop_fraction": 0.8}, {"stretch"}),
        ("unet", {"fit": "crop", "sampling": "nearest"}, {"stretch", "resize-sampling"}),
    ],
)
def test_preprocess_without_a_letterbox(run, images, tmp_path, model, settings, expected):
    folder, _ = api.inputs(model, images=images, out=tmp_path, preprocess=settings)
    assert set(named(run(model, dumps=folder))) == {("preprocess", cause) for cause in expected}


def test_a_second_softmax(run):
    def decode(logits):
        shares = logits.ravel()
        for _ in range(2):
            shares = np.exp(shares) / np.exp(shares).sum()
        return [[shares.argmax(), shares.max()]]

    assert named(run("classifier", candidates={"decode": decode})) == [("decode", "double-sigmoid")]


def test_pixels_walked_with_their_classes_last(run):
    results = run("unet", candidates={"decode": lambda x: x.reshape(*x.shape[2:], -1).argmax(2)})
    assert named(results) == [("decode", "output-layout")]


@pytest.mark.parametrize("cut", [True, False], ids=["pad cut on the grid", "moved"])
def test_shifted_masks(run, cut):
    def masks(rows, prototypes):
        side, found = prototypes.shape[2] * 4, []
        y, x = np.indices((side, side))
        for row in rows:
            logits = np.einsum("e,ehw->hw", row[6:], prototypes[0])
            if cut:
                logits = np.pad(cv2.resize(logits[3:-4], (side, side - 30)), [(15, 15), (0, 0)], constant_values=-9)
            else:
                logits = np.roll(cv2.resize(logits, (side, side)), (2, -3), (0, 1))
            found.append((logits > 0) & (x >= row[0]) & (x < row[2]) & (y >= row[1]) & (y < row[3]))
        return found

    (finding,) = run("yolov8-seg", candidates={"masks": masks}, limit=1).findings
    assert finding.cause == "mask-shift"
    assert cut or finding.evidence["shift"] == pytest.approx([2, -3], abs=0.3)


def test_a_built_in_backends_fault_is_named_too(run, monkeypatch):
    sound = Nms.run
    monkeypatch.setattr(Nms, "run", lambda *arguments: {"nms": sound(*arguments)["nms"][:2]})
    assert named(run("yolov8", backend="onnxruntime", precision="fp32")) == [("nms", "max-detections")]
