"""Faults planted in the bundled model's ONNX file."""

import copy

import numpy as np
import onnx
import pytest
import torch

from parity import api
from parity.backends.onnxruntime import OnnxRuntimeEngine
from parity.core.case import ExportSettings
from parity.diagnose.layers.table import compare_layers
from parity.graph.convert import to_float_type, widen
from parity.graph.export import export
from parity.graph.model import Graph
from parity.models.job import Job
from parity.models.reference import Reference
from tests.edits import change_weights, convolutions, insert_after, saved


@pytest.fixture(scope="module")
def reference():
    return Reference(Job.of(limit=2))


@pytest.fixture
def check(reference, tmp_path):
    """Check a model against the bundled one, as a float ONNX reference."""
    weights = saved(reference.graph.model, tmp_path, "reference.onnx")
    images = str(reference.samples[0].path.parent)

    def run(model, front=api.run, **options):
        options = {"weights": weights, "images": images, "limit": 2, "out": tmp_path / "out"} | options
        return front(onnx=saved(model, tmp_path), **options)

    return run


def first(results):
    assert results.verdict == "fail"
    return results.findings[0].layer, results.findings[0].cause


def test_the_same_file_passes(reference, check):
    results = check(reference.graph.model)
    assert (results.verdict, results.findings) == ("pass", [])
    assert results.targets[0].coverage.unmatched == []


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_changed_weights_are_named_alone_and_dumped(reference, check, tmp_path, precision):
    node = convolutions(reference.graph.model)[17]
    model = change_weights(reference.graph.model, node, lambda weights: weights * 1.02)
    results = check(model if precision == "fp32" else to_float_type(Graph(model), "fp16").model)
    assert first(results) == (node.name, "weights")
    (layer,) = [layer for layer in results.targets[0].layers if layer.wrong]
    with np.load(tmp_path / "out" / layer.dump) as dump:
        assert 0 < np.abs(dump["actual"] - dump["reference"]).max() <= layer.accumulated.max_error


def test_changed_weights_are_named_under_int8_noise(reference, check):
    model = reference.converted("int8").model
    node = convolutions(model)[9]
    graph = Graph(copy.deepcopy(model))
    name = graph.producer[graph.producer[node.input[1]].input[0]].input[0]
    stored = next(tensor for tensor in graph.model.graph.initializer if tensor.name == name)
    stored.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(stored) * np.float32(0.98), stored.name))
    assert first(check(graph.model)) == (node.name, "weights")


def test_two_faults_are_both_named_in_order(reference, check):
    model = copy.deepcopy(reference.graph.model)
    resize, conv = next(node for node in model.graph.node if node.op_type == "Resize"), convolutions(model)[-3]
    next(attribute for attribute in resize.attribute if attribute.name == "mode").s = b"linear"
    results = check(change_weights(model, conv, lambda weights: weights[::-1]))
    assert [(f.layer, f.cause) for f in results.findings] == [(resize.name, "resize-mode"), (conv.name, "weights")]


def test_a_node_that_the_reference_lacks_is_named(reference, check):
    model = insert_after(reference.graph.model, convolutions(reference.graph.model)[5], [("extra", "Mul", 1.5)])
    assert first(check(model))[0] == "extra"


def test_fp16_overflow_is_not_hidden_by_the_cpu_provider(reference, check, tmp_path):
    steps = [("up", "Mul", 60000), ("down", "Div", 60000)]
    model = insert_after(reference.graph.model, convolutions(reference.graph.model)[3], steps)
    half = to_float_type(Graph(copy.deepcopy(model)), "fp16").model
    results = check(half, weights=saved(model, tmp_path, "large.onnx"))
    assert first(results) == ("up", "fp16-overflow")
    assert results.targets[0].emulated


def test_an_export_in_training_mode(reference, check, tmp_path):
    module, path = copy.deepcopy(reference.module).train(), tmp_path / "train.onnx"
    arguments = (torch.tensor(reference.example["preprocess"]),)
    mode = torch.onnx.TrainingMode.TRAINING
    with pytest.warns():
        torch.onnx.export(module, arguments, path, dynamo=False, training=mode, do_constant_folding=False)
    model = onnx.load(path)
    assert first(check(model)) == (convolutions(model)[0].name, "train-mode")


def test_nan_weights_never_pass(reference, check):
    node = convolutions(reference.graph.model)[30]
    assert first(check(change_weights(reference.graph.model, node, lambda weights: weights * np.nan)))[0] == node.name


