"""Precision, layer and recipe from outputs alone, on the bundled detector and on a network of stored inputs."""

import struct

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from parity import api
from parity.diagnose.infer.explain import explain_outputs
from parity.diagnose.infer.network import Network
from parity.diagnose.infer.precision import infer_precision, rounding_scores
from parity.graph.model import Graph
from parity.graph.quantise import default_layers
from parity.graph.session import Session
from parity.io.calibration_cache import read_cache
from parity.models.job import Job
from parity.models.reference import Reference
from tests import engines

CONVS = ("c1", "c2", "c3", "c4", "c5")


def network(gain=1.0):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        net (float[1,3,32,32] x) => (float[1,24,32,32] y) <float[4] twice = {1, 1, 2, 2}> {
            [c1] a = Conv<pads=[1,1,1,1]>(x, w1, b1)
            [r1] b = Relu(a)
            [c2] c = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w2, b2)
            [r2] d = Relu(c)
            [c3] e = Conv<pads=[1,1,1,1]>(d, w3, b3)
            [r3] f = Relu(e)
            [up] g = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(f, , twice)
            [c4] h = Conv<pads=[1,1,1,1]>(g, w4, b4)
            [r4] i = Relu(h)
            [c5] y = Conv<pads=[1,1,1,1]>(i, w5, b5)
        }""")
    random = np.random.default_rng(0)
    for index, gains in enumerate((1, 1, gain, 1 / gain, 1), 1):
        weights = random.standard_t(4, (24, 24 if index > 1 else 3, 3, 3)) * random.uniform(0.02, 0.12, (24, 1, 1, 1))
        values = {f"w{index}": weights * gains, f"b{index}": random.normal(0, 0.3, 24)}
        model.graph.initializer.extend(numpy_helper.from_array(np.float32(v), name) for name, v in values.items())
    return model


def reference_in(folder, model):
    onnx.save(model, folder / "net.onnx")
    (folder / "inputs").mkdir()
    random = np.random.default_rng(1)
    for index in range(8):
        np.savez(folder / "inputs" / f"{index}.npz", x=random.standard_t(5, (1, 3, 32, 32)).astype(np.float32))
    return Reference(Job.of("custom", weights=folder / "net.onnx", images=folder / "inputs"))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return reference_in(tmp_path_factory.mktemp("net"), network())


def quantised(reference, graph=None, calibrator="minmax", precision="int8", **changed):
    graph = graph or reference.graph
    ranges = engines.ranges_of(graph, reference.calibration_feeds(), calibrator)
    return engines.in_int8(graph, ranges | {name: ranges[name] * by for name, by in changed.items()}, precision)


def observed(reference, engine):
    return engines.observe(reference, engine, reference.samples[:4])


def explained(reference, engine, precision=None, **files):
    return explain_outputs(reference, observed(reference, engine), "engine", precision, **files)


def rerun(engine):
    session = Session(engine, literal=True)
    return lambda _, feeds: session.run(engine.named(feeds))


def gains(weights):
    return weights * np.random.default_rng(2).uniform(0.7, 1.3, (len(weights), 1, 1, 1))


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8"])
def test_a_precision_is_told_by_the_rounding_of_the_weights(reference, precision):
    engine = (
        engines.in_half(reference.graph, "bf16") if precision == "bf16" else quantised(reference, precision=precision)
    )
    assert infer_precision(reference, observed(reference, engine)).precision == precision


@pytest.mark.parametrize("layer", CONVS)
@pytest.mark.parametrize("size", [0.003, 0.03])
def test_fp16_with_a_wrong_layer_is_not_taken_for_int8(reference, layer, size):
    def noisy(weights):
        return weights + size * weights.std() * np.random.default_rng(3).standard_normal(weights.shape)

    engine = engines.in_half(engines.with_constant(reference.graph, layer, 1, noisy))
    assert infer_precision(reference, observed(reference, engine), rerun(engine)) is None


@pytest.mark.parametrize("power", [0, 1, 9])
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_pull_on_the_size_of_the_weights_matches_no_rounding(reference, power, sign):
    """As a wrong gain or a clipped range makes one: on all weights alike, or on the largest."""
    emulated = Network(reference.graph)
    weights = {name: emulated.weight(name).clone() for name in CONVS}
    for weight in weights.values():
        weight.grad = sign * weight.sign() * (weight.abs() / weight.abs().amax((1, 2, 3), True)) ** power
    assert max(rounding_scores(emulated, weights).values()) < 4


def test_int8_with_float_weights_is_told_by_its_roughness(reference):
    engine = quantised(reference)
    for layer in default_layers(reference.graph):
        node = engine.by_name[layer.name]
        inputs = [node.input[0], layer.weight, node.input[2]]
        engine = engines.with_node(engine, layer.name, "Conv", inputs, **{a.name: a.ints for a in node.attribute})
    assert infer_precision(reference, observed(reference, engine)) is None
    assert infer_precision(reference, observed(reference, engine), rerun(engine)).precision == "int8"


FAULTS = {
    "gains": (lambda g: engines.with_constant(g, "c3", 1, gains), "c3", "weights", "BatchNorm"),
    "bias": (lambda g: engines.with_constant(g, "c2", 2, lambda b: 0 * b), "c2", "weights", "its bias is"),
    "flipped": (lambda g: engines.with_constant(g, "c4", 1, lambda w: w[..., ::-1, ::-1]), "c4", "weights", "flipped"),
    "leaky": (lambda g: engines.with_activation(g, "c2", "LeakyRelu", alpha=0.2), "r2", "activation", "slope 0.20"),
    "resize": (
        lambda g: engines.with_node(g, "up", "Resize", g.by_name["up"].input, mode="linear"),
        "up",
        "resize-mode",
        "linear",
    ),
    "clip": (lambda g: engines.with_clip(g, "c3", 1.0), "c3", "clipping", "d is clipped at"),
}


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_layer_is_named(reference, fault, precision):
    plant, layer, cause, words = FAULTS[fault]
    graph = plant(reference.graph)
    engine = engines.in_half(graph) if precision == "fp16" else quantised(reference, graph)
    (finding,) = explained(reference, engine, precision).findings
    assert (finding.layer, finding.cause, finding.inferred) == (layer, cause, True) and words in finding.message
    assert finding.evidence["explained"] > (0.9 if precision == "fp16" else 0.5)


def test_sound_int8_gets_no_finding(reference):
    told = explained(reference, quantised(reference))
    assert (told.precision, told.findings) == ("int8", []) and "no clipping by calibration" in told.notes[-1]


def test_faults_in_many_layers_name_none(reference):
    graph = reference.graph
    for seed, layer in enumerate(CONVS):
        noise = np.random.default_rng(seed).standard_normal
        graph = engines.with_constant(graph, layer, 1, lambda w, noise=noise: w + 0.1 * w.std() * noise(w.shape))
    assert not explained(reference, graph).findings


def test_weights_with_one_scale_are_a_recipe(reference):
    graph = reference.graph
    for layer in CONVS:
        graph = engines.with_constant(graph, layer, 1, lambda w: np.round(w / (step := abs(w).max() / 127)) * step)
    (finding,) = explained(reference, graph).findings
    assert (finding.layer, finding.cause, finding.evidence["recipe"]) == (None, "shared-scale", "one-scale")


def test_overflow_is_named_from_the_nan_that_it_leaves(tmp_path):
    reference = reference_in(tmp_path, network(gain=3e4))
    (finding,) = explained(reference, engines.in_half(reference.graph)).findings
    assert (finding.layer, finding.cause) == ("c3", "fp16-overflow")


def test_one_input_cannot_confirm_a_layer(reference):
    seen = observed(reference, FAULTS["gains"][0](reference.graph))[:1]
    told = explain_outputs(reference, seen, "engine")
    assert not told.findings and "2 inputs" in told.notes[0]


@pytest.mark.parametrize("in_file", [True, False])
def test_the_onnx_file_tells_a_wrong_file_from_a_wrong_build(reference, in_file):
    wrong = FAULTS["bias"][0](reference.graph)
    told = explained(reference, engines.in_half(wrong), graph=wrong if in_file else Graph(network()))
    assert told.findings[0].layer == "c2"
    assert ("the fault is in that file" if in_file else "the build adds the rest") in told.notes[0]


def test_a_cache_with_ranges_that_are_all_too_small_is_named(reference, tmp_path):
    ranges = {
        name: limit / 6 for name, limit in engines.ranges_of(reference.graph, reference.calibration_feeds()).items()
    }
    lines = [f"{name}: {struct.pack('>f', limit / 127).hex()}" for name, limit in ranges.items()]
    (tmp_path / "own.cache").write_text("\n".join(["TRT-8601-MinMaxCalibration", *lines]))
    told = explained(reference, engines.in_int8(reference.graph, ranges), cache=read_cache(tmp_path / "own.cache"))
    assert (told.precision, told.findings[0].cause) == ("int8", "clipping")
    assert told.findings[0].evidence["explained"] > 0.9


@pytest.fixture(scope="module")
def yolo(data):
    photos = data / "coco128/images/train2017"
    return Reference(
        Job.of("yolov8", weights=data / "models/yolov8n.pt", images=photos, imgsz=192, calibration_count=4)
    )


def test_entropy_calibration_of_yolov8n_is_named_with_what_min_max_would_bring_back(yolo):
    (finding,) = explained(yolo, quantised(yolo, calibrator="entropy"), "int8").findings
    assert (finding.layer, finding.cause, finding.evidence["recipe"]) == (None, "clipping", "entropy")
    assert finding.evidence["loss_after_fix"] < finding.evidence["loss"] / 2


def test_outputs_on_one_scale_are_named_and_no_layer(yolo):
    seen = observed(yolo, yolo.graph)
    for one in seen:
        one.outputs["output0"][:] = np.round(one.outputs["output0"] / 1.2) * 1.2
    told = explain_outputs(yolo, seen, "engine")
    assert (told.precision, told.findings[0].layer, told.findings[0].cause) == ("int8", None, "shared-scale")


def test_a_run_on_dumps_names_the_layer_of_yolov8n(yolo, tmp_path):
    layer = "/model.6/cv1/conv/Conv"
    engine = engines.in_half(engines.with_constant(yolo.graph, layer, 1, lambda weights: weights * 1.1))
    for seen in observed(yolo, engine):
        (folder := tmp_path / "dumps" / seen.sample.name).mkdir(parents=True)
        np.save(folder / "preprocess.npy", seen.feeds["preprocess"])
        np.save(folder / "engine.npy", seen.outputs["output0"])
    options = yolo.job.options | {"limit": 4, "calibration_count": None}
    results = api.run("yolov8", **options, dumps=tmp_path / "dumps", out=tmp_path / "out")
    (finding,) = results.findings
    assert (results.verdict, finding.layer, finding.module, finding.inferred) == (
        "fail",
        layer,
        "model.6.cv1.conv",
        True,
    )
    assert "weights are 1.1 times" in finding.message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x / 4, "0.25 times the reference's"),
        (lambda x: 1 / (1 + np.exp(-x)), "the sigmoid of the reference's"),
    ],
)
def test_scores_that_were_changed_after_the_network_name_no_layer(yolo, change, words):
    seen = observed(yolo, yolo.graph)
    for one in seen:
        one.outputs["output0"][:, 4:] = change(one.outputs["output0"][:, 4:])
    (finding,) = explain_outputs(yolo, seen, "engine", "fp16").findings
    assert finding.layer is None and f"rows from 4 to 83 of output0 is {words}" in finding.message


def test_rows_that_topk_sorts_are_followed(tmp_path):
    model = network()
    model.graph.node[-1].output[0] = "dense"
    model.graph.initializer.append(numpy_helper.from_array(np.int64([32]), "k"))
    model.graph.node.append(onnx.helper.make_node("TopK", ["dense", "k"], ["y", "order"], "sort"))
    reference = reference_in(tmp_path, model)
    wrong = engines.with_constant(reference.graph, "c3", 1, lambda weights: weights * 1.002)
    assert (
        "c3" in explained(reference, wrong, "fp32").findings[0].evidence["span"]
    )  # Past a ReLU, c2's gain is the same.
