"""The main job, as a user runs it, on real YOLOv8n with every backend."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu


def test_all_sixteen_cells_pass(data, photos, tmp_path):
    out = tmp_path / "out"
    options = ["--weights", data / "models" / "yolov8n.pt", "--images", photos, "--limit", "8", "--out", out]
    command = [sys.executable, "-m", "pytest", "parity", "--model", "yolov8", *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(done.stdout[-9000:], done.stderr[-3000:])
    assert done.returncode == 0
    results = json.loads((out / "results.json").read_text())
    assert results["verdict"] == "pass" and not results["findings"]
    passed = {(t["backend"], s["name"]) for t in results["targets"] for s in t["stages"] if s["status"] == "pass"}
    backends, stages = ("torch", "onnxruntime", "tensorrt", "cuda"), ("preprocess", "engine", "decode", "nms")
    assert passed >= {(backend, stage) for backend in backends for stage in stages}
