"""The files of OpenVINO, LiteRT and ncnn, from the command to the finding."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from parity import api
from parity.backends import BACKENDS, native
from parity.backends.openvino import OnnxEngine
from parity.core.case import NcnnSettings, OpenVinoSettings
from parity.core.errors import InputError
from parity.execute.plan import plan_targets
from parity.graph.model import Graph
from parity.models.job import Job
from parity.models.reference import Reference
from tests.backends.native_files import opened, planted, quantise_ncnn, write_ncnn
from tests.backends.test_onnxruntime import FEEDS, convolution
from tests.command import parity

openvino = pytest.importorskip("openvino")
pytest.importorskip("ai_edge_litert")
pytest.importorskip("ncnn")

IN_FP32 = {"config": {"INFERENCE_PRECISION_HINT": "f32"}}


def halved(weights):
    weights[::2] /= 2
    return weights


@pytest.fixture(scope="module")
def yolo(data, photos, tmp_path_factory):
    options = {"weights": data / "models/yolov8n.pt", "images": photos, "out": tmp_path_factory.mktemp("out")}
    return lambda file, limit: api.run(deployed=file, limit=limit, **options)


@pytest.fixture(scope="module")
def faces(data, tmp_path_factory):
    """Checks an ncnn file against the face detector's ONNX file."""
    folder = tmp_path_factory.mktemp("faces")
    inputs = np.random.default_rng(0).uniform(-1, 1, (2, 1, 3, 240, 320)).astype(np.float32)
    for number, array in enumerate(inputs):
        np.savez(folder / f"{number}.npz", input=array)
    options = {"weights": data / "field/rfb320_raw.onnx", "images": folder, "out": tmp_path_factory.mktemp("out")}
    return lambda file, **more: api.run("custom", deployed=file, **options | more), inputs


def convolutions(results):
    return [layer for layer in results.targets[0].layers if layer.op == "Conv" and "dfl" not in str(layer.module)]


def test_a_sound_openvino_int8_folder_passes_with_every_convolution_in_integers(data, yolo):
    results = yolo(data / "field/yolov8n_int8_openvino", 2)
    assert results.verdict == "pass" and not results.findings
    assert [layer.precision for layer in convolutions(results)] == ["int8"] * 63
    assert all(layer.isolated and layer.accumulated and layer.module for layer in convolutions(results))


def test_a_bad_scale_in_an_openvino_file_is_the_only_finding(data, yolo, tmp_path):
    file, layer = planted(data / "field/yolov8n_int8_openvino", tmp_path, 48, scale=1 / 16)
    assert [finding.layer for finding in yolo(file, 4).findings] == [layer]


def test_a_tflite_file_that_was_calibrated_on_other_inputs_fails_for_that(data, yolo):
    results = yolo(data / "field/yolov8n_192_int8.tflite", 8)
    assert results.verdict == "fail" and len(convolutions(results)) == 63
    assert results.findings[0].cause == "calibration-input" and results.findings[0].evidence["recovered"] > 0.05
    assert "added-node" not in {finding.cause for finding in results.findings}


def test_a_wrong_weight_in_a_tflite_file_is_named_among_its_other_faults(data, yolo, tmp_path):
    file, layer = planted(data / "field/yolov8n_192_int8.tflite", tmp_path, 20, weights=halved)
    assert (layer, "weights") in {(finding.layer, finding.cause) for finding in yolo(file, 2).findings}


def test_an_ncnn_file_passes_against_its_source_and_fails_against_another_ending(data, faces):
    check, _ = faces
    results = check(data / "field/rfb320.param")
    assert results.verdict == "pass" and len(convolutions(results)) == 52
    assert check(data / "field/rfb320.param", weights=data / "field/rfb320.onnx").verdict == "fail"


def test_a_wrong_weight_in_an_ncnn_file_is_named(data, faces, tmp_path):
    file, layer = planted(data / "field/rfb320.param", tmp_path, 17, weights=halved)
    assert [(finding.layer, finding.cause) for finding in faces[0](file.parent).findings] == [(layer, "weights")]


def test_a_bad_scale_in_an_ncnn_file_is_named(data, faces, tmp_path):
    check, inputs = faces
    sound = quantise_ncnn(data / "field/rfb320.param", tmp_path / "int8.param", inputs)
    file, layer = planted(sound, tmp_path / "planted", 9, scale=1 / 16)
    finding = check(file).findings[0]
    assert finding.cause == "clipping" and layer in finding.evidence["readers"]


@pytest.mark.parametrize("half", [False, True])
def test_a_float_openvino_file_is_judged_at_the_precision_that_it_runs_at(half, tmp_path):
    options = {"weights": tmp_path / "float.onnx", "limit": 2, "out": tmp_path / "out"}
    onnx.save(Reference(Job.of("classifier", limit=1)).graph.model, tmp_path / "float.onnx")
    openvino.save_model(openvino.Core().read_model(tmp_path / "float.onnx"), tmp_path / "a.xml", half)
    chosen = openvino.Core().compile_model(tmp_path / "a.xml", "CPU").get_property("INFERENCE_PRECISION_HINT")
    written = "fp16" if half else "fp32"
    for table, ran in (({}, {"bf16": "bf16", "f16": "fp16"}.get(chosen.get_type_name(), written)), (IN_FP32, written)):
        (target,) = api.run("custom", deployed=tmp_path / "a.xml", openvino=table, **options).targets
        assert (target.status, target.precision) == ("pass", ran)
        assert any("OpenVINO chooses" in note for note in target.notes) == (ran != written)
    file, layer = planted(tmp_path / "a.xml", tmp_path / "planted", 5, weights=halved)
    finding = api.run("custom", deployed=file, **options).findings[0]
    assert (finding.layer, finding.cause) == (layer, "weights")


