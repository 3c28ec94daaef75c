"""TensorRT on a GPU, with real YOLOv8n."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from parity import api
from parity.backends.tensorrt import BACKEND, build, library
from parity.backends.tensorrt.engine import BuiltEngine
from parity.core.case import PRECISIONS, Case
from parity.core.errors import InputError, UnsupportedError
from parity.core.tensors import ShapeRange, to_numpy
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.models.job import Job
from parity.models.reference import Reference
from parity.models.source import ModelSource
from tests.backends.test_tensorrt_build import FEEDS, at, network

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(library.installed() is None, reason="needs TensorRT")]

PLANTED = "/model.6/cv1/conv/Conv"
SHAPES = {"min": [1, 320, 320], "opt": [1, 640, 640], "max": [4, 640, 704]}


@pytest.fixture
def options(data, photos, tmp_path):
    return {"weights": data / "models" / "yolov8n.pt", "images": photos, "limit": 4, "out": tmp_path / "out"}


@pytest.fixture
def reference(options):
    return Reference(Job.of("yolov8", **options))


def told(results):
    targets = [(t.name, t.reason, t.notes, [stage.summary for stage in t.stages]) for t in results.targets]
    return f"{results.reason} {results.findings} {targets}"


def with_wrong_layer(graph):
    model = graph.copy_model()
    weights = next(tensor for tensor in model.graph.initializer if tensor.name == graph.by_name[PLANTED].input[1])
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) * np.float32(1.1), weights.name))
    return Graph(model)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_precision_passes_with_its_layers_mapped(options, precision):
    results = api.run("yolov8", backend="tensorrt", precision=precision, calibration_count=8, **options)
    print(told(results))
    (target,) = results.targets
    if precision == "fp8" and library.is_rtx() and build.gpu().endswith("sm90"):
        # TensorRT-RTX does not support Hopper, and its FP8 convolutions are wrong there. The first must be named.
        assert results.findings[0].layer == "/model.0/conv/Conv"
    else:
        assert results.verdict == "pass"
    convolutions = [layer for layer in target.layers if layer.op == "Conv"]
    assert len(convolutions) == 64 and all(layer.fused for layer in convolutions)
    assert convolutions[1].module.startswith("model.1")
    folded = any("folded weights" in note for note in target.notes)
    ran = [layer.precision for layer in convolutions]
    assert max(set(ran), key=ran.count) in (("fp32", "tf32") if folded or "32" in precision else (precision,))


def test_the_first_fp8_layer_is_right_when_it_multiplies_in_float(reference):
    """The same quantisers and values as the FP8 graph, so a fault of that one lies in its FP8 convolution."""
    from parity.backends.tensorrt.probes import MarkedProbe
    from parity.graph.replay import Replay

    graph, feeds, right = reference.converted("fp8"), reference.graph_feeds(reference.example), {}
    name = graph.by_name["/model.0/conv/Conv"].output[0]
    Replay(graph, "cuda").run(feeds, right.__setitem__)
    got = MarkedProbe(build.Recipe(build.fold_weights(graph), "fp8"), [name])(feeds)[name]
    assert (got - right[name]).norm() < 0.01 * right[name].norm()


@pytest.mark.parametrize("probe", ["auto", "fused"])
def test_a_planted_wrong_layer_is_named(options, reference, tmp_path, probe):
    onnx.save(with_wrong_layer(reference.graph).model, tmp_path / "wrong.onnx")
    results = api.run("yolov8", backend="tensorrt", onnx=tmp_path / "wrong.onnx", tensorrt={"probe": probe}, **options)
    print(told(results))
    assert [(finding.layer, finding.cause) for finding in results.findings] == [(PLANTED, "weights")]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_fused_tensors_are_read_without_moving_the_output(options, precision):
    if not build.has_debug_tensors():
        pytest.skip("this version cannot")
    results = api.layers("yolov8", backend="tensorrt", precision=precision, tensorrt={"probe": "fused"}, **options)
    (target,) = results.targets
    print(target.coverage.compared, told(results))
    assert results.verdict == "pass" and not target.coverage.probing_moved_output
    assert 50 <= target.coverage.compared < target.coverage.tensors
    assert max(layer.isolated.relative_error for layer in target.layers) < (0.5 if precision == "int8" else 0.01)


def test_probed_tensors_stay_on_the_gpu(reference):
    engine = BACKEND(reference.case).engine(ModelSource(reference), "fp32")
    names = [name for name in engine.graph.producer if name in engine.graph.activations]
    seen = engine.probe(names)(reference.graph_feeds(reference.example))
    assert seen.keys() >= set(names) and all(tensor.is_cuda for tensor in seen.values())


def test_dynamic_shapes_pass(options):
    results = api.run("yolov8", backend="tensorrt", precision="fp16", shapes=SHAPES, **options)
    print(told(results))
    assert results.verdict == "pass" and any("also run at" in note for note in results.targets[0].notes)


def test_a_graph_frozen_at_export_is_named(options, reference, tmp_path):
    import onnxruntime as ort

    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(tmp_path / "frozen.onnx")  # Folding makes every shape a constant.
    ort.InferenceSession(reference.graph.model.SerializeToString(), settings, ["CPUExecutionProvider"])
    model = onnx.load(tmp_path / "frozen.onnx")
    del model.graph.value_info[:]
    for value, axes in ((model.graph.input[0], (0, 2, 3)), (model.graph.output[0], (0, 2))):
        for axis in axes:
            value.type.tensor_type.shape.dim[axis].dim_param = f"{value.name}{axis}"
    onnx.save(model, tmp_path / "frozen.onnx")
    results = api.run("yolov8", backend="tensorrt", onnx=tmp_path / "frozen.onnx", shapes=SHAPES, **options)
    print(told(results))
    assert results.findings[0].cause == "frozen-shape" and results.findings[0].layer


@pytest.mark.parametrize("wrong", [False, True])
def test_the_users_own_engine_file(options, reference, tmp_path, wrong):
    graph = with_wrong_layer(reference.graph) if wrong else reference.converted("fp16")
    prefix = json.dumps({"imgsz": [640, 640], "args": {"half": not wrong}}).encode()
    plan = build.Recipe(graph, graph.precision).plan()
    (tmp_path / "own.engine").write_bytes(len(prefix).to_bytes(4, "little") + prefix + plan)
    results = api.run("yolov8", engine=tmp_path / "own.engine", **options)
    print(told(results))
    assert (results.verdict, results.targets[0].precision) == (("fail", "fp32") if wrong else ("pass", "fp16"))
    assert [(finding.layer, finding.inferred) for finding in results.findings] == [(PLANTED, True)] * wrong
    layer = next(layer for layer in results.targets[0].layers if layer.name == PLANTED)
    assert (layer.module, layer.precision) == ("model.6.cv1.conv", graph.precision) and layer.fused


def small(batch):
    text = f'<ir_version: 9, opset_import: ["": 17]> g (float[{batch},4] x) => (float[{batch},4] y) {{ y = Neg(x) }}'
    return Graph(onnx.parser.parse_model(text))


def test_a_shape_outside_the_profile_is_a_clear_error():
    from parity.backends.tensorrt.runner import Runner

    runner = Runner(build.Recipe(small("N"), ranges={"x": ShapeRange((1, 4), (2, 4), (3, 4))}).plan())
    with pytest.raises(InputError, match=r"\[5, 4\] is outside its profile, \[1, 4\] to \[3, 4\]"):
        runner({"x": np.ones((5, 4), np.float32)})
    np.testing.assert_array_equal(to_numpy(runner({"x": np.ones((3, 4), np.float32)})["y"]), -np.ones((3, 4)))


def load(plan, folder):
    (folder / "own.engine").write_bytes(plan)
    return BACKEND(Case(family="yolov8")).engine(SimpleNamespace(native_file=folder / "own.engine"), "fp32")


def test_a_corrupt_engine_says_so(tmp_path):
    plan = build.Recipe(small(1)).build()
    with pytest.raises(InputError, match="corrupt"):
        load(plan[:64] + bytes(len(plan) - 64), tmp_path)


def test_an_engine_for_another_gpu_says_so_and_one_for_this_gpu_does_not(tmp_path, monkeypatch):
    if not library.is_rtx() or build.gpu().endswith(("sm120", "sm121")):
        pytest.skip("only TensorRT-RTX builds for other cards")
    assert not load(build.Recipe(small(1)).build(), tmp_path).notes
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

    monkeypatch.setattr(build.Recipe, "_config", lambda _: CreateConfigRTX())  # For every card that it lists.
    assert not load(build.Recipe(small(1)).build(), tmp_path).notes
    monkeypatch.setattr(build.Recipe, "_config", lambda _: CreateConfigRTX(compute_capabilities=[(12, 0)]))
    try:
        said = " ".join(load(build.Recipe(small(1)).build(), tmp_path).notes)
    except InputError as error:
        said = str(error)
    assert "built for another GPU" in said or (not said and not build.gpu_is_listed())


def test_tensors_that_do_not_build_together_are_read_in_groups(monkeypatch):
    from parity.backends.tensorrt.probes import MarkedProbe

    body = "{ a = Neg(x)  b = Exp(a)  c = Sqrt(b)  y = Tanh(c) }"
    graph = Graph(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g (float[4] x) => (float[4] y) {body}')
    )
    plan = build.Recipe.plan

    def choosy(recipe):
        if "b" in recipe.exposed:
            raise UnsupportedError("not with b")
        return plan(recipe)

    monkeypatch.setattr(build.Recipe, "plan", choosy)
    seen = MarkedProbe(build.Recipe(graph), ["a", "b", "c"])({"x": np.ones(4, np.float32)})
    assert seen.keys() == {"a", "c", "y"}
    np.testing.assert_allclose(to_numpy(seen["c"]), np.exp(-0.5), rtol=1e-5)


def test_a_dynamic_engine_file_tells_its_precision(tmp_path):
    graph = to_float_type(network("N"), "fp16")
    ranges = {"x": ShapeRange(*((batch, 32, 16, 16) for batch in (1, 2, 4)))}
    engine = load(build.Recipe(graph, "fp16", ranges).build(), tmp_path)
    assert (engine.precision, engine.precision_stated) == ("fp16", True)
    assert engine.run(FEEDS)["y"].shape == (1, 32, 16, 16)


def test_engines_are_built_on_some_threads_while_others_run_one_in_silence(capfd):
    running = BuiltEngine(build.Recipe(network()))
    right = running.run(FEEDS)["y"]

    def work(index):
        if index < 2:
            return BuiltEngine(build.Recipe(at(("int8", "fp16")[index]), ("int8", "fp16")[index], cached=False)).run(
                FEEDS
            )["y"]
        return [running.run({"x": FEEDS["x"] * index})["y"] / index for _ in range(50)][-1]

    with ThreadPoolExecutor(4) as threads:
        for result in threads.map(work, range(4)):
            assert np.linalg.norm(result - right) < 0.05 * np.linalg.norm(right)
    assert not any(capfd.readouterr())


def test_repeated_builds_are_compared(tmp_path):
    onnx.save(network().model, tmp_path / "net.onnx")
    np.savez(tmp_path / "input.npz", **FEEDS)
    files = {"weights": tmp_path / "net.onnx", "images": tmp_path / "input.npz", "out": tmp_path / "out"}
    found = api.rebuild("custom", precision="fp16", times=2, **files)
    print(found)
    assert not found.unstable and all(0 < one.error < 0.01 and one.tactics for one in found.builds)