def test_layers_without_isolation_still_fails_a_wrong_file(reference, check):
    node = convolutions(reference.graph.model)[2]
    model = change_weights(reference.graph.model, node, lambda weights: weights * 1.02)
    results = check(model, api.layers, isolate=False)
    assert first(results) == (node.name, "weights")
    assert all(layer.isolated is None for layer in results.targets[0].layers)


def test_an_unfaithful_export_is_charged_to_the_export(reference, tmp_path):
    class Differs(torch.nn.Module):
        def forward(self, x):
            return x * 1.1 if torch.onnx.is_in_onnx_export() else x + 0

    module = torch.nn.Sequential(Differs(), reference.module)
    images = reference.samples[0].path
    results = api.run(weights=module, images=images, imgsz=256, backend="onnxruntime", precision="fp16", out=tmp_path)
    assert results.verdict == "fail"
    assert "exported graph already differs" in results.findings[0].message
    assert results.findings[0].module == "0"


def test_a_transposed_output_and_a_fixed_batch_are_no_fault(reference, check):
    class Rows(torch.nn.Module):
        def forward(self, x):
            return x.transpose(1, 2)

    feeds = {"input": reference.example["preprocess"].repeat(2, 0)}
    module = torch.nn.Sequential(reference.module, Rows()).eval()
    results = check(export(module, feeds, ["rows"], ExportSettings()).model)
    assert (results.verdict, results.reason) == ("pass", "")


def test_layers_allows_a_network_what_it_makes_of_any_rounding(tmp_path):
    class Amplifier(torch.nn.Module):
        def forward(self, x):
            return (x + 256) - 256  # FP16 has steps of 0.25 there.

    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).normal(size=(1, 500)).astype(np.float32))
    options = {"weights": Amplifier(), "images": tmp_path / "a.npz", "precision": "fp16", "out": tmp_path / "out"}
    assert api.layers(isolate=False, **options).targets[0].drop.value > 0.001
    results = api.layers(isolate=False, max_drop=0.2, **options)
    ((error, limit),) = [
        (s.relative_error, x.limits[part]) for x in results.targets[0].stages for part, s in x.isolated.items()
    ]
    assert results.verdict == "pass"
    assert 0.05 < error < limit < 0.4


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_layers_are_the_same_side_by_side_and_in_small_parts(backend, tmp_path, monkeypatch):
    def table(cores):
        monkeypatch.setattr("parity.measure.layers.reader.cores", lambda: cores)
        (target,) = api.layers(backend=backend, precision="fp16", limit=4, imgsz=64, out=tmp_path).targets
        return [(x.name, x.accumulated, x.isolated, x.limit) for x in target.layers]

    monkeypatch.setattr("parity.graph.session.cores", lambda: 1)
    whole = table(1)
    monkeypatch.setattr("parity.graph.segments.SEGMENT_ELEMENTS", 20_000)
    parts = table(4)
    assert len(whole) > 100
    for (name, *figures, limit), (other, *others, other_limit) in zip(whole, parts, strict=True):
        assert (name, limit) == (other, pytest.approx(other_limit, rel=0.05))
        assert [x.rms_error for x in figures] == pytest.approx([x.rms_error for x in others], rel=0.05, abs=1e-6)
        assert [x.count for x in figures] == [x.count for x in others]


def test_a_half_reference_is_refused_for_a_finer_file(reference, check, tmp_path):
    half = reference.converted("fp16")
    weights, wide = saved(half.model, tmp_path, "half.onnx"), widen(half).model
    for front in (api.run, api.layers):
        results = check(reference.graph.model, front, weights=weights)
        assert results.verdict == "error" and "swap the two files" in results.reason
    node = convolutions(wide)[9]
    changed = change_weights(wide, node, lambda weights: weights * 1.02)
    assert first(check(changed, weights=weights)) == (node.name, "weights")


@pytest.mark.parametrize("gain", [1, 1.05])
def test_it_is_told_when_reading_layers_moves_the_output(gain, reference):
    class Fusing(OnnxRuntimeEngine):
        def run(self, feeds):
            return {name: gain * output for name, output in super().run(feeds).items()}

    table = compare_layers(reference, Fusing(reference.converted("fp16"), "fp16"))
    assert table.coverage.probing_moved_output == (gain != 1)
