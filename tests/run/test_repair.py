"""Repair on the bundled detector, at a small size and on few scenes."""

import json
import re
import shlex

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import helper, numpy_helper
from typer.testing import CliRunner

from parity import api
from parity.backends.onnxruntime import OnnxRuntimeEngine
from parity.cli.main import app
from parity.commands.repair.check import summary
from parity.commands.repair.images import split
from parity.commands.repair.runtime import RepairRuntime
from parity.commands.repair.setup import RepairSetup
from parity.core.errors import InputError
from parity.core.repair import Verification
from parity.core.tensors import first
from parity.diagnose.repair.recipes import recipes
from parity.diagnose.repair.restore import float_versions
from parity.execute.plan import TargetPlan
from parity.graph import storage
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.graph.ort_defaults import quantise_with_defaults
from parity.graph.placement import TENSORRT
from parity.graph.quantisers import quantiser_behind
from parity.graph.session import Session
from parity.io.samples import Samples
from parity.models.job import Job
from parity.models.reference import Reference
from tests.edits import insert_after

SMALL = {"limit": 8, "calibration_count": 4, "imgsz": 192}


@pytest.fixture(scope="module")
def reference():
    return Reference(Job.of("yolov8", **SMALL))


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    out = tmp_path_factory.mktemp("repair")
    return api.repair("yolov8", ort_defaults=True, max_drop=0.015, out=out, **SMALL), out


def float_convolutions(graph):
    return {n.name for n in graph.nodes if n.op_type == "Conv" and not quantiser_behind(graph, n.input[1])}


def test_default_int8_is_blamed_and_repaired(story, reference):
    results, out = story
    repair = results.repair
    assert (results.verdict, results.findings) == ("pass", [])
    assert repair.before.drop > 0.3 and repair.after.drop <= 0.015 and repair.share > 0.85
    last_concat = [node.name for node in reference.graph.nodes if node.op_type == "Concat"][-1]
    assert (repair.culprits[0].layer, repair.culprits[0].cause) == (last_concat, "shared-scale")
    shares = [trial.share for trial in repair.curve]
    assert shares == sorted(shares, reverse=True) and repair.share in shares and repair.share_measured
    assert float_convolutions(Graph.load(out / "repaired.onnx")) == {layer.name for layer in repair.float_layers}
    assert api.load_results(out).repair == repair


def test_a_model_too_large_for_protobuf_is_written_with_its_weights_beside_it(reference, monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "LARGE_BYTES", 0)
    api.repair("yolov8", precision="fp16", out=tmp_path, **SMALL | {"limit": 2, "calibration_count": 1})
    assert (tmp_path / "repaired.onnx.data").stat().st_size > (tmp_path / "repaired.onnx").stat().st_size
    assert Graph.load(tmp_path / "repaired.onnx").precision == "fp16"
    assert Graph.load(tmp_path / "float.onnx").initializers.keys() == reference.graph.initializers.keys()


def test_the_study_shows_that_entropy_clips(story):
    rows = {(row.calibrator, row.images): row for row in story[0].study.rows}
    assert set(rows) == {(name, count) for name in ("minmax", "entropy", "percentile") for count in (1, 4)}
    assert rows["entropy", 4].coverage < rows["percentile", 4].coverage < rows["minmax", 4].coverage == 1
    assert rows["entropy", 4].drop > rows["minmax", 4].drop and rows["minmax", 1].coverage < 1


def run_in_float(graph):
    """The convolutions that ONNX Runtime does not fuse into an integer kernel."""
    layers = OnnxRuntimeEngine(graph, "int8").layer_info()
    return {node.name for node in graph.nodes if node.op_type == "Conv" and layers[node.name].precision != "int8"}


def test_the_repaired_model_runs_in_integers_and_is_small(story):
    repair, path = story[0].repair, story[1] / "repaired.onnx"
    assert run_in_float(Graph.load(path)) == {layer.name for layer in repair.float_layers}
    assert repair.after.megabytes == pytest.approx(path.stat().st_size / 1e6, abs=0.02)
    assert repair.after.megabytes < repair.float_megabytes / 2
    assert min(repair.float_latency_ms, repair.before.latency_ms, repair.curve[0].latency_ms) > 0
    assert story[0].targets[0].latency_ms == repair.after.latency_ms


def test_a_repair_that_gains_no_speed_says_so_first(story):
    repair = story[0].repair
    slow, quick = (summary(replace(repair, float_latency_ms=repair.after.latency_ms * gain)) for gain in (0.8, 2))
    assert slow.startswith("No faster than float")
    assert quick.startswith("Within the goal") and "2.0 times as fast as float" in quick


