"""Each command once, as a user types it. `make test-oldest` runs these on the oldest libraries that Parity accepts."""

import subprocess
import sys

import pytest

from parity import api

pytestmark = pytest.mark.smoke


def run(folder, line, *more):
    command = [sys.executable, "-m", *line.split(), *map(str, more), "--out", "out"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    results = api.load_results(folder / "out")
    print(done.stdout, done.stderr)
    assert done.returncode == results.exit_status
    assert "Warning" not in done.stderr
    return results


def test_the_main_job(tmp_path):
    assert run(tmp_path, "pytest parity --model yolov8").verdict == "pass"


@pytest.mark.parametrize("model", ["yolov8-seg", "unet", "classifier"])
def test_the_gate(tmp_path, model):
    assert (
        run(tmp_path, "parity gate --backend onnxruntime --precision fp32 --limit 40 --model", model).verdict == "pass"
    )


def test_a_repair(tmp_path):
    assert run(tmp_path, "parity repair --ort-defaults").repair.met


def test_a_real_checkpoint_against_a_broken_file(tmp_path, data, photos):
    files = data / "models/yolov8n.pt", data / "deployed/yolov8n_320_qdq.onnx"
    results = run(tmp_path, "parity run --limit 2 --images", photos, *files)
    assert (results.verdict, results.findings[0].layer) == ("fail", "/model.22/Concat_5")
