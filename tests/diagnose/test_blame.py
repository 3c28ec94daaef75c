"""Blame on a small network, with one kind of fault planted at a time."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization as ort
from torch import nn

from parity.core.case import ExportSettings
from parity.core.results import Agreement
from parity.core.tensors import Sample
from parity.diagnose.blame import Ablation, blame, survey
from parity.diagnose.blame.form import tensorrt_objections, wrong_axes
from parity.diagnose.blame.screen import screen
from parity.diagnose.blame.search import CulpritSearch
from parity.diagnose.blame.survey import sweep
from parity.graph.convert import to_float_type
from parity.graph.export import export
from parity.graph.model import Graph
from parity.graph.quantise import quantise
from parity.graph.quantisers import quantiser_behind
from parity.graph.session import Session
from parity.stages.tensors import Inputs, TensorPipeline

FEEDS = [{"x": x} for x in np.random.default_rng(0).standard_normal((4, 1, 3, 24, 24), np.float32)]
PIPELINE = TensorPipeline(Inputs(("x",)))


class Net(nn.Module):
    def __init__(self, gain=1.0, spread=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.gain, self.spread = gain, spread
        self.a, self.b, self.c, self.d = (nn.Conv2d(n, 12, 3, padding=1, bias=False) for n in (3, 12, 12, 12))

    def forward(self, x):
        x = nn.functional.max_pool2d(self.a(x).relu(), 2)
        x = self.c(self.b(x).tanh())
        if self.gain != 1:
            x = (x * self.gain * self.gain).abs() / self.gain / self.gain
        y = self.d(x.relu())
        if self.spread == 1:
            return y
        both = torch.cat([y[:, :6] * self.spread, y[:, 6:].tanh()], 1).transpose(2, 3)
        return both * torch.tensor([1 / self.spread] * 6 + [1.0] * 6).reshape(12, 1, 1)


def exported(**options):
    return export(Net(**options).eval(), FEEDS[0], ["y"], ExportSettings())


@pytest.fixture(scope="module")
def graph():
    return exported()


@pytest.fixture(scope="module")
def healthy(graph):
    return quantise(graph, FEEDS)


@pytest.fixture
def by_ort(tmp_path):
    def make(graph, **options):
        class Reader(ort.CalibrationDataReader):
            feeds = iter(FEEDS)

            def get_next(self):
                return next(self.feeds, None)

        onnx.save(graph.model, tmp_path / "float.onnx")
        ort.quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", Reader(), per_channel=True, **options)
        return Graph.load(tmp_path / "int8.onnx")

    return make


def arguments(reference, target):
    session, sample = Session(reference), Sample("x", Path("x.npz"), np.empty(0))
    traces = [{PIPELINE.before.name: feeds, "engine": session.run(feeds)} for feeds in FEEDS]
    return reference, target, PIPELINE, [(sample, trace) for trace in traces]


def causes(reference, target):
    return [(finding.layer, finding.cause) for finding in blame(*arguments(reference, target)).findings]


def rescaled(graph, layer, position, factor):
    """`graph` with the scale of one of a layer's inputs multiplied."""
    name = quantiser_behind(graph, graph.by_name[layer].input[position]).dequantise[0].input[1]
    model = graph.copy_model()
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor) * np.float32(factor)), name))
    return Graph(model)


def test_all_sites_on_is_the_target_and_all_off_is_the_reference(graph, by_ort):
    target = by_ort(graph)
    ablation = Ablation(*arguments(graph, target))
    replayed = ablation.replay.run(FEEDS[0], *ablation.switches(ablation.without()))["y"]
    difference = np.abs(replayed.numpy() - Session(target, literal=True).run(FEEDS[0])["y"])
    assert (difference > 1e-6).mean() < 0.02
    assert ablation.evaluate([{}])[0].loss < 1e-5 < ablation.evaluate([ablation.without()])[0].loss


def test_restarting_changes_no_score(graph, healthy):
    together, apart = Ablation(*arguments(graph, healthy)), Ablation(*arguments(graph, healthy))
    scores = together.evaluate([together.without(), *(together.without([site]) for site in together.sites)])[1:]
    assert scores == [apart.evaluate([apart.without([site])])[0] for site in apart.sites]


