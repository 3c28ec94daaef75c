"""Faults that could pass for rounding or be charged to a neighbour, and sound files that could look faulty."""

import copy

import numpy as np
import onnxruntime as ort
import pytest
import torch
from onnx import helper, numpy_helper

from parity import api
from parity.backends import base
from parity.backends.onnxruntime import OnnxRuntimeEngine
from parity.core.case import ExportSettings
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.layers import table as layers
from parity.graph.convert import to_float_type
from parity.graph.export import export
from parity.graph.model import Graph
from parity.graph.replay import Replay, strict_fp32
from parity.models.job import Job
from parity.models.reference import Reference
from tests.edits import change_weights, convolutions, insert_after, saved


@pytest.fixture
def options(reference, tmp_path):
    weights = saved(reference.graph.model, tmp_path, "reference.onnx")
    return {"weights": weights, "images": reference.samples[0].path, "out": tmp_path / "out"}


@pytest.fixture
def blamed(options, tmp_path):
    def run(model):
        results = api.run(onnx=saved(model, tmp_path), **options)
        assert results.verdict == ("fail" if results.findings else "pass")
        return [finding.layer for finding in results.findings]

    return run


def last(model, op):
    return [node for node in model.graph.node if node.op_type == op][-1]


def shift_bias(model, node, shift):
    value = Graph(model).constant(node.input[2]) + np.float32(shift)
    node.input[2] = f"{node.input[2]}_shifted"
    model.graph.initializer.append(numpy_helper.from_array(value, node.input[2]))


def test_one_channel_of_an_fp16_layer(model, blamed):
    node = max(convolutions(model), key=lambda node: len(Graph(model).constant(node.input[1])))

    def change(weights):
        return np.concatenate([weights[:1] * 1.01, weights[1:]])

    assert blamed(to_float_type(Graph(change_weights(model, node, change)), "fp16").model) == [node.name]


def test_swapped_operands_among_the_last_nodes(model, blamed):
    node = last(model, "Sub")
    node.input[:] = node.input[::-1]
    assert blamed(model) == [node.name]


def test_swapped_outputs_of_a_split(model, blamed):
    node = next(node for node in model.graph.node if node.op_type == "Split")
    node.output[:] = node.output[::-1]
    assert blamed(model) == [node.name]


def test_an_activation_that_was_left_out(model, options, tmp_path):
    node = [node for node in model.graph.node if node.op_type == "Sigmoid"][5]
    node.op_type = "Identity"
    (finding,) = api.run(onnx=saved(model, tmp_path), **options).findings
    assert (finding.layer, finding.cause) == (node.name, "missing-node")


def test_a_node_with_two_readers_is_named_once(model, blamed):
    node = next(node for node in model.graph.node if node.op_type == "Add")
    node.op_type = "Sub"
    assert blamed(model) == [node.name]


def test_a_graph_that_onnx_runtime_has_laid_out_for_this_cpu(options, tmp_path):
    settings = ort.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "optimised.onnx"), 4
    ort.InferenceSession(options["weights"], settings, ["CPUExecutionProvider"])
    assert api.run(onnx=tmp_path / "optimised.onnx", **options).verdict == "pass"


@pytest.fixture(scope="module")
def corrected(reference):
    """INT8 in which each layer's bias cancels its mean error on other images, layer after layer."""
    graph = Graph(reference.converted("int8").copy_model())
    nodes = {node.output[0]: node for node in convolutions(graph.model) if len(node.input) > 2}
    exact, shifts = {}, {name: [] for name in nodes}

    def correct(name, tensor):
        if name in nodes:
            shifts[name].append((exact[name] - tensor).mean((0, 2, 3)))
            return tensor + shifts[name][-1][:, None, None]
        return None

    for sample in reference.samples[1:]:
        feeds = reference.graph_feeds(reference.feeds(sample))
        Replay(reference.graph).run(feeds, exact.__setitem__)
        Replay(graph).run(feeds, correct)
    for name, node in nodes.items():
        shift_bias(graph.model, node, torch.stack(shifts[name]).mean(0).numpy())
    return graph.model


def test_corrected_biases_are_no_fault(corrected, blamed):
    assert blamed(corrected) == []


@pytest.mark.parametrize(("among_corrected", "shift"), [(True, 1.0), (False, 0.2)])
def test_a_wrong_bias_in_int8(reference, corrected, blamed, among_corrected, shift):
    model = copy.deepcopy(corrected if among_corrected else reference.converted("int8").model)
    node = convolutions(model)[9]
    shift_bias(model, node, shift * (np.arange(len(Graph(model).constant(node.input[2]))) == 2))
    assert blamed(model)[0] == node.name


@pytest.mark.parametrize("fault", ["activation", "order", "constant", "outputs"])
def test_int8_noise_does_not_excuse_a_graph_that_is_written_wrongly(reference, blamed, fault):
    model = reference.converted("int8").copy_model()
    op = {"activation": "Sigmoid", "order": "Concat", "constant": "Div", "outputs": "Split"}[fault]
    node = next(node for node in model.graph.node if node.op_type == op)
    if fault == "activation":
        node.op_type = "HardSigmoid"
    elif fault == "order":
        node.input[:2] = node.input[1::-1]
    elif fault == "outputs":
        node.output[:] = node.output[::-1]
    else:
        model.graph.initializer.append(numpy_helper.from_array(np.float32(2.02), "nearly two"))
        node.input[1] = "nearly two"
    assert blamed(model)[0] == node.name


