"""The backend's set-up code against the real bindings of each TensorRT that has not run on hardware."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.tensorrt_bindings import FOLDER, VERSIONS


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_is_asked_in_its_own_terms(version):
    folder = Path(os.environ.get("PARITY_TENSORRT_BINDINGS", FOLDER), version)
    if not folder.is_dir():
        (pytest.fail if os.environ.get("PARITY_REQUIRE_DATA") else pytest.skip)("`make setup` installs the bindings")
    root = Path(__file__).parents[2]
    paths = {"PYTHONPATH": f"{folder}{os.pathsep}{root}", "LD_LIBRARY_PATH": str(folder)}
    environment = os.environ | paths | {"POLYGRAPHY_USE_TENSORRT_RTX": "0"}
    command = sys.executable, "-m", "tests.backends.tensorrt_setup"
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    builds, old = found["builds"], version == "8.6"
    assert found["product"].startswith(f"TensorRT {version}") and found["debug"] == (version in ("10.13", "11.4"))
    assert builds["fp32"] == {"strong": not old, "flags": [], "pinned": False, "calibrator": None}
    assert builds["tf32"]["flags"] == ["TF32"]
    flags = ["FP16", "OBEY_PRECISION_CONSTRAINTS"] if old else []
    assert builds["fp16"] == {"strong": not old, "flags": flags, "pinned": old, "calibrator": None}
    if version == "11.4":
        assert "flag" not in builds
    else:
        assert builds["flag"] == {"strong": False, "flags": ["FP16"], "pinned": False, "calibrator": None}
        assert (builds["entropy"]["flags"], builds["entropy"]["calibrator"]) == (["INT8"], "ENTROPY_CALIBRATION_2")
