import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, parser

from parity.core.tensors import first
from parity.graph.convert import emulate_rounding, to_float_type, widen
from parity.graph.model import Graph
from parity.graph.session import Session

LEVELS = list(ort.GraphOptimizationLevel.__members__.values())
THERE_AND_BACK = "g (float[1] x) => (float[1] y) <float k = {1000.0}> { [up] a = Mul(x, k) [down] y = Div(a, k) }"
AWKWARD = {
    "resize scales": """g (float[1,1,2,2] x) => (float[1,1,?,?] y) <float[4] s = {1, 1, 2.0, 2.0}>
        { a = Sigmoid(x) y = Resize(a, , s) }""",
    "arithmetic on shapes": """g (float[1,1,2,2] x) => (float[1,1,2,2] y) <float big = {1e6}>
        { s = Size(x) f = Cast<to=1>(s) m = Mul(f, big) d = Div(m, big) y = Mul(x, d) }""",
    "a mask of the lowest float": """g (float[1,1,2,2] x) => (float[1,1,2,2] y)
        <float[2] m = {0, 1}, float low = {-3.4e38}> { a = Mul(x, m) b = Mul(a, low) c = Exp(b) y = Add(c, x) }""",
    "an output that is read again": """g (float[1,1,2,2] x) => (float[1,1,2,2] y, float[1,1,2,2] z)
        { z = Exp(x) y = Add(z, x) }""",
    "casts": """g (float[1,1,2,2] x) => (float[1,1,2,2] y) <float h = {0.5}>
        { b = Greater(x, h) f = Cast<to=1>(b) e = Exp(x) w = Cast<to=1>(e) y = Add(f, w) }""",
    "if": """g (float[1,1,2,2] x) => (float[1,1,2,2] y) <float z = {0}> {
        a = Exp(x) m = ReduceMax<keepdims=0>(a) c = Greater(m, z)
        r = If(c) <then_branch = t () => (float[1,1,2,2] p) { p = Add(a, x) },
                   else_branch = e () => (float[1,1,2,2] q) { q = Neg(a) }>
        y = Tanh(r) }""",
    "loop": """g (float[1,1,2,2] x) => (float[1,1,2,2] y) <int64 n = {3}> {
        a = Exp(x)
        y = Loop(n, , a) <body = b (int64 i, bool go, float[1,1,2,2] v) => (bool on, float[1,1,2,2] w)
            { on = Identity(go) w = Add(v, a) }> }""",
}


def graph_of(text, opset=13):
    return Graph(parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}'))


def run_at(level, graph, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    return ort.InferenceSession(graph.model.SerializeToString(), options).run(None, feeds)[0]


@pytest.mark.parametrize("level", LEVELS, ids=str)
def test_emulation_overflows_and_rounds_at_every_optimisation_level(level):
    graph, feeds = graph_of(THERE_AND_BACK), {"x": np.float32([301.3])}
    assert np.isinf(run_at(level, emulate_rounding(to_float_type(graph, "fp16")), feeds))
    assert run_at(level, emulate_rounding(to_float_type(graph, "bf16")), feeds) == 302


def test_kept_nodes_do_not_overflow():
    half = to_float_type(graph_of(THERE_AND_BACK), "fp16", keep=["up", "down"])
    assert first(Session(emulate_rounding(half)).run({"x": np.float32([300])})) == 300


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", AWKWARD)
def test_conversion_is_valid_keeps_names_and_stays_close(name, precision):
    graph = graph_of(AWKWARD[name])
    half = to_float_type(graph, precision)
    emulated = emulate_rounding(half)
    onnx.checker.check_model(half.model, full_check=True)
    assert half.precision == precision
    assert {spec.dtype for spec in (*half.inputs, *half.outputs)} == {"float32"}
    assert graph.by_name.keys() <= half.by_name.keys() and graph.activations <= emulated.activations
    feeds = {"x": np.float32([0.1, 0.3, 0.7, 0.9]).reshape(1, 1, 2, 2)}
    right, got = (first(Session(g).run(feeds)) for g in (graph, emulated))
    assert not np.array_equal(right, got)
    np.testing.assert_allclose(got, right, rtol=2e-3 if precision == "fp16" else 2e-2)


def test_emulation_reaches_into_a_branch():
    graph = graph_of("""g (float16[1] x, bool c) => (float16[1] y) {
        y = If(c) <then_branch = t () => (float16[1] p) { s = Mul(x, x) p = Div(s, x) },
                   else_branch = e () => (float16[1] q) { q = Neg(x) }> }""")
    assert np.isinf(first(Session(emulate_rounding(graph)).run({"x": np.float32([300]), "c": np.array(True)})))


def test_a_float_graph_is_left_alone():
    graph = graph_of(THERE_AND_BACK)
    assert emulate_rounding(graph) is graph and widen(graph) is graph
    assert widen(to_float_type(graph, "fp16")).element_type("a") == TensorProto.FLOAT


def test_a_real_fp16_export_overflows_only_in_emulation(data):
    graph = Graph.load(data / "deployed" / "yolov5n_fp16.onnx")
    image = np.random.default_rng(0).random((1, 3, 640, 640), np.float32)
    emulated = Session(emulate_rounding(graph))
    assert np.isfinite(first(emulated.run({"images": image}))).all()
    assert not np.isfinite(first(emulated.run({"images": image * 30000}))).all()
