"""Quantised and half-precision files through a whole run: the verdict, and the first finding."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from parity import api
from parity.graph.quantise import quantise
from parity.graph.quantisers import quantisers
from parity.models.job import Job
from parity.models.reference import Reference
from tests.edits import saved


@pytest.fixture(scope="module")
def reference():
    return Reference(Job.of(limit=2))


@pytest.fixture
def run(reference, tmp_path):
    def check(model, **options):
        if isinstance(model, onnx.ModelProto):
            model, weights = saved(model, tmp_path), saved(reference.graph.model, tmp_path, "reference.onnx")
            options |= {"weights": weights, "images": reference.samples[0].path.parent, "calibration_count": 8}
        return api.run(onnx=model, backend="onnxruntime", out=tmp_path / "out", **{"limit": 2} | options)

    return check


@pytest.mark.parametrize("limit", [1, 3])
def test_another_sound_calibration_passes(reference, run, limit):
    results = run(quantise(reference.graph, reference.calibration_feeds()[:6]).model, limit=limit)
    assert (results.verdict, results.findings) == ("pass", [])


def test_entropy_calibration_clips(reference, run):
    results = run(quantise(reference.graph, reference.calibration_feeds()[:6], calibrator="entropy").model)
    assert (results.verdict, results.findings[0].cause) == ("fail", "clipping")


def test_calibration_on_unscaled_pixels(reference, run):
    feeds = [{name: array * 255 for name, array in one.items()} for one in reference.calibration_feeds()[:2]]
    results = run(quantise(reference.graph, feeds).model)
    assert (results.verdict, results.findings[0].cause) == ("fail", "calibration-input")


def test_one_wrong_scale_is_named(reference, run):
    healthy = reference.converted("int8")
    quantiser = [quantiser for quantiser in quantisers(healthy) if quantiser.activation][2]
    model, name = healthy.copy_model(), quantiser.quantise.input[1]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(quantiser.scale / 16), name))
    results = run(model)
    finding = results.findings[0]
    assert (finding.layer, finding.cause) == (healthy.producer[quantiser.source].name, "clipping")
    assert max(results.targets[0].layers, key=lambda layer: layer.impact or 0).name == finding.layer


def test_the_shipped_qdq_model(data, photos, run):
    results = run(data / "deployed/yolov8n_320_qdq.onnx", weights=data / "models/yolov8n.pt", images=photos, limit=3)
    first, *further = results.findings
    assert (first.layer, first.cause, first.module) == ("/model.22/Concat_5", "shared-scale", "model.22") and further
    assert not any("TensorRT" in note for note in results.targets[0].notes)


def test_the_shipped_dynamic_model_passes(data, photos, run):
    options = {"weights": data / "models/yolov8n.pt", "images": photos, "limit": 4}
    results = run(data / "deployed/yolov8n_640_dynint8.onnx", **options)
    assert (results.verdict, results.findings) == ("pass", [])
