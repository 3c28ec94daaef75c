"""`pytest parity`, run as users run it."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np

from parity.models.job import Job
from parity.models.reference import Reference
from tests.command import pytest_front
from tests.edits import change_weights, convolutions, saved


def run_pytest(folder, *args):
    return subprocess.run([sys.executable, "-m", "pytest", *map(str, args)], cwd=folder, capture_output=True, text=True)


def test_the_main_job_passes_from_an_empty_folder(tmp_path):
    done = run_pytest(tmp_path, "parity", "--model", "yolov8", "--junitxml", "junit.xml")
    assert done.returncode == 0, done.stdout
    assert "bundled demo weights" in done.stdout
    names = {case.get("name") for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")}
    stages = ["preprocess", "engine", "decode", "nms", "restore"]
    assert names >= {f"{stage}[{target}]" for stage in stages for target in ("torch-fp32", "onnxruntime-int8")}

    out = tmp_path / "reports" / "yolov8"
    results = json.loads((out / "results.json").read_text())
    assert (results["format"], results["verdict"], results["findings"]) == (1, "pass", [])
    assert (out / "index.html").stat().st_size
    image = next((out / "dumps" / "onnxruntime-fp16").iterdir())
    shapes = [np.load(image / f"{stage}.npy").shape for stage in stages]
    assert shapes[:2] == [(1, 3, 256, 256), (1, 12, 1344)]
    assert [shape[1] for shape in shapes[2:]] == [6, 6, 6]


def test_a_wrong_file_fails_its_item_beside_a_conftest_with_its_own_model_option(tmp_path):
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--model')\n")
    reference = Reference(Job.of())
    model, node = reference.graph.model, convolutions(reference.graph.model)[4]
    wrong = saved(change_weights(model, node, lambda weights: weights * 1.02), tmp_path, "wrong.onnx")
    options = "--weights", saved(model, tmp_path), "--images", reference.samples[0].path, f"--onnx={wrong}"
    done = run_pytest(tmp_path, "--model", "yolov8", "parity", *options)
    assert done.returncode == 1
    assert "parity::engine[onnxruntime-fp32]" in done.stdout
    assert node.name in done.stdout


def test_targets_spread_over_xdist_workers(tmp_path):
    options = "--backend", "onnxruntime", "--precision", "fp32,fp16", "--limit", 1
    done = run_pytest(tmp_path, "parity", *options, "-n", 2, "-v")
    assert done.returncode == 0, done.stdout
    assert "[gw0]" in done.stdout and "[gw1]" in done.stdout
    results = json.loads((tmp_path / "reports/yolov8/results.json").read_text())
    assert [target["status"] for target in results["targets"]] == ["pass", "pass"]


def test_bad_input_is_one_line_and_not_a_pass(tmp_path):
    for options, message in [(["--model", "yolo8"], "did you mean 'yolov8'"), (["--images", "absent"], "no such file")]:
        done = run_pytest(tmp_path, "parity", *options)
        assert done.returncode
        assert message in done.stdout + done.stderr
        assert "Traceback" not in done.stdout + done.stderr


def test_other_runs_are_left_alone_even_in_a_package_named_parity(tmp_path):
    (tmp_path / "parity").mkdir()
    (tmp_path / "parity/__init__.py").write_text("MINE = True\n")
    test = "import sys, parity\ndef test_mine():\n    assert parity.MINE and 'torch' not in sys.modules\n"
    (tmp_path / "parity/test_mine.py").write_text(test)
    for args in (["parity"], ["-k", "parity"]):
        assert "1 passed" in run_pytest(tmp_path, *args).stdout


def test_deselecting_the_gates_items_does_not_skip_the_gate(tmp_path):
    (tmp_path / "case.toml").write_text('family = "yolov8"\n[gate]\nfloors = { mAP50 = 1.0 }\nengine_only = true\n')
    options = "--backend", "onnxruntime", "--precision", "fp32", "--limit", 8, "--no-layers", "--out", tmp_path / "out"
    status, printed = pytest_front("parity", "--model", tmp_path / "case.toml", *options, "-k", "preprocess")
    assert (status, "under its floor" in printed) == (1, True)


def test_a_run_that_xdist_stops_keeps_the_report_of_its_failure(tmp_path):
    options = "--backend", "onnxruntime", "--precision", "int8,fp32", "--calibrator", "entropy", "--no-layers"
    assert run_pytest(tmp_path, "parity", *options, "--limit", 2, "-n", 2, "-x").returncode
    results = json.loads((tmp_path / "reports/yolov8/results.json").read_text())
    assert (results["verdict"], results["findings"][0]["target"]) == ("fail", "onnxruntime-int8")
    assert (tmp_path / "reports/yolov8/index.html").exists()
