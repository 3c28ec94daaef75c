import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from parity.core import cache
from parity.core.errors import InputError
from parity.graph import storage
from parity.graph.convert import to_float_type, widen
from parity.graph.model import Graph, file_precision
from parity.graph.quantise import quantise
from parity.graph.replay import Replay
from parity.graph.session import Session

W = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
FEEDS = {"x": np.ones((1, 64), np.float32)}


def model(listed=False):
    def value(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"], "product"),
        helper.make_node("Add", ["a", "b"], ["y"], "sum"),
    ]
    stored = [numpy_helper.from_array(array, name) for name, array in {"w": W, "b": W[0], "unused": -W}.items()]
    inputs = [value("x", [1, 64])] + [value("w", [64, 64])] * listed
    graph = helper.make_graph(nodes, "g", inputs, [value("y", [1, 64])], stored, doc_string="kept")
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8, producer_name="me")


def test_a_model_comes_back_as_it_was():
    graph = Graph(model())
    assert graph.weights.keys() == {"w", "unused"}
    assert graph.outline.ByteSize() < 1000
    assert graph.model == model()


@pytest.mark.parametrize("literal", [False, True])
@pytest.mark.parametrize("listed", [False, True], ids=["plain", "weights listed as inputs"])
def test_sessions_read_the_weights(literal, listed):
    got = Session(Graph(model(listed)), literal=literal).run(FEEDS)["y"]
    np.testing.assert_allclose(got[0], W.sum(0) + W[0], atol=1e-4)


def test_rewrites_and_replay_share_the_weights():
    graph = Graph(model())
    assert quantise(graph, [FEEDS]).weights["w"] is graph.weights["w"]
    assert np.shares_memory(Replay(graph).constants["w"].numpy(), graph.weights["w"])
    with pytest.raises(ValueError, match="read-only"):
        graph.constant("w")[0] = 0


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_rewrite_leaves_its_source_alone(precision):
    graph = Graph(model())
    half = to_float_type(graph, precision)
    onnx.checker.check_model(half.model)
    assert np.array_equal(widen(half).constant("w"), half.constant("w").astype(np.float32))
    assert half.constant("w").itemsize == 2
    assert graph.model == model()


@pytest.mark.parametrize("large", [0, storage.LARGE_BYTES])
def test_the_digest_is_of_the_content_however_it_is_stored(large, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LARGE_BYTES", large)
    graph = Graph(model())
    storage.save_graph(graph, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").exists() == (not large)
    assert np.array_equal(numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0]), W)
    assert Graph.load(tmp_path / "m.onnx").digest == graph.digest
    assert cache.digest(graph.raw("w")) == cache.digest(W.tobytes())
    assert file_precision(tmp_path / "m.onnx") == "fp32"
    assert Graph(graph.draft(), graph.weights | {"w": W + 1}).digest != graph.digest


def test_weights_that_are_cut_short_are_refused(tmp_path):
    onnx.save(model(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "w.bin").write_bytes((tmp_path / "w.bin").read_bytes()[:20000])
    with pytest.raises(InputError, match="not a readable ONNX model"):
        Graph.load(tmp_path / "m.onnx")


def repeated(proto):
    proto.graph.initializer[0].CopyFrom(numpy_helper.from_array(-W, "w"))
    proto.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return proto.SerializeToString()


def sparse(proto, places=None):
    values = numpy_helper.from_array(W.ravel()[::-1], "w")
    places = numpy_helper.from_array(np.arange(W.size)[::-1] if places is None else places)
    del proto.graph.initializer[0]
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, W.shape))
    return proto.SerializeToString()


def sparse_by_coordinates(proto):
    return sparse(proto, np.argwhere(np.ones_like(W))[::-1])


def described_in_latin_1(proto):
    return proto.SerializeToString().replace(b"kept", b"caf\xe9")


@pytest.mark.parametrize("written", [repeated, sparse, sparse_by_coordinates, described_in_latin_1])
def test_an_odd_file_gives_the_plain_graph(written, tmp_path):
    (tmp_path / "m.onnx").write_bytes(written(model()))
    graph = Graph.load(tmp_path / "m.onnx")
    for got in (Session(graph).run(FEEDS), Session(graph, literal=True).run(FEEDS), Replay(graph).run(FEEDS)):
        np.testing.assert_allclose(got["y"][0], W.sum(0) + W[0], atol=1e-4)


@pytest.mark.parametrize("literal", [False, True])
@pytest.mark.parametrize("kind", [TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT16])
def test_narrow_weights_stay_out_of_the_outline_too(kind, literal):
    narrow = W.astype(helper.tensor_dtype_to_np_dtype(kind))
    text = "g (float[1, 64] x) => (float[1, 64] y) { wide = Cast<to = 1>(w) y = MatMul(x, wide) }"
    whole = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {text}')
    whole.graph.initializer.append(numpy_helper.from_array(narrow, "w"))
    graph = Graph(whole)
    assert graph.outline.ByteSize() < 1000
    for run in (Session(graph, literal=literal).run, Replay(graph).run):
        np.testing.assert_allclose(run(FEEDS)["y"][0], narrow.astype(np.float32).sum(0), atol=1e-4)
