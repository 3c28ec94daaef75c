"""Quantised files that are written in unusual ways: sound ones get no wrong layer, and a fault among them is named."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType
from torch import nn

from parity.backends.onnxruntime import OnnxRuntimeEngine
from parity.core.case import ExportSettings
from parity.diagnose.blame import Ablation, blame_on, survey
from parity.diagnose.blame.screen import screen
from parity.diagnose.blame.symptoms import symptoms
from parity.diagnose.layers.findings import layer_findings
from parity.diagnose.layers.table import compare_layers
from parity.graph.export import export
from parity.graph.lower import to_qdq
from parity.graph.model import Graph
from parity.graph.ort_defaults import quantise_with_defaults
from parity.graph.quantise import quantise
from parity.graph.session import Session
from parity.models.job import Job
from parity.models.reference import Reference
from tests.edits import saved

FEEDS = [{"x": x} for x in np.random.default_rng(0).standard_normal((4, 1, 3, 16, 16), np.float32)]
QUANTISERS = {
    "float weights in the file": lambda graph: quantise(graph, FEEDS),
    "codes in the file": lambda graph: quantise_with_defaults(graph, FEEDS, per_channel=True),
}


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(depth, 16, 3, padding=1) for depth in (3, *[16] * 7)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1].eval().requires_grad_(False)


def exported(module, feeds=FEEDS):
    return export(module, feeds[0], ["y"], ExportSettings())


@pytest.fixture
def reference_of(tmp_path):
    def make(graph, feeds=FEEDS):
        for index, one in enumerate(feeds):
            np.savez(tmp_path / f"{index}.npz", **one)
        return Reference(Job.of("custom", weights=saved(graph.model, tmp_path), images=tmp_path))

    return make


def wrong_layers(reference, graph):
    table = compare_layers(reference, OnnxRuntimeEngine(graph, graph.precision))
    return [(finding.layer, finding.cause) for finding in layer_findings("target", table)]


def ablation(reference, graph):
    return Ablation(reference.graph, graph, reference.pipeline, [(s, reference.trace(s)) for s in reference.samples])


def equalised(module, places):
    module = copy.deepcopy(module)
    for place in places:
        factors = torch.exp(torch.randn(16) * 0.3) * 2
        module[place].weight *= factors.reshape(-1, 1, 1, 1)
        module[place].bias *= factors
        module[place + 2].weight /= factors.reshape(1, -1, 1, 1)
    return module


def retrained(module, share):
    module = copy.deepcopy(module)
    for parameter in module.parameters():
        parameter += torch.randn_like(parameter) * parameter.std() * share
    return module


@pytest.mark.parametrize("quantiser", QUANTISERS)
@pytest.mark.parametrize("change", ["one pair equalised", "all equalised", "retrained"])
def test_weights_that_a_quantiser_changed_are_left_to_the_drop(reference_of, quantiser, change):
    module = network()
    places = {"one pair equalised": [4], "all equalised": range(0, 14, 2)}.get(change)
    target = QUANTISERS[quantiser](exported(equalised(module, places) if places else retrained(module, 0.06)))
    reference = reference_of(exported(module))
    assert wrong_layers(reference, target) == []
    assert screen(ablation(reference, target))[0] is None


@pytest.mark.parametrize("change", ["none", "equalised", "retrained"])
def test_one_wrong_layer_is_still_named(reference_of, change):
    module = network()
    changed = {"equalised": equalised(module, range(0, 14, 2)), "retrained": retrained(module, 0.03)}
    broken = changed.get(change) or copy.deepcopy(module)
    broken[6].weight.copy_(broken[6].weight.flip(3))
    assert wrong_layers(reference_of(exported(module)), quantise(exported(broken), FEEDS)) == [("/6/Conv", "weights")]


def test_a_relu_that_the_quantiser_took_over_is_no_error_of_its_layer(reference_of):
    graph = exported(network())
    table = compare_layers(reference_of(graph), OnnxRuntimeEngine(QUANTISERS["codes in the file"](graph), "int8"))
    assert len(table.layers) == 8 and max(layer.error for layer in table.layers) < 0.03


def test_two_rescaled_layers_that_are_apart_are_both_named(reference_of):
    broken = network()
    broken[2].weight *= 1.2
    broken[10].weight /= 1.2
    found = wrong_layers(reference_of(exported(network())), quantise(exported(broken), FEEDS))
    assert found == [("/2/Conv", "weights"), ("/10/Conv", "weights")]


def test_another_checkpoint_is_named_in_float_and_explains_a_drop_in_int8(reference_of):
    reference, other = reference_of(exported(network())), exported(retrained(network(), 0.3))
    assert wrong_layers(reference, other) == [("/0/Conv", "weights")]
    for quantiser in QUANTISERS.values():
        first = blame_on(ablation(reference, quantiser(other)), failed=True).findings[0]
        assert (first.layer, first.cause) == ("/0/Conv", "weights")


def test_the_scale_of_a_dead_channel_is_no_symptom(reference_of):
    """ONNX Runtime widens such a channel's scale, so that its bias fits in 32 bits."""
    module = network()
    module[2].weight[:3] *= 1e-12
    graph = exported(module)
    target = quantise_with_defaults(graph, FEEDS, per_channel=True, reduce_range=True, activation_type=QuantType.QUInt8)
    replayed = ablation(reference_of(graph), target)
    (site,) = [site for site in replayed.sites if site.weights and site.layer == "/2/Conv"]
    assert site.quantiser.range[1][0] > 100 * module[2].weight[0].abs().max()
    assert site not in symptoms(replayed, survey(replayed, gradients=False))


