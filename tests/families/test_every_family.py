"""Each family with its bundled weights: sound targets pass, and planted faults are found, repaired and gated."""

from functools import cache

import numpy as np
import pytest
from torch import nn

from parity import api
from parity.core.tensors import first
from parity.demo.networks import load
from parity.io.dumps import write_stage
from parity.models.job import Job
from parity.models.reference import Reference
from tests import edits

FAMILIES = ("yolov5", "yolov3", "yolov8-seg", "unet", "classifier")
LAYER = "/backbone/p3/p3.0/act/Mul"


def options(family, scenes=4):
    """Small inputs and few images, to be quick."""
    images = Job.of(family).family.demo_scenes("val", scenes) / "images"
    return {"images": images, "imgsz": 128 if family == "classifier" else 160}


@cache
def reference(family):
    return Reference(Job.of(family, **options(family)))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def badly_scaled(family, tmp_path_factory):
    """Sound INT8, but for one scale that is 20 times too small."""
    graph = reference(family).converted("int8")
    (quantiser,) = (n for n in graph.consumers[graph.by_name[LAYER].output[0]] if n.op_type == "QuantizeLinear")
    model = graph.copy_model()
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == quantiser.input[1])
    scale.raw_data = (graph.constant(scale.name) / np.float32(20)).tobytes()
    return edits.saved(model, tmp_path_factory.mktemp(family))


def test_sound_targets_pass(family, tmp_path):
    targets = {"backend": "onnxruntime", "precision": "fp32,fp16,int8"}
    results = api.run(family, limit=2, out=tmp_path, **targets, **options(family))
    assert results.verdict == "pass", (results.reason, results.findings)
    for target in results.targets:
        assert tuple(stage.name for stage in target.stages if stage.status == "pass") == reference(family).family.stages
        assert target.agreement.weight and target.coverage.compared > 90


def twice_the_size(rows):
    rows[:, 2:4] += rows[:, 2:4] - rows[:, :2]
    return rows


STAGE_FAULTS = {
    "yolov5": ("decode", lambda rows: np.column_stack([rows[:, :4], np.sqrt(rows[:, 4]), rows[:, 5]])),
    "yolov3": ("decode", twice_the_size),
    "yolov8-seg": ("masks", lambda masks: np.roll(masks, 2, 1)),
    "unet": ("decode", np.transpose),
    "classifier": ("preprocess", lambda tensor: tensor[:, ::-1]),
}


def test_a_fault_is_found_at_its_stage_alone(family, tmp_path):
    """The stages after the faulty one work soundly on its output, as in a real program."""
    (faulty, spoil), source = STAGE_FAULTS[family], reference(family)
    for sample in source.samples[:2]:
        trace = {}
        for name in source.pipeline.order:
            stage = source.pipeline.stages.get(name)
            trace[name] = stage.reference(sample, trace) if stage else source.outputs(trace["preprocess"])
            if name == faulty:
                trace[name] = {name: np.ascontiguousarray(spoil(first(trace[name])))}
            write_stage(tmp_path / "dumps", sample.name, name, trace[name])
    results = api.run(family, dumps=tmp_path / "dumps", limit=2, out=tmp_path / "out", **options(family))
    assert results.verdict == "fail" and {finding.stage for finding in results.findings} == {faulty}, results.findings


def test_a_bad_scale_is_found_at_its_layer(family, badly_scaled, tmp_path):
    results = api.run(family, onnx=badly_scaled, limit=2, out=tmp_path, **options(family))
    assert [(finding.layer, finding.cause) for finding in results.findings] == [(LAYER, "clipping")]


def test_the_gate_stops_the_bad_scale_and_lets_its_repair_through(family, badly_scaled, tmp_path):
    scenes = options(family, 40 if family == "classifier" else 12) | {"max_drop": 0.1}
    labels = {"classifier": "images", "unet": "masks"}.get(family, "annotations.json")
    repaired = api.repair(family, onnx=badly_scaled, out=tmp_path, **scenes)
    assert repaired.repair.met, repaired.repair.summary
    before, after = (
        api.gate(family, onnx=file, labels=scenes["images"].parent / labels, out=tmp_path / "gate", **scenes)
        for file in (badly_scaled, tmp_path / "repaired.onnx")
    )
    broken, mended = (results.targets[0].accuracy for results in (before, after))
    assert broken.labelled and before.verdict == "fail" and broken.drop > 0.2 and mended.drop < 0.1


def test_a_deployment_with_raw_heads_needs_no_setting(tmp_path):
    raw = Reference(Job.of("yolov8", decode={"raw": True}, **options("yolov8")))
    results = api.run(
        "yolov8", onnx=edits.saved(raw.graph.model, tmp_path), limit=1, out=tmp_path / "out", **options("yolov8")
    )
    assert results.verdict == "pass", (results.reason, results.findings)
    assert "scores, stride 32" in results.targets[0].stages[0].isolated


class ChannelsLast(nn.Module):
    """As Keras would export it: NHWC in and out, and a softmax at the end."""

    def __init__(self):
        super().__init__()
        self.network = load("unet")

    def forward(self, images):
        return self.network(images.permute(0, 3, 1, 2)).softmax(1).permute(0, 2, 3, 1)


def test_a_unet_with_channels_last_and_any_size(tmp_path):
    shapes = {"min": [1, 64, 64], "opt": [1, 160, 160], "max": [1, 160, 192]}
    given = options("unet") | {"weights": ChannelsLast(), "preprocess": {"layout": "nhwc"}, "shapes": shapes}
    file = edits.saved(Reference(Job.of("unet", **given)).graph.model, tmp_path)
    given = options("unet") | {"weights": file, "shapes": shapes, "limit": 1}
    last, usual = Reference(Job.of("unet", **given)), reference("unet")
    wanted, got = (first(side.trace(usual.samples[0])["decode"]) for side in (usual, last))
    assert last.case.decode.probabilities and (wanted == got).mean() > 0.9999
    results = api.run("unet", backend="onnxruntime", precision="fp32", out=tmp_path / "out", **given)
    assert results.verdict == "pass", (results.reason, results.findings)