@pytest.mark.parametrize("uses_tf32", [False, True])
def test_tf32_does_not_excuse_changed_weights(model, options, tmp_path, uses_tf32):
    """Two slightly wrong layers on a GPU, which is emulated here."""
    wrong = convolutions(model)[4], convolutions(model)[9]
    for node in wrong:
        stored = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
        stored.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(stored) * np.float32(1.001), stored.name))
    reference, graph = Reference(Job.of(**options)), Graph(model)

    class Gpu(str):  # PyTorch reads it as "cpu", and Parity as another device.
        def __ne__(self, other):
            return True

    class Engine(OnnxRuntimeEngine):
        stream = base.Engine.stream

        def probe(self, tensors):
            def run(feeds):
                seen = {}
                Replay(graph, rounding="tf32" if uses_tf32 else "fp32").run(feeds, seen.__setitem__)
                return {name: tensor.numpy() for name, tensor in seen.items()}

            return run

    engine = Engine(graph, "fp32")
    engine.device = Gpu("cpu")
    table = layers.compare_layers(reference, engine)
    assert table.precision == ("tf32" if uses_tf32 else "fp32")
    assert [layer.name for layer in table.layers if layer.wrong] == [node.name for node in wrong]


def test_an_emulation_that_overflows_widens_no_limit(model, options, tmp_path):
    """The sigmoid turns the overflow into finite scores, so no output shows it."""

    def sound_error(**changed):
        reference = Reference(Job.of(**options | changed))
        return ReferenceNetwork(reference).sound_error(reference.example, "fp16")["scores"]

    plain = sound_error()
    logits = Graph(model).producer[last(model, "Sigmoid").input[0]]
    steps = [("raise", "Add", 4), ("up", "Mul", 60000), ("down", "Div", 60000), ("lower", "Sub", 4)]
    large = saved(insert_after(model, logits, steps), tmp_path, "large.onnx")
    overflowing = sound_error(weights=large)
    assert overflowing.relative_error < 3 * plain.relative_error


@pytest.fixture
def partly_nan(model, tmp_path):
    """One score that was far too low to matter is NaN."""
    shape = Graph(model).outputs[0].shape
    spoil = np.zeros(shape, np.float32)
    spoil[0, -1, 0] = np.nan
    return saved(insert_after(model, model.graph.node[-1], [("spoil", "Add", spoil)]), tmp_path)


def test_nan_fails_the_gate_though_it_costs_nothing(partly_nan, options, reference):
    images = reference.samples[0].path.parent
    results = api.gate(onnx=partly_nan, **options | {"images": images})
    assert results.verdict == "fail"
    assert results.targets[0].accuracy.drop == pytest.approx(0, abs=1e-6)
    assert results.findings[0].layer == "spoil"
    assert "NaN" in results.targets[0].accuracy.summary


@pytest.mark.parametrize(("batch", "verdict"), [(1, "error"), (2, "fail")])
def test_a_right_first_slot_is_not_enough(reference, options, tmp_path, batch, verdict):
    class Spoilt(torch.nn.Module):
        def forward(self, x):
            return torch.cat([x[:1], x[:1] * 2])

    feeds = {"input": reference.example["preprocess"].repeat(batch, 0)}
    model = export(torch.nn.Sequential(reference.module, Spoilt()).eval(), feeds, ["rows"], ExportSettings()).model
    results = api.run(onnx=saved(model, tmp_path), **options)
    assert results.verdict == verdict
    assert "for a batch of 1" in results.reason if batch == 1 else results.findings[0].cause == "batch-slot"


def test_nan_in_the_input_is_no_convention(tmp_path, reference):
    def preprocess(image):
        tensor = reference.example["preprocess"].copy()
        tensor.flat[-2] = np.nan
        return tensor

    results = api.run(limit=1, candidates={"preprocess": preprocess}, out=tmp_path)
    assert [(finding.cause, "NaN" in finding.message) for finding in results.findings] == [("unknown", True)]


def test_strict_fp32_lasts_until_the_last_thread_leaves():
    conv, first, second = torch.backends.cudnn.conv, strict_fp32(), strict_fp32()
    before = conv.fp32_precision
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    during = conv.fp32_precision
    second.__exit__(None, None, None)
    assert (during, conv.fp32_precision) == ("ieee", before)


def test_the_cache_tells_inputs_apart_by_name(tmp_path):
    values = [helper.make_tensor_value_info(name, 1, [1]) for name in "abc"]
    graph = helper.make_graph([helper.make_node("Sub", ["a", "b"], ["c"])], "difference", values[:2], values[2:])
    weights = saved(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path)
    found = []
    for names in ("ab", "ba"):
        np.savez(tmp_path / "x.npz", **dict(zip(names, np.float32([[3], [1]]), strict=True)))
        found.append(Reference(Job.of(weights=weights, images=tmp_path / "x.npz")).example_outputs["c"].item())
    assert found == [2, -2]


def test_a_detector_without_its_last_sigmoid(model, options, tmp_path):
    node = last(model, "Sigmoid")
    node.op_type = "Identity"
    (finding,) = api.run(onnx=saved(model, tmp_path), **options).findings
    assert (finding.layer, finding.cause) == (node.name, "missing-node")