def test_openvino_names_saturation_where_its_kernels_have_it():
    engine = OnnxEngine(convolution(), "int8", OpenVinoSettings(**IN_FP32))
    fault = engine.explain([FEEDS])
    assert (fault and fault.cause) == ("cpu-saturation" if engine.run(FEEDS)["y"].max() < 2e6 else None)
    assert engine.layer_info()["conv"].precision == "int8"


def test_openvinos_own_choice_of_bf16_is_named_where_it_spoils_an_int8_file():
    """The float convolution takes the difference of two values that BF16 cannot tell apart."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        main (float[1,2,8,8] x, float[1,2,8,8] near) => (float[1,2,8,8] rounded, float[1,2,8,8] y)
        <float one = {1}, uint8 zero = {0}, float[2,2,1,1] w = {1, -1, -1, 1}> {
            codes = QuantizeLinear(x, one, zero)
            rounded = DequantizeLinear(codes, one, zero)
            difference = Conv(near, w)
            y = Conv(difference, w)
        }""")
    near = np.random.default_rng(0).uniform(1000, 1001, (1, 2, 8, 8)).astype(np.float32)
    feeds = {"x": np.ones_like(near), "near": near}
    engine = OnnxEngine(Graph(model), "int8", OpenVinoSettings())
    fault, narrow = engine.explain([feeds]), any("OpenVINO chooses" in note for note in engine.notes)
    assert (fault and fault.cause) == ("runtime-precision" if narrow else None)
    assert OnnxEngine(Graph(model), "int8", OpenVinoSettings(**IN_FP32)).explain([feeds]) is None


def test_an_installed_runtime_joins_a_run_only_if_it_is_asked_for():
    extras = {"openvino", "litert", "ncnn"}
    assert extras <= set(BACKENDS.names()) and extras.isdisjoint(plan.backend for plan in plan_targets(Job.of()))
    assert [plan.name for plan in plan_targets(Job.of(backend="openvino"))] == ["openvino-fp32"]


@pytest.mark.parametrize(
    ("file", "extra"),
    [("yolov8n_int8_openvino", "openvino"), ("yolov8n_192_int8.tflite", "litert"), ("rfb320.bin", "ncnn")],
)
def test_a_missing_runtime_gets_its_install_command(file, extra, data, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "find_spec", lambda module: None)
    status, printed = parity("run", data / "models/yolov8n.pt", data / "field" / file, "--out", tmp_path)
    assert status == 2 and f"python -m parity.install {extra}" in " ".join(printed.split())


@pytest.mark.parametrize(
    ("model", "part"),
    [
        ("yolov8n_int8_openvino", "yolov8n_int8_openvino/yolov8n.xml"),
        ("yolov8n_int8_openvino", "yolov8n_int8_openvino/yolov8n.bin"),
        ("yolov8n_192_int8.tflite", "yolov8n_192_int8.tflite"),
        ("rfb320.param", "rfb320.param"),
        ("rfb320.param", "rfb320.bin"),
    ],
)
def test_a_file_that_is_cut_short_is_refused_in_one_line(model, part, data, tmp_path, capfd):
    for file in (file for file in (data / "field").rglob("*") if file.stem == (data / part).stem):
        (copy := tmp_path / file.relative_to(data / "field")).parent.mkdir(exist_ok=True)
        copy.write_bytes(file.read_bytes()[: file.stat().st_size // 2 if copy == tmp_path / part else None])
    with pytest.raises(InputError, match=(tmp_path / part).name) as refusal:
        opened(tmp_path / model, (1, 3, 240, 320))
    assert "\n" not in str(refusal.value) and not capfd.readouterr().err


def test_a_runtime_that_crashes_gives_status_2(tmp_path, monkeypatch):
    """Which files crash ncnn changes from one version to the next, so a stand-in crashes on any."""
    (tmp_path / "ncnn.py").write_text("from os import abort as Net")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    file = write_ncnn(tmp_path / "a.param", ["Input in 0 1 x", "ReLU relu 1 1 x y"])
    text = '<ir_version: 8, opset_import: ["": 17]> main (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "a.onnx")
    command = (
        sys.executable,
        "-m",
        "parity",
        "run",
        tmp_path / "a.onnx",
        file,
        "--model",
        "custom",
        "--out",
        tmp_path / "out",
    )
    ended = subprocess.run(command, capture_output=True, text=True)
    printed = ended.stdout + ended.stderr
    assert ended.returncode == 2 and printed.count("error:") == 1 and "Traceback" not in printed, printed
    assert "crashed" in printed


def test_a_folder_of_two_models_or_one_without_weights_is_refused(data, tmp_path):
    for name in "ab":
        shutil.copyfile(data / "field/rfb320.param", tmp_path / f"{name}.param")
    with pytest.raises(InputError, match=r"2 models \(a.param, b.param\)"):
        opened(tmp_path)
    with pytest.raises(InputError, match=r"put a\.bin in the same folder"):
        opened(tmp_path / "a.param")


def test_ncnn_takes_its_options_from_the_case(data):
    def engine(**options):
        return opened(data / "field/rfb320.param", (1, 3, 240, 320), ncnn=NcnnSettings(options))

    feeds = {"input": np.random.default_rng(0).random((1, 3, 240, 320), np.float32)}
    plain, narrow = engine(use_fp16_storage=False), engine(use_fp16_storage=False, use_bf16_storage=True)
    assert (plain.precision, narrow.precision) == ("fp32", "bf16")
    assert 1e-3 < np.abs(plain.run(feeds)["boxes"] - narrow.run(feeds)["boxes"]).max() < 1
    with pytest.raises(InputError, match="did you mean 'use_fp16_storage'"):
        engine(fp16_storage=False)
