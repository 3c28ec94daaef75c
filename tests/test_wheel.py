"""The built wheel works from an empty folder, away from the checkout."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_main_job_from_a_wheel_and_without_ultralytics(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"parity", "pytest_parity.py"}
    assert "parity/include/parity_dump.hpp" in names

    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel]
    subprocess.run(install, check=True, capture_output=True)
    # The dependencies are borrowed from this environment, less Ultralytics; downloading them would take minutes.
    (site,) = (tmp_path / "env/lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n")
    (site / "ultralytics.py").write_text("raise ImportError('not installed')\n")

    empty = tmp_path / "empty"
    empty.mkdir()
    where = subprocess.check_output([python, "-c", "import parity; print(parity.__file__)"], cwd=empty, text=True)
    assert where.startswith(str(site))
    command = [python, "-m", "pytest", "parity", "--model", "yolov8", "--limit", "2"]
    done = subprocess.run(command, cwd=empty, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (empty / "reports/yolov8/index.html").exists()