def test_a_repair_for_tensorrt_is_written_in_its_form_with_or_without_a_gpu(story, monkeypatch, tmp_path):
    monkeypatch.setattr("parity.backends.tensorrt.TensorRTBackend.missing", lambda backend: "there is no GPU")
    results = api.repair("yolov8", backend="tensorrt", max_drop=0.05, out=tmp_path, **SMALL | {"limit": 2})
    repair, (target,) = results.repair, results.targets
    assert (results.verdict, target.backend, target.emulated, repair.share_measured) == (
        "pass",
        "tensorrt",
        True,
        False,
    )
    assert "verified in emulation" in repair.summary and repair.after.latency_ms is None
    assert shlex.split(repair.build_command)[1:3] == [f"--onnx={tmp_path / 'repaired.onnx'}", "--stronglyTyped"]
    trt = pytest.importorskip("tensorrt_rtx_bindings")
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    for path, accepted in ((tmp_path / "repaired.onnx", True), (story[1] / "original.onnx", False)):
        network = builder.create_network(0)
        assert trt.OnnxParser(network, logger).parse(path.read_bytes()) == accepted


def test_a_repair_for_openvino_runs_in_integers_there(tmp_path):
    pytest.importorskip("openvino")
    repair = api.repair("yolov8", backend="openvino", max_drop=0.05, out=tmp_path, **SMALL | {"limit": 2}).repair
    assert (repair.met, repair.runtime, repair.share_measured) == (True, "OpenVINO", True) and repair.share > 0.99
    assert json.loads((tmp_path / "keep_float.nncf.json").read_text())["names"] == [repair.float_layers[0].name]


@pytest.mark.parametrize(
    ("precision", "tools"),
    [("fp16", "modelopt onnxruntime trtexec"), ("bf16", "modelopt trtexec"), ("fp8", "modelopt")],
)
def test_a_tool_that_cannot_make_the_precision_gets_no_list(reference, precision, tools):
    files = recipes(reference.graph, ["a"], precision, TENSORRT)
    assert sorted(name.split(".")[1] for name in files) == tools.split()
    assert precision in json.loads(files["keep_float.modelopt.json"][1]).values()


def test_the_repaired_model_passes_a_run(story, reference, tmp_path):
    case = {"weights": story[1] / "float.onnx", "images": reference.samples[0].path.parent, "limit": 4}
    results = api.run("yolov8", onnx=story[1] / "repaired.onnx", out=tmp_path, calibration_count=4, **case)
    assert results.verdict == "pass"


def test_each_tool_is_given_the_same_layers(story, reference):
    results, out = story
    kept, graph = {layer.name for layer in results.repair.float_layers}, Graph.load(out / "float.onnx")
    options = json.loads((out / "keep_float.onnxruntime.json").read_text())
    theirs = quantise_with_defaults(graph, reference.calibration_feeds()[:1], **options)
    assert kept and float_convolutions(theirs) == run_in_float(theirs) == kept
    patterns = json.loads((out / "keep_float.modelopt.json").read_text())["nodes_to_exclude"]
    assert {name for name in graph.by_name if any(re.match(pattern, name) for pattern in patterns)} == kept
    flags = dict(flag.partition("=")[::2] for flag in shlex.split((out / "keep_float.trtexec.txt").read_text()))
    assert set(flags["--layerPrecisions"].split(",")) == {f"{name}:fp16" for name in kept}


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_the_float_model_is_recovered_from_a_quantised_file(reference, form):
    from onnxruntime.quantization import QuantFormat, QuantType

    feeds = reference.calibration_feeds()[:1]
    options = {"quant_format": QuantFormat[form], "activation_type": QuantType.QUInt8}
    restored = next(float_versions(quantise_with_defaults(reference.graph, feeds, **options), reference.graph))
    assert restored.precision == "fp32"
    assert float_convolutions(restored) == float_convolutions(reference.graph)
    right, got = (first(Session(graph).run(feeds[0])) for graph in (reference.graph, restored))
    np.testing.assert_allclose(got, right, atol=1e-2)


def test_a_miss_is_said_plainly(tmp_path):
    arguments = ["repair", "--limit", "2", "--imgsz", "128", "--max-drop", "0", "--out", str(tmp_path)]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1 and "MISSED the goal of 0" in result.output
    results = api.load_results(tmp_path)
    assert not results.repair.met and results.repair.share >= 0.1 and results.findings