def test_the_scale_of_one_live_channel_is_a_symptom(reference_of):
    graph = exported(network())
    model = quantise(graph, FEEDS).copy_model()
    name = Graph(model).producer[Graph(model).by_name["/2/Conv"].input[1]].input[1]
    scales = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * np.float32([30] + [1] * 15), name))
    replayed = ablation(reference_of(graph), Graph(model))
    found = {site.layer: mark.text for site, mark in symptoms(replayed, survey(replayed, gradients=False)).items()}
    assert found["/2/Conv"] == "a scale of its weights is 30 times too large for them"


class Residual(nn.Module):
    """Its input is cut in two and joined again, as by YOLOX's first layer."""

    def __init__(self, dropped=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.dropped = nn.Conv2d(6, 8, 1), dropped
        self.blocks = nn.ModuleList(nn.Conv2d(8, 8, 1) for _ in range(5))

    def forward(self, x):
        x = self.first(torch.cat([x[..., ::2], x[..., 1::2]], 1))
        for index, block in enumerate(self.blocks[:-1]):
            x = block(x).tanh() if index == self.dropped else x + block(x).tanh()
        return self.blocks[-1](x)


def test_one_dropped_residual_is_named_once(reference_of):
    assert wrong_layers(reference_of(exported(Residual())), exported(Residual(1))) == [("/Add_1", "missing-node")]


def test_calibration_on_smaller_inputs_is_seen_behind_slices(reference_of):
    graph = exported(Residual())
    target = quantise(graph, [{"x": one["x"] / 255} for one in FEEDS])
    assert [f.cause for f in blame_on(ablation(reference_of(graph), target), True).findings] == ["calibration-input"]


def test_a_bias_that_is_added_to_the_codes(data, photos):
    graph = Graph.load(data / "field/yolov8n_operators.onnx")
    reference = Reference(Job.of("yolov8", weights=data / "models/yolov8n.pt", images=photos, limit=1))
    table = compare_layers(reference, OnnxRuntimeEngine(graph, "int8"))
    assert sum(layer.op == "Conv" for layer in table.layers) == 64
    assert [layer.name for layer in table.layers if layer.wrong] == []


def in_blocks(graph, block, symmetric):
    """Each MatMul as a MatMulNBits with 4-bit weights."""
    model = graph.copy_model()
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for node in (node for node in model.graph.node if node.op_type == "MatMul"):
        depth, width = (weights := graph.constant(node.input[1])).shape
        blocks = np.pad(weights.T, ((0, 0), (0, -depth % block))).reshape(width, -1, block)
        scales = np.abs(blocks).max(2) / 7 if symmetric else np.ptp(blocks, axis=2) / 15
        zeros = np.full_like(scales, 8) if symmetric else np.rint(-blocks.min(2) / scales)
        codes = (np.rint(blocks / scales[..., None]) + zeros[..., None]).clip(0, 15)
        parts = [codes, scales] if symmetric else [codes, scales, np.pad(zeros, ((0, 0), (0, zeros.shape[1] % 2)))]
        parts = [p if p is scales else (p[..., ::2] + 16 * p[..., 1::2]).astype(np.uint8) for p in parts]
        names = [f"{node.name}/{index}" for index in range(len(parts))]
        model.graph.initializer.extend(map(numpy_helper.from_array, parts, names))
        options = {"K": depth, "N": width, "bits": 4, "block_size": block, "domain": "com.microsoft"}
        node.CopyFrom(helper.make_node("MatMulNBits", [node.input[0], *names], node.output, node.name, **options))
    return Graph(onnx.load_from_string(model.SerializeToString()))


@pytest.mark.parametrize("symmetric", [True, False])
def test_four_bit_weights_are_quantised_and_sound(reference_of, symmetric):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(80, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)).eval()
    feeds = [{"x": x} for x in np.random.default_rng(0).standard_normal((2, 1, 5, 80), np.float32)]
    graph = exported(module, feeds)
    reference, target = reference_of(graph, feeds), in_blocks(graph, 32, symmetric)
    assert target.precision == "int8"
    lowered, written = (Session(one, literal=True).run(feeds[0])["y"] for one in (to_qdq(target), target))
    assert "MatMulNBits" not in {node.op_type for node in to_qdq(target).nodes}
    assert lowered == pytest.approx(written, abs=1e-5)
    assert wrong_layers(reference, target) == []
    replayed = ablation(reference, target)
    assert screen(replayed) == (None, None)
    assert replayed.evaluate([{}])[0].loss < 1e-5
    module[2].weight.data = module[2].weight.data.flip(0)
    assert wrong_layers(reference, in_blocks(exported(module, feeds), 32, symmetric)) == [("/2/MatMul", "weights")]