def test_gradients_rank_as_the_sweep_does(graph, healthy):
    ablation = Ablation(*arguments(graph, rescaled(healthy, "/c/Conv", 0, 5)))
    assert np.corrcoef([reading.impact for reading in survey(ablation).values()], sweep(ablation))[0, 1] > 0.9


@pytest.mark.parametrize("precision", ["int8", "fp8", "fp16", "bf16"])
def test_a_healthy_model_gets_no_finding(graph, precision):
    target = quantise(graph, FEEDS, precision) if precision.endswith("8") else to_float_type(graph, precision)
    assert causes(graph, target) == []
    assert screen(Ablation(*arguments(graph, target))) == (None, None)


@pytest.mark.parametrize(
    ("layer", "position", "factor", "expected"),
    [
        ("/c/Conv", 0, 1 / 16, ("/Tanh", "clipping")),
        ("/d/Conv", 0, 32, ("/Relu_1", "sensitive-layer")),
        ("/b/Conv", 1, 1 / 16, ("/b/Conv", "clipping")),
        ("/b/Conv", 1, 16, ("/b/Conv", "sensitive-layer")),
        ("/a/Conv", 0, 1 / 16, ("/a/Conv", "calibration-input")),
    ],
)
def test_a_wrong_scale(graph, healthy, layer, position, factor, expected):
    target = rescaled(healthy, layer, position, factor)
    (finding,) = blame(*arguments(graph, target)).findings
    assert (finding.layer, finding.cause) == expected and finding.emulated
    evidence = finding.evidence
    assert evidence["loss_after"] < evidence["loss_before"] / 2
    assert (evidence["loss_clipping_only"] > evidence["loss_rounding_only"]) == (factor < 1)
    assert screen(Ablation(*arguments(graph, target)))[0]


def test_a_wrong_scale_that_does_no_harm_gets_a_note(graph, healthy, monkeypatch):
    monkeypatch.setattr(TensorPipeline, "agreement", lambda *_: Agreement(weight=1))
    problem, note = screen(Ablation(*arguments(graph, rescaled(healthy, "/b/Conv", 1, 1 / 16))))
    assert problem is None and note.startswith("/b/Conv: the scale of its weights cuts off")


def test_a_scale_that_cuts_off_much_of_a_tensor_needs_no_changed_result(graph, healthy, monkeypatch):
    monkeypatch.setattr(TensorPipeline, "agreement", lambda *_: Agreement(cost=0.1, weight=1))
    monkeypatch.setattr("parity.diagnose.blame.screen.HALF", np.inf)  # Here the float model has that loss too.
    assert screen(Ablation(*arguments(graph, healthy)))[0] is None
    assert (
        screen(Ablation(*arguments(graph, rescaled(healthy, "/c/Conv", 0, 1 / 5))))[0]
        == "a scale does not fit its values"
    )


def test_a_dead_tensor_does_not_hide_the_fault_before_it(graph, healthy):
    target = rescaled(rescaled(healthy, "/b/Conv", 0, 1 / 16), "/d/Conv", 0, 1000)
    assert causes(graph, target) == [("/Relu_1", "sensitive-layer"), ("/MaxPool", "clipping")]


def test_neighbours_on_one_scale_are_undone_together(graph, by_ort):
    """ONNX Runtime gives MaxPool its input's scale, and folds the ReLU into that scale."""
    assert causes(graph, rescaled(by_ort(graph), "/b/Conv", 0, 1 / 16)) == [("/a/Conv", "clipping")]


@pytest.mark.parametrize("form", [ort.QuantFormat.QDQ, ort.QuantFormat.QOperator])
def test_ranges_far_apart_name_the_concat(by_ort, form):
    graph = exported(spread=500.0)
    target = by_ort(graph, quant_format=form, activation_type=ort.QuantType.QUInt8, nodes_to_exclude=["/Mul_1"])
    layer, cause = causes(graph, target)[0]
    assert (target.by_name[layer].op_type.removeprefix("QLinear"), cause) == ("Concat", "shared-scale")


def test_stored_weights_are_found_in_a_reference_with_other_names(graph, by_ort):
    model = graph.copy_model()
    for node in model.graph.node:
        node.name = ""
    assert causes(Graph(model), rescaled(by_ort(graph), "/b/Conv", 1, 16))[0] == ("/b/Conv", "weights")