def test_an_fp16_overflow_is_kept_in_float32(reference, tmp_path):
    model = reference.graph.copy_model()
    conv = model.graph.node[[node.op_type for node in model.graph.node].index("Conv")]
    result, conv.output[0] = conv.output[0], "small"
    model.graph.initializer.append(numpy_helper.from_array(np.float32(60000), "gain"))
    model.graph.node.append(helper.make_node("Mul", ["small", "gain"], ["large"], "up"))
    model.graph.node.append(helper.make_node("Div", ["large", "gain"], [result], "down"))
    onnx.save(reference.graph.model, tmp_path / "float.onnx")
    onnx.save(to_float_type(Graph(model), "fp16").model, tmp_path / "half.onnx")
    case = {"weights": tmp_path / "float.onnx", "images": reference.samples[0].path.parent, "out": tmp_path / "out"}
    repair = api.repair("yolov8", onnx=tmp_path / "half.onnx", **case, **SMALL | {"limit": 4}).repair
    assert repair.before.drop > 0.3 and repair.met and repair.share == 1
    assert [layer.name for layer in repair.float_layers] == ["up", "down"]


def test_a_repair_does_not_replace_its_own_input(story):
    out = story[1].with_name("again")
    out.mkdir()
    (out / ".parity-files").write_text('"repaired.onnx"\n')
    (out / "repaired.onnx").write_bytes((story[1] / "repaired.onnx").read_bytes())
    with pytest.raises(InputError, match="would replace"):
        api.repair("yolov8", onnx=out / "repaired.onnx", out=out)
    assert (out / "repaired.onnx").exists()


@pytest.mark.parametrize(
    ("count", "calibrated", "sizes"),
    [(128, 32, (32, 32, 64)), (8, 8, (4, 4, 4)), (40, 32, (20, 20, 20)), (3, 3, (2, 1, 1)), (200, 1, (1, 32, 167))],
)
def test_held_out_images_are_used_for_nothing_else(tmp_path, count, calibrated, sizes):
    paths = {f"{index:03}": tmp_path / f"{index:03}.jpg" for index in range(count)}
    for name, path in paths.items():
        path.write_text(name)
    (tmp_path / "copy.jpg").write_text("000")
    samples = Samples(paths | {"copy": tmp_path / "copy.jpg"}, None)
    parts = split(samples, Samples(paths, None)[-calibrated:])
    fitted, searched, held_out = (
        {path.read_text() for path in part.paths.values()} for part in (parts.calibration, parts.search, parts.held_out)
    )
    assert held_out.isdisjoint(fitted | searched)
    assert len(searched) == sizes[1] and len(held_out) == sizes[2] and 0 < len(fitted) <= sizes[0]
    with pytest.raises(InputError, match="at least 2 different images"):
        split(samples.only(["000", "copy"]), samples)


def test_an_estimate_needs_more_room_than_a_measurement():
    estimated = Verification(runtime="", images=64, loss=0.1, estimated_drop=0.009)
    measured = Verification(
        runtime="", images=64, loss=0.1, estimated_drop=0.008, accuracy=0.491, reference_accuracy=0.5
    )
    assert (estimated.leaves_room(0.01), estimated.leaves_room(0.02), measured.leaves_room(0.01)) == (False, True, True)


def test_nan_counts_as_losing_everything_even_where_it_costs_no_detection(reference, tmp_path):
    model = reference.graph.copy_model()
    poison = np.zeros(reference.output_specs[0].shape, np.float32)
    poison[0, 4, 0] = np.nan
    last = next(node for node in model.graph.node if model.graph.output[0].name in node.output)
    runtime = RepairRuntime(RepairSetup(reference, "fp16"), TargetPlan("onnxruntime-fp32", "onnxruntime"))
    assert runtime.verify(Graph(model)).figures.drop < 0.001
    spoilt = runtime.verify(Graph(insert_after(model, last, [("poison", "Add", poison)])))
    assert spoilt.figures.loss < 0.001 and spoilt.figures.drop == 1
    assert "NaN" in spoilt.target.notes[-1]


def test_onnx_runtime_keeps_in_float_what_integers_would_slow_or_coarsen(story):
    kept = {layer.name for layer in story[0].repair.float_layers}
    assert {f"/detect/box.{level}/box.{level}.2/Conv" for level in range(3)} < kept


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_repaired_yolov8n_passes_a_run_with_no_note_on_its_scales(backend, data, tmp_path):
    given = {"weights": data / "models/yolov8n.pt", "imgsz": 320, "backend": backend}
    api.repair(**given, images=data / "coco128/images", limit=48, max_drop=0.02, out=tmp_path)
    given["images"] = data / "coco_val158/images"
    results = api.run(**given, deployed=tmp_path / "repaired.onnx", limit=8, out=tmp_path / "run")
    assert (results.verdict, results.findings) == ("pass", [])
    assert not [note for note in results.targets[0].notes if "scale" in note]
