"""Each form that ONNX Runtime's quantiser writes, lowered to Q/DQ and stripped of its activation quantisers."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization as ort
from torch import nn

from parity.core.case import ExportSettings
from parity.diagnose.blame.weights import weight_sites
from parity.graph.export import export
from parity.graph.lower import to_qdq
from parity.graph.model import Graph
from parity.graph.pairing import pair_graphs
from parity.graph.quantisers import quantisers, without_activation_quantisers
from parity.graph.replay import Replay
from parity.graph.session import Session

FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        self.mix, self.last = nn.Linear(16, 16), nn.Linear(16, 12)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.first(x).relu(), 2)
        left, right = nn.functional.relu6(self.left(x) * 30), nn.functional.leaky_relu(self.right(x))
        x = nn.functional.avg_pool2d(torch.cat([left + x, right * right.sigmoid()], 1), 2)
        rows = self.mix(x.flatten(2).transpose(1, 2)).softmax(-1)
        return rows, self.last(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("lower") / "float.onnx"
    onnx.save(export(Net().eval(), FEEDS, ["rows", "logits"], ExportSettings()).model, path)
    return path


def quantised(source, form):
    class Reader(ort.CalibrationDataReader):
        feeds = iter([FEEDS])

        def get_next(self):
            return next(self.feeds, None)

    path = source.with_name(f"{form}.onnx")
    # A reduced range keeps the kernels of CPUs without VNNI from saturating.
    options = {"reduce_range": True, "per_channel": "channel" in form}
    if form.startswith("dynamic"):
        ort.quantize_dynamic(source, path, weight_type=ort.QuantType.QUInt8, **options)
    else:
        layout = ort.QuantFormat.QDQ if form == "qdq" else ort.QuantFormat.QOperator
        ort.quantize_static(source, path, Reader(), layout, activation_type=ort.QuantType.QUInt8, **options)
    if form.endswith("fused"):
        session = onnxruntime.SessionOptions()
        session.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        session.optimized_model_filepath = str(source.with_name("fused.onnx"))
        onnxruntime.InferenceSession(path, session)
        path = source.with_name("fused.onnx")
    return Graph.load(path)


def distance(got, wanted):
    return max(np.linalg.norm(np.asarray(got[name]) - value) / np.linalg.norm(value) for name, value in wanted.items())


@pytest.mark.parametrize("form", ["operators", "operators-channel", "dynamic", "dynamic-fused"])
def test_lowering_keeps_arithmetic_and_names(source, form):
    graph = quantised(source, form)
    lowered = to_qdq(graph)
    assert {node.op_type for node in lowered.nodes if node.domain} <= {"QuickGelu"}
    weighted = {node.name for node in lowered.nodes if node.op_type in ("Conv", "Gemm", "MatMul")}
    assert len(weighted) == 5 and weighted <= graph.by_name.keys()
    replay, wanted = Replay(lowered), Session(graph, literal=True).run(FEEDS)
    assert distance(replay.run(FEEDS), wanted) < 0.01 and len(replay.fallbacks) == form.endswith("fused")
    assert distance(Session(lowered, literal=True).run(FEEDS), wanted) < 0.01


@pytest.mark.parametrize("form", ["qdq", "operators", "dynamic"])
def test_stripping_gives_the_float_model_back_with_its_relus(source, form):
    reference = Graph.load(source)
    stripped = without_activation_quantisers(quantised(source, form))
    assert not [quantiser for quantiser in quantisers(stripped) if quantiser.activation]
    assert distance(Session(stripped).run(FEEDS), Session(reference).run(FEEDS)) < 0.03


def test_nothing_to_do_gives_the_same_graph(source):
    graph, qdq = Graph.load(source), quantised(source, "qdq")
    assert to_qdq(qdq) is qdq and without_activation_quantisers(graph) is graph


def test_a_quantised_embedding_is_known_for_the_reference_s(tmp_path):
    torch.manual_seed(0)
    feeds = {"ids": np.array([[3, 1, 40]])}
    reference = export(nn.Sequential(nn.Embedding(64, 32), nn.Tanh()).eval(), feeds, ["y"], ExportSettings())
    ort.quantize_dynamic(reference.copy_model(), tmp_path / "int8.onnx")
    graph = Graph.load(tmp_path / "int8.onnx")
    lowered = to_qdq(graph)
    assert np.array_equal(Session(lowered).run(feeds)["y"], Session(graph).run(feeds)["y"])
    pairs = pair_graphs(reference, lowered, lambda: ({}, {}))
    assert [(pair.op, pair.proven) for pair in pairs] == [("Gather", True), ("Tanh", True)]


def test_blame_can_undo_a_table_of_positions(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (int64[n] ids) => (float[n, 32] y) <int64 a = {0}, int64 b = {1}> {
        n = Size(ids) places = Range(a, n, b) [words] w = Gather(first, ids) [positions] p = Gather(second, places)
        y = Add(w, p) }"""
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name in ("first", "second"):
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((64, 32), np.float32), name))
    reference = Graph(model)
    ort.quantize_dynamic(reference.copy_model(), tmp_path / "int8.onnx")
    graph = to_qdq(Graph.load(tmp_path / "int8.onnx"))
    sites, unpaired = weight_sites(graph, Replay(graph), reference)
    assert ([site.layer for site in sites], unpaired) == (["words", "positions"], [])
