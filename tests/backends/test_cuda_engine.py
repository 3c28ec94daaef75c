"""The convolution kernel, through whole graphs, against ONNX Runtime."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from parity.backends.cuda import CudaBackend, runtime
from parity.backends.cuda.engine import CudaEngine
from parity.core.case import Case
from parity.core.errors import UnsupportedError
from parity.graph.model import Graph
from tests.backends.cuda_emulator import machine  # noqa: F401

RNG = np.random.default_rng(0)
CASES = {
    "plain": ("Conv", (2, 5, 9, 11), (70, 5, 3, 3), {"pads": [1, 1, 1, 1]}),
    "uneven": ("Conv", (1, 3, 13, 12), (4, 3, 3, 2), {"pads": [2, 0, 1, 3], "strides": [2, 3], "dilations": [2, 1]}),
    "grouped": ("Conv", (2, 6, 7, 7), (9, 2, 3, 3), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    "one axis": ("Conv", (1, 3, 70), (4, 3, 5), {"pads": [2, 1], "strides": [2]}),
    "transposed": ("ConvTranspose", (2, 4, 5, 6), (4, 3, 2, 2), {"strides": [2, 2]}),
    "transposed groups": (
        "ConvTranspose",
        (1, 4, 5, 4),
        (4, 3, 3, 3),
        {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2], "group": 2, "dilations": [1, 2]},
    ),
}


def graph_of(nodes, shape, **constants):
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, s) for name, s in (("x", shape), ("y", None)))
    body = helper.make_graph(nodes, "test", [x], [y], stored)
    return Graph(helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=9))


def as_written(graph, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph.model.SerializeToString(), options).run(None, {"x": x})[0]


def check(graph, precisions):
    x = RNG.standard_normal(graph.inputs[0].shape, np.float32)
    engine, wanted = CudaEngine(graph), as_written(graph, x)
    np.testing.assert_allclose(engine.run({"x": x})["y"], wanted, atol=2e-6 * np.abs(wanted).max())
    assert {name: info.precision for name, info in engine.layer_info().items()} == precisions


def quantised(op, shape, codes, axis, options, *, dynamic=False, scale=0.02, zero=3):
    inner = (
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"])
        if dynamic
        else helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"])
    )
    nodes = [
        inner,
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["d"]),
        helper.make_node("DequantizeLinear", ["codes", "scales", "zeros"], ["w"], axis=axis),
        helper.make_node(op, ["d", "w"], ["y"], "conv", **options),
    ]
    count = codes.shape[axis]
    fixed = {} if dynamic else {"s": np.float32(scale), "z": np.array(zero, codes.dtype)}
    scales = np.linspace(1, 2, count, dtype=np.float32)
    return graph_of(nodes, shape, codes=codes, scales=scales, zeros=np.arange(count, dtype=codes.dtype), **fixed)


@pytest.mark.parametrize("name", CASES)
def test_fp32(name):
    op, shape, weights, options = CASES[name]
    filters = weights[0] if op == "Conv" else weights[1] * options.get("group", 1)
    w, b = RNG.standard_normal(weights, np.float32), RNG.standard_normal(filters, np.float32)
    check(
        graph_of([helper.make_node(op, ["x", "w", "b"], ["y"], "conv", **options)], shape, w=w, b=b), {"conv": "fp32"}
    )


@pytest.mark.parametrize(("dtype", "dynamic"), [(np.int8, False), (np.uint8, False), (np.int8, True)])
@pytest.mark.parametrize("name", CASES)
def test_int8(name, dtype, dynamic):
    op, shape, weights, options = CASES[name]
    codes = RNG.integers(0, 256, weights).astype(dtype)
    check(quantised(op, shape, codes, int(op != "Conv"), options, dynamic=dynamic), {"conv": "int8"})


def test_scales_along_the_summed_axis_run_in_float():
    check(quantised("Conv", (1, 3, 4, 4), RNG.integers(-99, 99, (2, 3, 1, 1), np.int8), 1, {}), {"conv": "fp32"})


def test_int8_sums_are_exact_where_float_sums_are_not():
    codes = np.repeat(np.int8([127, 1, -127]), [4001, 1, 4001]).reshape(1, -1, 1, 1)
    engine = CudaEngine(quantised("Conv", codes.shape, codes, 0, {}, scale=1, zero=0))
    assert engine.run({"x": np.full(codes.shape, 127, np.float32)})["y"].item() == 127


def test_three_axes_are_left_to_pytorch_and_said_to_be():
    w = RNG.standard_normal((2, 1, 2, 2, 2), np.float32)
    graph = graph_of([helper.make_node("Conv", ["x", "w"], ["y"])], (1, 1, 3, 3, 3), w=w)
    check(graph, {})
    assert CudaEngine(graph).notes[0].startswith("0 of 1")


def test_probed_tensors_stay_on_the_device():
    nodes = [helper.make_node("Conv", ["x", "w"], ["c"]), helper.make_node("Relu", ["c"], ["y"])]
    engine = CudaEngine(graph_of(nodes, (1, 1, 1, 2), w=np.full((1, 1, 1, 1), 2, np.float32)))
    seen = engine.probe(["c", "absent"])({"x": np.float32([[[[-1, 3]]]])})
    assert {name: tensor.flatten().tolist() for name, tensor in seen.items()} == {"y": [0, 6], "c": [-2, 6]}
    assert seen["c"].device.type == runtime.DEVICE


def test_other_precisions_are_unsupported():
    with pytest.raises(UnsupportedError, match="not fp16"):
        CudaBackend(Case(family="yolov8")).engine(SimpleNamespace(), "fp16")


@pytest.mark.parametrize(("factor", "precision"), [(1, "int8"), (2, "fp32")])
def test_weights_that_are_dequantised_with_another_scale_keep_that_fault(factor, precision):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["d"]),
        helper.make_node("QuantizeLinear", ["floats", "s", "z"], ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "back", "z"], ["w"]),
        helper.make_node("Conv", ["d", "w"], ["y"], "conv"),
    ]
    floats, scale = RNG.standard_normal((4, 3, 3, 3), np.float32), np.float32(1 / 32)
    check(graph_of(nodes, (1, 3, 6, 6), floats=floats, s=scale, back=scale * factor, z=np.int8(0)), {"conv": precision})