def test_equalised_weights_are_not_blamed(graph, by_ort):
    module = Net().eval()
    module.c.weight.data *= 8
    module.d.weight.data /= 8
    target = by_ort(export(module, FEEDS[0], ["y"], ExportSettings()))
    assert causes(graph, target) == []


def test_q_and_dq_that_disagree(graph, healthy):
    model = healthy.copy_model()
    node = next(node for node in model.graph.node if node.output[0] == healthy.by_name["/c/Conv"].input[0])
    model.graph.initializer.append(
        numpy_helper.from_array(healthy.constant(node.input[1]) * np.float32([2])[0], "other")
    )
    node.input[1] = "other"
    (finding,) = blame(*arguments(graph, Graph(model))).findings
    assert finding.layer == "/Tanh" and "dequantised on another" in finding.message


def test_a_wrong_axis(graph, by_ort):
    module = Net().eval()
    module.b.weight.data *= torch.logspace(-0.5, 0.5, 12).reshape(-1, 1, 1, 1)
    graph = export(module, FEEDS[0], ["y"], ExportSettings())
    target = by_ort(graph)
    assert not wrong_axes(target)
    model = target.copy_model()
    node = next(node for node in model.graph.node if node.output[0] == target.by_name["/b/Conv"].input[1])
    node.attribute[0].i = 1
    finding = blame(*arguments(graph, Graph(model))).findings[0]
    assert (finding.layer, finding.cause) == ("/b/Conv", "weights") and "axis 1" in finding.message


def test_what_tensorrt_rejects(graph, healthy, by_ort):
    assert tensorrt_objections(healthy) == []
    assert "not positive" in tensorrt_objections(rescaled(healthy, "/c/Conv", 0, 0))[0]
    assert "zero points" in " ".join(tensorrt_objections(by_ort(graph)))
    assert "unsigned" in " ".join(tensorrt_objections(by_ort(graph, activation_type=ort.QuantType.QUInt8)))
    assert "operator-form" in tensorrt_objections(by_ort(graph, quant_format=ort.QuantFormat.QOperator))[0]


def test_a_thin_loss_has_no_culprit():
    torch.manual_seed(0)
    layers = [nn.Conv2d(n, 32, 1, bias=False) for n in (3, *[32] * 79)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    graph = export(nn.Sequential(*layers), FEEDS[0], ["y"], ExportSettings())
    (finding,) = blame(*arguments(graph, quantise(graph, FEEDS, "fp8"))).findings
    assert finding.layer is None and "no single layer is to blame" in finding.message
    assert min(finding.evidence["loss_weights_only"], finding.evidence["loss_rounding_only"]) > 0.05


def test_an_overflow_and_the_headroom_of_the_rest():
    graph = exported(gain=1000.0)
    found = blame(*arguments(graph, to_float_type(graph, "fp16")))
    (finding,) = found.findings
    assert (finding.layer, finding.cause) == ("/Mul_1", "fp16-overflow")
    assert finding.evidence["layers"] == ["/Mul_1", "/Abs"] and finding.evidence["loss_after"] < 0.01
    assert "headroom" in found.notes[0] and "/Mul " in found.notes[0]
    assert causes(graph, to_float_type(graph, "bf16")) == []


def test_an_operator_with_no_gradient_hides_nothing(graph):
    model = graph.copy_model()
    tanh = next(node for node in model.graph.node if node.op_type == "Tanh")
    tanh.CopyFrom(helper.make_node("Softsign", tanh.input, tanh.output, "softsign"))
    graph = Graph(model)
    found = blame(*arguments(graph, rescaled(quantise(graph, FEEDS), "/b/Conv", 0, 16)))
    assert found.findings[0].layer == max(found.impact, key=found.impact.get) == "/MaxPool"
    assert "softsign" in found.notes[0]


def test_a_culprit_that_the_shortlist_misses_is_found_by_bisection(graph, healthy, monkeypatch):
    monkeypatch.setattr(CulpritSearch, "_shortlist", lambda self: [])
    assert causes(graph, rescaled(healthy, "/c/Conv", 0, 1 / 16)) == [("/Tanh", "clipping")]


def test_a_scale_stretched_by_an_infinite_mask(graph, healthy):
    assert causes(graph, rescaled(healthy, "/c/Conv", 0, np.inf)) == [("/Tanh", "shared-scale")]
