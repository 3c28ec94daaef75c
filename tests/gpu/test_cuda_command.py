"""Users' kernels through the command line, on real YOLOv8n."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.backends.test_cuda_candidate import EXAMPLES, RESTORE

pytestmark = pytest.mark.gpu


def run(folder, data, photos, **candidates):
    shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True)
    lines = ['family = "yolov8"', "[candidates]", *(f'{stage} = "{file}"' for stage, file in candidates.items())]
    (folder / "case.toml").write_text("\n".join(lines))
    options = ["--weights", data / "models" / "yolov8n.pt", "--images", photos, "--limit", "8", "--out", folder / "out"]
    command = [sys.executable, "-m", "parity", "run", "--model", folder / "case.toml", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(done.stdout, done.stderr)
    return done.returncode, json.loads((folder / "out" / "results.json").read_text())


def test_the_examples_pass(tmp_path, data, photos):
    restore = {"restore": "pycuda:restore_pycuda.py:restore"} if find_spec("pycuda") else {}
    status, results = run(
        tmp_path, data, photos, preprocess="letterbox.cu", decode="decode.cu", nms="nms.cu", **restore
    )
    assert (status, results["findings"]) == (0, [])


def test_the_faulty_letterbox_has_all_three_faults_reported(tmp_path, data, photos):
    status, results = run(tmp_path, data, photos, preprocess="letterbox_faulty.cu")
    named = {finding["evidence"].get("check", finding["cause"]) for finding in results["findings"]}
    assert (status, named - {"pad-value"}) == (1, {"resize-sampling", "unwritten", "out-of-bounds"})


def test_a_kernel_that_crashes_is_an_error(tmp_path, data, photos):
    (tmp_path / "trap.cu").write_text(RESTORE.replace("BODY", "__trap()"))
    status, results = run(tmp_path, data, photos, restore="trap.cu")
    assert status == 2
    assert "trap.cu crashed" in results["targets"][0]["reason"]
