"""Replay against ONNX Runtime on whole models, and its rounding, gradients and fallback."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from parity.core.case import ExportSettings
from parity.core.errors import ParityError
from parity.core.tensors import ShapeRange
from parity.demo import networks
from parity.graph.convert import emulate_rounding, to_float_type
from parity.graph.export import export
from parity.graph.lower import to_qdq
from parity.graph.model import Graph
from parity.graph.quantisers import without_activation_quantisers
from parity.graph.replay import Replay
from parity.graph.session import Session
from parity.models.job import Job
from parity.models.reference import Reference


def parse(text, opset=17, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return Graph(model)


def image(size):
    return np.random.default_rng(0).random((1, 3, size, size), np.float32)


def error(graph, feeds, replay=None):
    """The worst output's relative distance from ONNX Runtime's."""
    replay = replay or Replay(graph)
    pairs = zip(replay.run(feeds).values(), Session(graph, literal=True).run(feeds).values(), strict=True)
    errors = [np.linalg.norm(got.numpy() - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]
    assert not replay.fallbacks
    return max(errors)


class Bert(torch.nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 50}
        self.bert = BertModel(BertConfig(num_hidden_layers=1, **sizes))

    def forward(self, ids, mask):
        return self.bert(ids, mask).last_hidden_state


def build(name):
    import timm

    torch.manual_seed(0)
    if name == "bert":
        return Bert(), {"ids": np.arange(12)[None], "mask": (np.arange(12) < 9).astype(np.int64)[None]}
    if name == "yolo11":
        from ultralytics.nn.tasks import DetectionModel

        model = DetectionModel("yolo11n.yaml", verbose=False)
        model.model[-1].export, model.model[-1].format = True, "onnx"
        return model, {"x": image(64)}
    if name == "vit":
        return timm.models.VisionTransformer(32, 8, embed_dim=32, depth=1, num_heads=2), {"x": image(32)}
    model = timm.create_model("test_resnet") if name == "resnet" else networks.load(name)
    return model, {"x": image(64)}


@pytest.mark.parametrize(
    ("name", "exporter"),
    [
        *((name, "torchscript") for name in ("yolov5", "yolo11", "unet", "resnet", "vit", "bert")),
        *((name, "dynamo") for name in ("unet", "vit", "bert")),
    ],
)
def test_exported_architectures(name, exporter):
    module, feeds = build(name)
    graph = export(module.eval(), feeds, ["y"], ExportSettings(opset=18, exporter=exporter))
    assert error(graph, feeds) < 1e-5


def test_dynamic_shapes():
    ranges = {"x": ShapeRange((1, 3, 32, 32), (1, 3, 64, 64), (2, 3, 128, 128))}
    graph = export(networks.load("yolov8"), {"x": image(64)}, ["y"], ExportSettings(), ranges)
    replay = Replay(graph)
    assert max(error(graph, {"x": image(size)}, replay) for size in (32, 96)) < 1e-5


@pytest.mark.parametrize(
    ("family", "file"), [("yolov8", "yolov8n"), ("yolov8-seg", "yolov8n-seg"), ("yolov5", "yolov5n")]
)
def test_real_checkpoints(data, photos, family, file):
    reference = Reference(Job.of(family, weights=data / "models" / f"{file}.pt", images=photos, imgsz=320))
    assert error(reference.graph, reference.graph_feeds(reference.example)) < 1e-5


@pytest.mark.parametrize(
    ("file", "limit"), [("yolov5n_fp16", 1e-3), ("yolov8n_320_qdq", 0.1), ("yolov8n_640_dynint8", 0.05)]
)
def test_real_deployments(data, file, limit):
    """One flipped rounding spreads through an INT8 model, so the tight comparison is without activation quantisers."""
    graph = Graph.load(data / "deployed" / f"{file}.onnx")
    (spec,) = graph.inputs
    feeds = {spec.name: image(spec.shape[-1] or 640).astype(spec.dtype)}
    if graph.precision == "fp16":
        assert error(emulate_rounding(graph), {spec.name: feeds[spec.name].astype(np.float32)}, Replay(graph)) < limit
    else:
        assert error(graph, feeds, Replay(to_qdq(graph))) < limit
        assert error(without_activation_quantisers(graph), feeds) < 1e-5


SQUARE = "g (float[2] x) => (float[2] y) { s = Mul(x, x)\n y = Div(s, x) }"


@pytest.mark.parametrize("typed", [True, False])
def test_halves_round_and_overflow(typed):
    def run(precision):
        graph = parse(SQUARE)
        replay = Replay(to_float_type(graph, precision)) if typed else Replay(graph, rounding=precision)
        return replay.run({"x": np.float32([1 + 2**-9, 512])})["y"].tolist()

    assert run("fp16") == [1 + 2**-9, np.inf]
    assert run("bf16") == [1, 512]


def test_tf32_rounds_only_the_inputs_of_products():
    graph = parse("g (float[1,1] x) => (float[1,1] y, float[1,1] z) { y = MatMul(x, x)\n z = Add(x, x) }")
    outputs = Replay(graph, rounding="tf32").run({"x": np.float32([[1 + 2**-12]])})
    assert (outputs["y"].item(), outputs["z"].item()) == (1, 2 + 2**-11)


def test_gradients_pass_through_rounding():
    graph = parse(
        """g (float[2] x) => (float[2] y) {
        q = QuantizeLinear(x, s, z)\n d = DequantizeLinear(q, s, z)
        h = Cast<to=10>(d)\n f = Cast<to=1>(h)\n y = Mul(f, tiny) }""",
        s=np.float32(0.5),
        z=np.int8(3),
        tiny=np.float32(1e-12),
    )
    x = torch.tensor([0.3, 1.1], requires_grad=True)
    y = Replay(graph).run({"x": x})["y"]
    y.sum().backward()
    np.testing.assert_allclose(y.detach(), [0.5e-12, 1e-12], rtol=1e-6)
    np.testing.assert_allclose(x.grad, [1e-12, 1e-12], rtol=1e-6)


def test_control_flow_sequences_and_contrib_operators_fall_back():
    graph = parse(
        """g (float[4] x) => (float[4] y) {
        [gelu] a = com.microsoft.QuickGelu(x)
        total = ReduceSum<keepdims=0>(a)
        positive = Greater(total, zero)
        [if] b = If(positive) <then_branch = t () => (float[4] p) { p = Add(a, x) },
                               else_branch = e () => (float[4] n) { n = Neg(a) }>
        [loop] c = Loop(twice, yes, b) <body = l (int64 i, bool go, float[4] v) => (bool on, float[4] w) {
            on = Identity(go)\n w = Mul(v, x) }>
        [split] pieces = SplitToSequence(c)
        [join] y = ConcatFromSequence<axis=0>(pieces) }""",
        zero=np.float32(0),
        twice=np.int64(2),
        yes=np.True_,
    )
    replay = Replay(graph)
    for sign in (1, -1):
        feeds = {"x": sign * np.float32([1, 2, 3, 4])}
        np.testing.assert_allclose(replay.run(feeds)["y"], Session(graph).run(feeds)["y"], rtol=1e-5)
    assert replay.fallbacks == ["gelu", "if", "loop", "split", "join"]


def test_an_operator_that_nothing_has_is_named():
    graph = parse("g (float[2] x) => (float[2] y) { [plugin] y = com.microsoft.NoSuchThing(x) }")
    with pytest.raises(ParityError, match="cannot replay node plugin"):
        Replay(graph).run({"x": np.ones(2, np.float32)})


def test_visiting_swapping_and_restarting():
    graph, feeds = parse(SQUARE), {"x": np.float32([2, 3])}
    replay = Replay(graph)
    assert replay.run(feeds, lambda name, value: value * 2 if name == "s" else None)["y"].tolist() == [4, 6]
    assert Replay(graph, operators={"Mul": lambda node: torch.add}).run(feeds)["y"].tolist() == [2, 2]
    last = graph.nodes[-1].name
    plan = replay.plan([last])
    assert plan.needs == {"s", "x"} and len(plan.steps) == 1
    assert replay.execute(replay.plan(), replay.inputs(feeds)).keys() == {"y"}
    kept = replay.execute(replay.plan(keep=plan.needs), replay.inputs(feeds))
    assert replay.execute(plan, kept, patches={last: torch.sub})["y"].tolist() == [2, 6]


def test_a_node_that_falls_back_takes_scales_and_sequences_of_unknown_type():
    graph = parse(
        """g (float[1,1,2,2] x) => (float[1,1,2,2] y) {
        a = com.microsoft.QuickGelu(x)
        peak = ReduceMax<keepdims=0>(a)
        one = Div(peak, peak)
        scales = Mul(one, growth)
        [resize] b = Resize(a, , scales)
        rows = SplitToSequence<axis=2>(b)
        y = ConcatFromSequence<axis=2>(rows) }""",
        growth=np.float32([1, 1, 1.1, 1.1]),
    )
    feeds, replay = {"x": np.float32([[[[1, 2], [3, 4]]]])}, Replay(graph)
    np.testing.assert_allclose(replay.run(feeds)["y"], Session(graph).run(feeds)["y"], rtol=1e-5)
    assert "resize" in replay.fallbacks
