"""ONNX files as other tools write them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from parity import api
from parity.core.errors import InputError
from parity.graph import storage
from tests.edits import change_weights, convolutions, saved


@pytest.fixture
def check(reference, tmp_path):
    weights = saved(reference.graph.model, tmp_path, "reference.onnx")
    options = {"weights": weights, "images": reference.samples[0].path, "out": tmp_path / "out"}
    return lambda file=None, **more: api.run(onnx=file, **options | more)


def prepend(model, element_type, shape, *nodes):
    """`nodes` turn a new input, `raw`, into the old one."""
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("raw", element_type, shape))
    for node in reversed(nodes):
        model.graph.node.insert(0, node)


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


def test_external_data(model, check, tmp_path):
    onnx.save(model, tmp_path / "模型 1.ONNX", "protobuf", save_as_external_data=True, location="weights.bin")
    assert check(tmp_path / "模型 1.ONNX").verdict == "pass"
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(InputError, match=r"weights\.bin"):
        check(tmp_path / "模型 1.ONNX")


def test_the_path_that_models_past_2_gb_take(check, monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "LARGE_BYTES", 0)
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))
    assert [target.status for target in check(backend="onnxruntime").targets] == ["pass"] * 3
    assert list(tmp_path.glob("cache/*/calibrated-*/model.onnx.data"))


def test_a_uint8_input_with_channels_last(model, check, tmp_path):
    cast = helper.make_node("Cast", ["raw"], ["wide"], to=TensorProto.FLOAT)
    turn = helper.make_node("Transpose", ["wide"], ["planes"], perm=[0, 3, 1, 2])
    scale = helper.make_node("Div", ["planes", "levels"], ["images"])
    prepend(model, TensorProto.UINT8, [1, 256, 256, 3], cast, turn, constant("levels", np.float32(255)), scale)
    assert check(saved(model, tmp_path)).verdict == "pass"


def test_an_fp16_input(model, check, tmp_path):
    cast = helper.make_node("Cast", ["raw"], ["images"], to=TensorProto.FLOAT)
    prepend(model, TensorProto.FLOAT16, [1, 3, 256, 256], cast)
    assert check(saved(model, tmp_path)).verdict == "pass"


@pytest.mark.parametrize("name", ["", "same"])
def test_unnamed_and_duplicate_nodes_are_still_told_apart(model, check, tmp_path, name):
    for node in model.graph.node:
        node.name = name
    wrong = convolutions(model)[6]
    results = check(saved(change_weights(model, wrong, lambda weights: weights * 1.02), tmp_path))
    assert results.findings[0].layer == f"{name or 'Conv'}#{list(model.graph.node).index(wrong)}"


@pytest.mark.parametrize("op", ["If", "Loop"])
def test_control_flow(model, check, tmp_path, op):
    def value(name, element_type=TensorProto.FLOAT, shape=(1, 3, 256, 256)):
        return helper.make_tensor_value_info(name, element_type, shape)

    if op == "If":
        branch = helper.make_graph([helper.make_node("Abs", ["raw"], ["same"])], "branch", [], [value("same")])
        node = helper.make_node("If", ["yes"], ["images"], then_branch=branch, else_branch=branch)
    else:
        steps = [helper.make_node("Identity", ["go"], ["again"]), helper.make_node("Abs", ["x"], ["y"])]
        inputs = [value("i", TensorProto.INT64, ()), value("go", TensorProto.BOOL, ()), value("x")]
        body = helper.make_graph(steps, "body", inputs, [value("again", TensorProto.BOOL, ()), value("y")])
        node = helper.make_node("Loop", ["twice", "yes", "raw"], ["images"], body=body)
    prepend(model, TensorProto.FLOAT, [1, 3, 256, 256], constant("yes", True), constant("twice", 2), node)
    assert check(saved(model, tmp_path)).verdict == "pass"
    assert check(weights=saved(model, tmp_path), backend="onnxruntime").verdict == "pass"


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_file_is_refused(model, check, tmp_path, kept):
    whole = model.SerializeToString()
    (tmp_path / "cut.onnx").write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(InputError, match=r"cut\.onnx: not a readable ONNX model"):
        check(tmp_path / "cut.onnx")
