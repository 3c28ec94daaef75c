"""Real engines, built with no GPU by TensorRT-RTX."""

import json
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from parity import api
from parity.backends.tensorrt import BACKEND, build, layers, library
from parity.backends.tensorrt.engine import BuiltEngine
from parity.backends.tensorrt.files import EngineFile
from parity.backends.tensorrt.runner import LoadError
from parity.core.case import PRECISIONS, Case, PreprocessSettings, TensorRTSettings
from parity.core.errors import InputError, UnsupportedError
from parity.core.tensors import ShapeRange
from parity.execute.plan import plan_targets
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.graph.quantise import quantise
from parity.graph.session import Session
from parity.models.artifact import built_from
from parity.models.job import Job
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead
from tests.edits import change_weights

pytestmark = pytest.mark.skipif(library.installed() is None, reason="needs TensorRT or TensorRT-RTX")

FEEDS = {"x": np.random.default_rng(0).random((1, 32, 16, 16), np.float32)}


def network(batch="1", last="Relu"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        net (float[{batch},32,16,16] x) => (float[{batch},32,16,16] y) {{
            [first] a = Conv<pads=[1,1,1,1]>(x, w)
            [act] b = Relu(a)
            [second] c = Conv<pads=[1,1,1,1]>(b, v)
            [end] y = {last}(c)
        }}""")
    rng = np.random.default_rng(1)
    model.graph.initializer.extend(
        numpy_helper.from_array(rng.normal(0, 0.1, (32, 32, 3, 3)).astype(np.float32), name) for name in "wv"
    )
    return Graph(model)


def at(precision):
    if precision in ("int8", "fp8"):
        return quantise(network(), [FEEDS], precision)
    return to_float_type(network(), precision) if precision in ("fp16", "bf16") else network()


def logged_layers(recipe):
    """Without a GPU there is no inspector, but the builder logs the same entries."""
    with library.listening() as log:
        recipe.build()
    table = [message for message in log.messages if message.startswith("Layers:")][-1]
    entries = []
    for line in table.rstrip("\n").split("\nName: ")[1:]:
        inputs, outputs = re.sub(r"Constants: .*?(?=Outputs)", "", line).split("Outputs: ")
        entries.append(
            {
                "Name": line.split(",")[0],
                "LayerType": re.search(r"LayerType: (\w+)", line)[1],
                "Inputs": [{"Datatype": kind} for kind in re.findall(r"Datatype: (\w+)", inputs)],
                "Outputs": [{"Name": name} for name in re.findall(r"Name: ([^,]+), Dim", outputs)],
                "Metadata": line.split("Metadata: ")[1],
            }
        )
    return layers.read_layers(json.dumps({"Layers": entries}))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def plan():
    return build.Recipe(network()).build()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_builds_layers_that_run_at_it(precision):
    if build.gpu() and precision == "int8":
        pytest.skip("whether fused INT8 builds depends on the card")
    found = logged_layers(build.Recipe(at(precision), precision))
    assert layers.by_node(found)["second"].precision == precision.replace("tf32", "fp32")
    assert layers.narrowest(found) == precision.replace("tf32", "fp32")


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_tf32_is_on_only_when_asked_for(precision):
    library.logger()
    from polygraphy.backend.trt import network_from_onnx_bytes

    builder, parsed, _parser = network_from_onnx_bytes(network().model.SerializeToString())
    with library.quiet():
        config = build.Recipe(network(), precision)._config()(builder, parsed)
    assert config.get_flag(library.load().BuilderFlag.TF32) == (precision == "tf32")


def test_fused_layers_map_to_nodes_and_to_the_tensor_that_leaves_them():
    found = logged_layers(build.Recipe(network()))
    info = layers.by_node(found)
    assert info["first"].fused == info["act"].fused != info["second"].fused
    stored = {name for names in layers.stored_tensors(found, network()).values() for name in names}
    assert stored == {"b"}


def test_metadata_names_survive_brackets_and_suffixes():
    entry = {"Name": "n", "Metadata": "[ONNX Layer: a[0]/Conv]__gemm_from_conv1x1\x1f[ONNX Layer: b[1]]"}
    assert layers.read_layers(json.dumps({"Layers": [entry]}))[0].nodes == ("a[0]/Conv", "b[1]")


@pytest.mark.parametrize(("later", "paired"), [(1, {"y"}), (3, {"b", "y"})])
def test_a_rescaled_internal_tensor_is_not_paired_but_a_faulty_one_is(later, paired):
    from parity.backends.tensorrt.probes import pair_heard
    from parity.graph.replay import Replay

    written = {}
    Replay(network()).run(FEEDS, written.__setitem__)
    heard = {"inner": written["b"] * 3, "y": written["y"] * later, "either": written["a"]}
    stored = {"inner": ["b"], "y": ["y"], "either": ["a", "c"]}
    assert pair_heard(network(), stored, heard, written).keys() == paired


def test_an_engine_without_detail_has_layers_of_unknown_precision():
    found = layers.read_layers('{"Layers": ["first + act", "second"]}')
    assert len(found) == 2 and layers.by_node(found) == {} and layers.narrowest(found) is None


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_folding_the_weights_keeps_the_values_and_builds(precision):
    graph = at(precision)
    folded = build.fold_weights(graph)
    assert [node.input[0] for node in folded.nodes if node.op_type == "QuantizeLinear"] == ["x", "b"]
    before, after = (Session(each, literal=True).run(FEEDS)["y"] for each in (graph, folded))
    np.testing.assert_array_equal(before, after)
    assert build.Recipe(folded, precision).build()


@pytest.mark.parametrize("settings", [PreprocessSettings(), PreprocessSettings(antialias=True, sampling="cubic")])
def test_every_stage_builds(settings):
    case = Case(family="yolov8", preprocess=settings)
    stages = DetectionPipeline(case, (64, 96), DecodedHead(((1, 9, 126),))).stages
    for name in ["preprocess"] if settings.antialias else stages:
        assert BACKEND(case).stage_recipe(stages[name]).plan()[1:4] == b"trt"


def test_a_dynamic_input_needs_a_profile():
    recipe = build.Recipe(network("N"))
    with pytest.raises(InputError, match=r"x is dynamic.*\[shapes\]"):
        recipe.build()
    shapes = ShapeRange((1, 32, 16, 16), (2, 32, 16, 16), (4, 32, 16, 16))
    assert replace(recipe, ranges={"x": shapes}).build()
    assert shapes.excludes((3, 32, 16, 16)) is None
    assert "outside its profile" in shapes.excludes((5, 32, 16, 16))


def test_a_graph_that_does_not_parse_is_refused_in_one_quiet_line(capfd):
    with pytest.raises(UnsupportedError, match=r"cannot build.*(Mystery|[Pp]lugin)") as raised:
        build.Recipe(network(last="Mystery")).build()
    assert "\n" not in str(raised.value)
    assert capfd.readouterr() == ("", "")


def test_the_cache_is_keyed_by_graph_settings_version_and_gpu(monkeypatch):
    recipe = build.Recipe(network())
    first = recipe.plan()
    with library.listening() as log:
        assert build.Recipe(network()).plan() == first
    assert not log.messages
    keys = [recipe.key, replace(recipe, graph=network(last="Tanh")).key, replace(recipe, precision="tf32").key]
    keys += [replace(recipe, settings=TensorRTSettings(workspace_mb=64)).key, replace(recipe, exposed=("a",)).key]
    monkeypatch.setattr(build, "gpu", lambda: "another card")
    keys.append(recipe.key)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    keys.append(recipe.key)
    monkeypatch.setattr(library, "product", lambda: "another version")
    assert len({*keys, recipe.key}) == 8


def test_workspace_and_timing_cache_reach_the_builder(tmp_path):
    settings = TensorRTSettings(workspace_mb=48, timing_cache=str(tmp_path / "timing.bin"))
    recipe = build.Recipe(network(), settings=settings)
    assert recipe.build() and recipe.build()
    from polygraphy.backend.trt import network_from_onnx_bytes

    builder, parsed, _parser = network_from_onnx_bytes(network().model.SerializeToString())
    with library.quiet():
        config = recipe._config()(builder, parsed)
    assert config.get_memory_pool_limit(library.load().MemoryPoolType.WORKSPACE) == 48 << 20


def test_a_plugin_that_does_not_load_is_named(tmp_path):
    settings = TensorRTSettings(plugins=(str(tmp_path / "libmine.so"),))
    with pytest.raises(InputError, match=r"libmine\.so: not a loadable plugin"):
        build.Recipe(network(), settings=settings).plan()


def test_builder_flags_are_refused_where_the_version_lacks_them():
    if build.has_builder_flags():
        pytest.skip("this version has them")
    backend = BACKEND(Case(family="yolov8", tensorrt=TensorRTSettings(builder_flags=True)))
    with pytest.raises(UnsupportedError, match="no builder flag"):
        backend.recipe(SimpleNamespace(), "fp16")


@pytest.mark.parametrize("metadata", [{}, {"imgsz": [16, 16], "names": {"0": "café"}}])
def test_a_file_is_read_with_or_without_ultralytics_prefix(tmp_path, plan, metadata):
    text = json.dumps(metadata).encode()
    (tmp_path / "a.engine").write_bytes((len(text).to_bytes(4, "little") + text if metadata else b"") + plan)
    file = EngineFile.read(tmp_path / "a.engine")
    assert (file.plan, file.metadata, file.built_by) == (plan, metadata, library.product())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: b"", "not a TensorRT engine"),
        (lambda plan: b"\x05\0\0\0{oops" + plan, "not a TensorRT engine"),
        (lambda plan: network().model.SerializeToString(), "goes with --onnx"),
        (lambda plan: plan[:5000], "corrupt: it holds 5,000 of"),
    ],
)
def test_a_bad_file_is_named(tmp_path, plan, change, message):
    (tmp_path / "a.engine").write_bytes(change(plan))
    with pytest.raises(InputError, match=rf"a\.engine: .*{message}"):
        EngineFile.read(tmp_path / "a.engine")


def test_a_file_from_another_version_says_so(tmp_path, plan):
    (tmp_path / "a.engine").write_bytes(b"ftrt" + plan[4:24] + bytes([10, 3, 0, 26]) + plan[28:])
    with pytest.raises(InputError, match=rf"built by TensorRT 10\.3\.0\.26 and this is {library.product()}"):
        BACKEND(Case(family="yolov8")).engine(SimpleNamespace(native_file=tmp_path / "a.engine"), "fp32")


def test_a_refusal_to_load_comes_whole_from_a_child_process():
    error = pickle.loads(pickle.dumps(LoadError("TensorRT cannot load the engine: why", "why")))
    assert (str(error), error.reason) == ("TensorRT cannot load the engine: why", "why")


def test_outputs_on_the_device_come_in_the_graphs_order():
    engine = object.__new__(BuiltEngine)
    engine.graph = SimpleNamespace(outputs=[SimpleNamespace(name="first"), SimpleNamespace(name="second")])
    engine.runner = MagicMock(return_value={"second": np.ones(1), "first": np.zeros(1)})
    assert list(engine.run_on_device({})) == list(engine.run({})) == ["first", "second"]


def test_the_legacy_calibrator_clips_at_parity_s_percentile(monkeypatch):
    """No TensorRT with calibrators is needed: this holds what Polygraphy is asked for."""
    library.load()
    monkeypatch.setattr("polygraphy.backend.trt.Calibrator", lambda batches, **asked: asked)
    older = SimpleNamespace(NetworkDefinitionCreationFlag=None, IInt8LegacyCalibrator="legacy")
    monkeypatch.setattr(library, "load", lambda: older)
    asked = build.Recipe(network(), "int8", calibration=[{}], calibrator="percentile")._flags()["calibrator"]
    assert asked == {"BaseClass": "legacy", "quantile": pytest.approx(0.9999), "regression_cutoff": 1}


@pytest.mark.parametrize(
    ("entry", "precision"),
    [
        ({"Weights": {"Type": "Int8", "Count": 9}}, "int8"),
        ({"TacticName": "sm80_xmma_fprop_implicit_gemm_i8i8_i8i32_f32"}, "int8"),
        ({"TacticName": "sm80_xmma_fprop_implicit_gemm_f16f16_f16f16_f16"}, "fp16"),
        ({}, None),
    ],
)
def test_a_dynamic_engine_tells_its_precision_by_weights_and_kernels(entry, precision):
    unknown = [{"Name": "x", "Format/Datatype": "N/A due to dynamic shapes"}]
    constant = {
        "Name": "grid",
        "LayerType": "Constant",
        "Outputs": [{"Name": "g", "Format/Datatype": "Row major FP32"}],
    }
    listed = [constant, {"Name": "conv", "LayerType": "CaskConvolution", "Inputs": unknown, **entry}]
    assert layers.narrowest(layers.read_layers(json.dumps({"Layers": listed}))) == precision


def test_what_old_parsers_append_to_a_nodes_name_is_left_out():
    metadata = "[ONNX Layer: /m/Conv | /x/net.py(3): forward [a]\n]\x1f[ONNX Layer: /m/Relu | Local Function: f]"
    (layer,) = layers.read_layers(json.dumps({"Layers": [{"Name": "fused", "Metadata": metadata}]}))
    assert layer.nodes == ("/m/Conv", "/m/Relu")


def test_builds_on_several_threads_hear_only_their_own_errors(capfd):
    def reason(last):
        try:
            return bool(build.Recipe(network(last=last)).build())
        except UnsupportedError as error:
            return str(error)

    with ThreadPoolExecutor(3) as threads:
        first, sound, second = threads.map(reason, ["NoSuchOne", "Relu", "NoSuchTwo"])
    assert sound is True and "NoSuchTwo" not in first and "NoSuchOne" not in second
    with library.quiet():
        os.write(2, b"Internal Error\n")
    os.write(2, b"after\n")
    assert capfd.readouterr().err == "after\n"


def test_an_engine_takes_its_onnx_file_and_cache_beside_it(tmp_path, plan):
    (tmp_path / "own.engine").write_bytes(plan)
    (tmp_path / "own.cache").write_text("TRT-8601-EntropyCalibration2\nx: 3c010a14\n")
    onnx.save(network().model, tmp_path / "own.onnx")
    job = Job.of(
        "custom", engine=tmp_path / "own.engine", onnx=tmp_path / "own.onnx", calibration=tmp_path / "own.cache"
    )
    assert job.artifact.format == "tensorrt" and [plan.name for plan in plan_targets(job)] == ["tensorrt-int8"]
    graph, cache = built_from(job.case)
    assert "second" in graph.by_name and cache.calibrator == "entropy"
    with pytest.raises(InputError, match="no such file"):
        assert Job.of("custom", engine=tmp_path / "own.engine", onnx=tmp_path / "missing.onnx").artifact


@pytest.mark.parametrize("wrong", [False, True])
def test_a_file_that_tensorrt_rejects_is_still_diagnosed_and_never_passes(tmp_path, monkeypatch, wrong):
    monkeypatch.setattr(BACKEND, "missing", lambda _: None)
    onnx.save(network().model, tmp_path / "float.onnx")
    np.savez(tmp_path / "input.npz", **FEEDS)
    model = network().copy_model()
    model.graph.node[-1].output[0] = "last"
    model.graph.node.append(onnx.helper.make_node("Gelu", ["x"], ["unused"], domain="com.microsoft"))
    model.graph.node.append(onnx.helper.make_node("Sub", ["unused", "unused"], ["zero"]))
    model.graph.node.append(onnx.helper.make_node("QuickGelu", ["zero"], ["none"], domain="com.microsoft"))
    model.graph.node.append(onnx.helper.make_node("Add", ["last", "none"], ["y"]))
    model.opset_import.add(domain="com.microsoft", version=1)
    model = change_weights(model, model.graph.node[2], lambda weights: weights * (1.5 if wrong else 1))
    onnx.save(model, tmp_path / "own.onnx")
    files = {"weights": tmp_path / "float.onnx", "onnx": tmp_path / "own.onnx", "images": tmp_path / "input.npz"}
    results = api.run("custom", **files, backend="tensorrt", out=tmp_path / "out")
    assert results.verdict == ("fail" if wrong else "error") and "cannot build" in results.targets[0].reason
    assert [(finding.layer, finding.emulated) for finding in results.findings[:1]] == [("second", True)] * wrong
