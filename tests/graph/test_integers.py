"""Each runtime's form of INT8, on a small network with one of each kind of layer."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from parity.backends.onnxruntime import OnnxRuntimeEngine
from parity.diagnose.judge import AS_WRITTEN
from parity.diagnose.repair.cost import note_run_in_float
from parity.diagnose.repair.equalise import equalise
from parity.diagnose.repair.observe import Observed, Tails, observe
from parity.diagnose.repair.ranges import choose_ranges
from parity.diagnose.repair.rounding import corrected, learned, nearest
from parity.graph.integers import Grid, grids, to_integers
from parity.graph.model import Graph
from parity.graph.placement import FORMS, ONNX_RUNTIME, SAFE_WEIGHT, useful_range
from parity.graph.quantise import weighted_layers
from parity.graph.session import Session

SAME = {"pads": [1, 1, 1, 1]}


@pytest.fixture(scope="module")
def graph():
    random = np.random.default_rng(0)
    shapes = {"w0": (8, 3, 3, 3), "b0": (8,), "w1": (8, 1, 3, 3), "w2": (8, 8, 3, 3), "b2": (8,), "w3": (4, 16, 1, 1)}
    shapes |= {"w4": (5, 16), "b4": (5,), "w5": (5, 3)}
    arrays = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    arrays["w2"][0] *= 1e-12  # A dead channel, whose bias does not fit int32 at its own scale.
    arrays |= {"zero": np.float32(0), "six": np.float32(6)}
    steps = [
        ("Conv", "x w0 b0", "stem", SAME),
        ("Sigmoid", "stem", "gate", {}),
        ("Mul", "stem gate", "silu", {}),
        ("Conv", "silu w1", "depthwise", SAME | {"group": 8}),
        ("Clip", "depthwise zero six", "relu6", {}),
        ("Conv", "relu6 w2 b2", "branch", SAME),
        ("Add", "branch silu", "sum", {}),
        ("Relu", "sum", "relu", {}),
        ("Concat", "relu silu", "joined", {"axis": 1}),
        ("MaxPool", "joined", "pooled", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("Conv", "pooled w3", "map", {}),
        ("GlobalAveragePool", "pooled", "mean", {}),
        ("Flatten", "mean", "flat", {}),
        ("Gemm", "flat w4 b4", "dense", {"transB": 1}),
        ("MatMul", "dense w5", "logits", {}),
    ]
    return network(steps, {"x": [1, 3, 24, 24], "map": [1, 4, 12, 12], "logits": [1, 3]}, arrays)


def network(steps, sizes, arrays):
    nodes = [helper.make_node(op, inputs.split(), [name], name, **settings) for op, inputs, name, settings in steps]
    x, *outputs = (helper.make_tensor_value_info(name, TensorProto.FLOAT, size) for name, size in sizes.items())
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    body = helper.make_graph(nodes, "small", [x], outputs, constants)
    return Graph(helper.make_model(body, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]))


def pictures(seed, count):
    """Smooth, so that neighbouring inputs are alike, as in a photo."""
    coarse = np.random.default_rng(seed).random((count, 1, 3, 6, 6), np.float32)
    return [{"x": one.repeat(4, 2).repeat(4, 3)} for one in coarse]


@pytest.fixture(scope="module")
def seen(graph):
    return observe(graph, graph.activations, weighted_layers(graph), pictures(0, 16))


def quantised(graph, seen, form, kept=(), limit=None, learn=True, correct=True):
    layers, weights = [layer for layer in weighted_layers(graph) if layer.name not in kept], {}
    ranges = choose_ranges(graph, seen, form, 1e9)
    steps, limit = grids(graph, layers, ranges, form), limit or form.weight_limit
    for layer in layers:
        inputs = seen.inputs[layer.name]
        rounded = learned(layer, limit, inputs, correct) if learn else nearest(layer, limit)
        weights[layer.name] = corrected(layer, rounded, inputs, steps[layer.activation]) if correct else rounded
    return to_integers(graph, layers, ranges, weights, form)


def error(graph, other, output="map", **options):
    sessions = Session(graph), Session(other, **options)
    expected, actual = (np.array([session.run(one)[output] for one in pictures(1, 8)]) for session in sessions)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("backend", FORMS)
def test_each_form_computes_the_same_with_weights_stored_as_integers(graph, seen, backend):
    model = quantised(graph, seen, FORMS[backend])
    assert model.outputs == graph.outputs and set(graph.by_name) <= set(model.by_name)
    assert max(error(graph, model, output, entries=AS_WRITTEN) for output in ("map", "logits")) < 0.04
    stored = [model.constant(name) for name, tensor in model.initializers.items() if len(tensor.dims) > 1]
    assert {array.dtype.name for array in stored} == {"int8"}
    assert max(np.abs(array).max() for array in stored) == (127 if backend == "tensorrt" else SAFE_WEIGHT)
    zero_points = [model.constant(node.input[2]) for node in model.nodes if node.op_type == "QuantizeLinear"]
    assert {one.dtype.name for one in zero_points} == {"int8" if backend == "tensorrt" else "uint8"}


@pytest.mark.parametrize("kept", [(), ("stem",), ("branch",), ("depthwise", "map", "dense")])
def test_onnx_runtime_fuses_every_layer_that_is_not_kept_in_float(graph, seen, kept):
    model = quantised(graph, seen, ONNX_RUNTIME, kept)
    layers = OnnxRuntimeEngine(model, "int8").layer_info()
    assert {x.name for x in weighted_layers(graph) if layers[x.name].precision != "int8"} == set(kept)
    assert error(graph, model) < 0.04


def test_a_form_that_the_runtime_runs_in_float_gets_a_note(graph, seen):
    own, other = (
        OnnxRuntimeEngine(quantised(graph, seen, FORMS[name]), "int8") for name in ("onnxruntime", "tensorrt")
    )
    assert note_run_in_float(own) == []
    assert "of its 6 quantised layers in float" in note_run_in_float(other)[0]


def test_learned_rounding_and_bias_correction_each_lower_the_error(graph, seen):
    plain, with_bias, both = (
        error(graph, quantised(graph, seen, ONNX_RUNTIME, limit=7, learn=learn, correct=correct))
        for learn, correct in ((False, False), (False, True), (True, True))
    )
    assert both < 0.85 * with_bias < 0.85**2 * plain


@pytest.mark.parametrize(
    ("activation", "backend", "changed"),
    [("Relu", "onnxruntime", 2), ("LeakyRelu", "openvino", 2), ("Elu", "onnxruntime", 0)],
)
def test_outlier_channels_move_into_the_weights_where_that_is_free(activation, backend, changed):
    random, loud = np.random.default_rng(0), np.float32([30, 1, 1, 1, 1, 1, 1, 1])
    first, depthwise, last = (
        random.normal(size=s).astype(np.float32) for s in ((8, 3, 1, 1), (8, 1, 3, 3), (4, 8, 1, 1))
    )
    arrays = {"a": np.abs(first) * loud[:, None, None, None], "b": np.abs(depthwise), "c": last / loud[:, None, None]}
    steps = [
        ("Conv", "x a", "one", {}),
        (activation, "one", "two", {}),
        ("Conv", "two b", "three", SAME | {"group": 8}),
    ]
    steps += [(activation, "three", "four", {}), ("Conv", "four c", "map", {})]
    graph, form = network(steps, {"x": [1, 3, 24, 24], "map": [1, 4, 24, 24]}, arrays), FORMS[backend]
    equal, count = equalise(graph, weighted_layers(graph), pictures(0, 4))
    assert count == changed and error(graph, equal) < 1e-5
    before, after = (
        error(graph, quantised(one, observe(one, one.activations, weighted_layers(one), pictures(0, 16)), form))
        for one in (graph, equal)
    )
    assert after < 0.6 * before if changed else after == before


def test_a_rare_peak_is_clipped_unless_clipping_is_feared(graph):
    tails, values = Tails(), np.random.default_rng(0).random(1 << 22, np.float32)
    values[:3] = 4, np.inf, np.nan
    tails.add(values)
    bold, careful = (choose_ranges(graph, Observed({"map": tails}, {}), ONNX_RUNTIME, x)["map"] for x in (1, 1e9))
    assert 1 <= bold[1] < 2 and careful == (0, 4)


def test_logits_get_room_for_scores_that_calibration_never_saw():
    steps = [("Conv", "x a", "logits", {}), ("Flatten", "logits", "flat", {}), ("Sigmoid", "flat", "map", {})]
    graph = network(steps, {"x": [1, 3, 24, 24], "map": [1, 576]}, {"a": np.full((1, 3, 1, 1), -0.3, np.float32)})
    seen = observe(graph, ["logits"], [], pictures(0, 2))
    assert choose_ranges(graph, seen, ONNX_RUNTIME, 30) == {"logits": (-10, 10)}


def test_no_codes_are_spent_on_what_an_activation_function_ignores(graph):
    assert [useful_range(graph, name)[0] for name in ("stem", "sum", "silu", "map")] == [-8, 0, -np.inf, -np.inf]


@pytest.mark.parametrize(("low", "high"), [(-0.28, 200), (-0.28, 5), (0, 6), (-30, 0), (-30, 0.01), (0, 0)])
def test_a_grid_holds_zero_and_both_ends(low, high):
    grid = Grid.over(low, high, symmetric=False)
    ends = np.array([low, 0, high], np.float32)
    assert grid.scale > 0
    np.testing.assert_allclose(grid.rounded(ends), ends, atol=float(grid.scale))
