"""Dynamic shapes, through ONNX Runtime, on a small detector with one planted fault at a time."""

import cv2
import numpy as np
import onnx
import pytest
import torch
from torch import nn

from parity import api
from parity.core.case import ExportSettings, ShapeSettings
from parity.core.errors import InputError
from parity.core.tensors import ShapeRange
from parity.diagnose.engine.shapes import odd_shapes
from parity.graph.export import export
from parity.graph.model import Graph
from parity.graph.quantise import quantise

SHAPES = {"min": [1, 32, 32], "opt": [2, 64, 64], "max": [4, 128, 160]}


class Detector(nn.Module):
    imgsz = (64, 64)

    def __init__(self, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.fault, self.body, self.head = fault, nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 6, 1)

    def forward(self, x):
        y = self.body(x)
        if self.fault == "batch statistics":
            y = y + (y.mean(0, keepdim=True) - y) / 2
        y = self.head(y)
        if self.fault == "large images":
            y = y - (x[:, :1, 100:] * 0 + 1).sum((1, 2, 3), keepdim=True).clamp(max=1)
        if self.fault == "fixed grid":
            y = y + torch.zeros(1, 1, 8, 8)
        shape = {"fixed cells": (y.shape[0], 6, 64), "fixed batch": (1, 6, -1), "free batch": (-1, 6, 64)}
        y = y.reshape(shape.get(self.fault, (y.shape[0], 6, -1))).sigmoid()
        return torch.cat([y[:, :4] * 64, y[:, 4:]], 1)


@pytest.fixture
def run(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(2):
        picture = rng.integers(0, 255, (6, 8, 3), np.uint8)
        cv2.imwrite(str(tmp_path / f"{index}.png"), cv2.resize(picture, (160, 120)))

    def check(fault=None, dynamic=True, **options):
        if fault or not dynamic:
            ranges = {"images": ShapeRange((1, 3, 32, 32), (1, 3, 64, 64), (4, 3, 128, 160))} if dynamic else None
            feeds = {"images": np.zeros((1, 3, 64, 64), np.float32)}
            model = export(Detector(fault).eval(), feeds, ["output0"], ExportSettings(), ranges).model
            options["onnx"] = tmp_path / "deployed.onnx"
            onnx.save(model, options["onnx"])
        options = {"backend": "onnxruntime", "shapes": SHAPES, "weights": Detector().eval(), "limit": 2} | options
        return api.run("yolov8", images=tmp_path, out=tmp_path / "out", **options)

    return check


def test_a_healthy_model_passes_at_every_shape_and_precision(run):
    results = run(backend="torch,onnxruntime", precision="fp32,fp16,int8")
    assert results.verdict == "pass", results.findings or results.reason
    for target in results.targets:
        assert any("1x32x32, 2x64x64, 4x128x160, 3x64x128" in note for note in target.notes)


@pytest.mark.parametrize(
    ("fault", "layer"),
    [("fixed cells", "/Reshape"), ("fixed batch", "/Reshape"), ("free batch", "/Reshape"), ("fixed grid", "/Add")],
)
def test_a_size_frozen_at_export_is_named(run, fault, layer):
    results = run(fault)
    assert results.verdict == "fail"
    assert [(finding.cause, finding.layer) for finding in results.findings] == [("frozen-shape", layer)]


def test_a_frozen_graph_passes_at_its_own_size_and_is_named_at_another(run):
    assert run("fixed cells", shapes=None).verdict == "pass"
    (finding,) = run("fixed cells", shapes=None, imgsz=96).findings
    assert (finding.cause, finding.layer) == ("frozen-shape", "/Reshape")


def test_a_module_that_freezes_as_it_is_exported_is_named(run):
    class Freezing(Detector):
        def forward(self, x):
            y = self.head(self.body(x))
            return y.reshape(int(y.shape[0]), 6, int(y.shape[2] * y.shape[3])).sigmoid() * 64

    results = run(weights=Freezing().eval(), precision="fp16")
    assert [(finding.cause, finding.layer) for finding in results.findings] == [("frozen-shape", "/Reshape")]


@pytest.mark.parametrize("limit", [1, 2])
def test_a_result_that_depends_on_batch_mates_is_train_mode(run, limit):
    (finding,) = run("batch statistics", limit=limit).findings
    assert finding.cause == "train-mode" and "other images in its batch" in finding.message


def test_a_fault_at_one_shape_fails_with_no_cause_made_up(run):
    (finding,) = run("large images").findings
    assert (finding.cause, finding.evidence["shapes"]) == ("unknown", [[4, 128, 160]])


def test_a_fault_at_one_shape_is_not_excused_by_int8(run, tmp_path):
    run("large images", shapes=None)
    feeds = [{"images": np.random.default_rng(0).random((1, 3, 64, 64), np.float32)}]
    onnx.save(quantise(Graph.load(tmp_path / "deployed.onnx"), feeds).model, tmp_path / "int8.onnx")
    assert [[4, 128, 160]] in [finding.evidence.get("shapes") for finding in run(onnx=tmp_path / "int8.onnx").findings]


def test_a_shape_outside_the_profile_is_a_clear_error(run):
    results = run(imgsz=256)
    assert results.verdict == "error" and "[256, 256] is outside its profile" in results.reason
    results = run(dynamic=False)
    assert results.verdict == "error" and "[shapes] asks for 1x32x32" in results.reason
    with pytest.raises(InputError, match="min <= opt <= max"):
        run(shapes=SHAPES | {"opt": [8, 64, 64]})


@pytest.mark.parametrize(
    "corners",
    [
        ((1, 320, 320), (1, 640, 640), (8, 1280, 1280)),
        ((1, 640, 640), (4, 640, 640), (8, 640, 640)),
        ((1, 320, 320), (1, 320, 320), (1, 352, 352)),
        ((2, 224, 224), (2, 224, 224), (2, 448, 448)),
    ],
)
def test_the_odd_shape_lies_in_the_range_and_is_no_corner(corners):
    shapes = list(odd_shapes(ShapeSettings(min=corners[0], opt=corners[1], max=corners[2])))
    assert shapes
    for shape in shapes:
        assert shape not in corners and ShapeRange(*corners).excludes(shape) is None
        assert shape[1] % 32 == shape[2] % 32 == 0
