import gc
import weakref

import numpy as np
import onnx
import pytest

from parity.graph import segments
from parity.graph.model import Graph
from parity.graph.replay import Replay
from parity.graph.segments import Segments, cut
from parity.graph.session import Session

BODIES = {
    "a skip connection": "a = Relu(x) b = Mul(a, w) c = Neg(b) d = Add(c, a) y = Sub(d, x)",
    "shapes and computed constants": """k = Add(w, w) a = Mul(x, k) s = Shape(a) b = Flatten<axis = 0>(a) c = Neg(b)
        d = Reshape(c, s) y = Mul(d, k)""",
    "a sequence": """a = Relu(x) q = SplitToSequence<axis = 1>(a) b = Neg(a) c = Neg(b)
        d = ConcatFromSequence<axis = 1>(q) y = Add(c, d)""",
    "a type NumPy lacks": "a = Relu(x) h = Cast<to = 16>(a) b = Neg(a) c = Cast<to = 1>(h) d = Add(b, c) y = Abs(d)",
    "a body that reads from outside": """a = Relu(x) b = Neg(a) c = Abs(b) t = Constant<value = bool {1}>()
        d = If(t) <then_branch = g () => (float[n, 4] u) { u = Add(a, x) },
                   else_branch = h () => (float[n, 4] v) { v = Neg(c) }>
        y = Add(d, c)""",
    "a scan, which needs its inputs' ranks": """a = Relu(x) b = Neg(a)
        c = Scan(b) <num_scan_inputs = 1, body = g (float[] u) => (float[] v) { v = Abs(u) }>
        d = Neg(c) y = Abs(d)""",
    "sizes from an earlier part": """s = Shape(x) a = Relu(x) b = Neg(a) k = Constant<value = int64[2] {-1, 4}>()
        f = Reshape(b, k) c = Resize(f, , , s) d = Neg(c) y = Abs(d)""",
    "a rank that varies": "a = Relu(x) b = Squeeze(a) c = Neg(b) d = Add(c, a) y = Abs(d)",
    "a dead end": "a = Relu(x) b = Neg(a) y = Abs(b) c = Neg(x) d = Neg(c)",
}
FEEDS = {"x": np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)}
NAMES = ["a", "b", "c", "d"]


def graph_of(body):
    header = '<ir_version: 9, opset_import: ["": 18]> g (float[n, 4] x) => (float[n, 4] y) <float[4] w = {1, 2, 3, 4}>'
    return Graph(onnx.parser.parse_model(f"{header} {{ {body} }}"))


@pytest.mark.parametrize("elements", [1, 20])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_parts_give_what_the_whole_graph_gives(body, elements, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_ELEMENTS", elements)
    graph = graph_of(body)
    run = Segments(graph, NAMES)
    for feeds in (FEEDS, {"x": FEEDS["x"][:1]}):
        whole, parts = Session(graph.exposing(NAMES), literal=True).run(feeds), list(run(feeds))
        assert len(parts) > 1
        assert sorted(name for part in parts for name in part) == sorted(whole)
        assert all(np.array_equal(tensor, whole[name]) for part in parts for name, tensor in part.items())


def test_a_small_graph_is_not_cut():
    assert len(cut(graph_of(BODIES["a skip connection"]), {*NAMES, "y"}, {"x": (3, 4)})) == 1


@pytest.mark.parametrize("runtime", ["onnxruntime", "replay"])
def test_a_tensor_is_let_go_once_nothing_needs_it(runtime, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_ELEMENTS", 1)
    graph = graph_of("a = Relu(x) b = Neg(a) c = Abs(b) d = Neg(c) y = Abs(d)")
    run = Segments(graph, NAMES)(FEEDS) if runtime == "onnxruntime" else Replay(graph).stream(FEEDS, set(NAMES))
    first = weakref.ref(next(part["a"] for part in run if "a" in part))
    assert first() is not None
    assert next(part for part in run if "d" in part)
    gc.collect()
    assert first() is None
