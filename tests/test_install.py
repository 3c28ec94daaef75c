"""Installing beside an environment's own runtimes, with real pip and small stand-ins for the libraries."""

import shlex
import subprocess
import venv
import zipfile
from pathlib import Path

import pip
import pytest
from msgspec import toml

from parity.core.libraries import BUILDS

ROOT = Path(__file__).parent.parent
PROJECT = toml.decode((ROOT / "pyproject.toml").read_text())["project"]
NEEDS = "numpy>=1.26", "onnxruntime>=1.23", "opencv-python-headless>=4.8", "torch>=2.5", "rich>=1"
YOLO = PROJECT["optional-dependencies"]["yolo"][0]


def wheel(folder, name, version, module, *lines):
    stem = f"{name.replace('-', '_')}-{version}"
    files = {
        f"{module}/__init__.py": f"BUILD = '{name} {version}'",
        f"{stem}.dist-info/METADATA": "\n".join([f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *lines]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    if name == "parity":
        own = "__init__.py", "install.py", "core/__init__.py", "core/libraries.py"
        files |= {f"parity/{file}": (ROOT / "parity" / file).read_text() for file in own}
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for file, text in (files | {f"{stem}.dist-info/RECORD": ""}).items():
            archive.writestr(file, text)


@pytest.fixture
def python(tmp_path):
    """Runs a line in a new environment, whose pip sees only the stand-ins."""
    needs = [*(f"Requires-Dist: {line}" for line in NEEDS), f"Requires-Dist: {YOLO}; extra == 'yolo'"]
    wheel(tmp_path, "parity", "1", "parity", "Provides-Extra: yolo", *needs)
    for module, names in BUILDS.items():
        for name in names:
            wants = ["Requires-Dist: opencv-python-headless", "Requires-Dist: plots"] if module == "ultralytics" else []
            wheel(tmp_path, name, "9", module, *wants)
    for name, versions in {"numpy": ["1.26", "2"], "torch": ["2.1", "2.5.0a0+nv", "2.9"], "plots": ["1"]}.items():
        for version in versions:
            wheel(tmp_path, name, version, name)
    wheel(tmp_path, "rich", "1", "rich")
    wheel(tmp_path, "rich", "2", "rich", "Requires-Dist: numpy>=2")
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "pip").symlink_to(Path(pip.__file__).parent)
    settings = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": "/dev/null"}

    def python(line, status=0):
        command = f"{shlex.quote(str(tmp_path / 'env/bin/python'))} {line}"
        done = subprocess.run(command, shell=True, env=settings, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return (done.stdout + done.stderr).strip()

    return python


def builds(python, modules):
    return python(f'-c "import {modules}; print(*(module.BUILD for module in [{modules}]), sep=chr(10))"').split("\n")


CLASHES = '-c "from parity.core.libraries import clashes; print(*clashes())"'


def test_an_environment_keeps_its_own_runtimes(python):
    python("-m pip install --no-deps parity onnxruntime-gpu opencv-python numpy==1.26 torch==2.5.0a0+nv")
    assert "warning" not in python("-m parity.install yolo")
    kept = ["onnxruntime-gpu 9", "opencv-python 9", "numpy 1.26", "torch 2.5.0a0+nv"]
    added = ["rich 1", "ultralytics-opencv-headless 9", "plots 1"]
    assert builds(python, "onnxruntime, cv2, numpy, torch, rich, ultralytics, plots") == kept + added
    assert python(CLASHES) == ""


def test_an_empty_environment_gets_the_cuda_build_alone(python):
    python("-m pip install --no-deps parity")
    assert "choose from gpu, yolo" in python("-m parity.install cpu", status=2)
    python("-m parity.install gpu")
    assert builds(python, "onnxruntime, cv2") == ["onnxruntime-gpu 9", "opencv-python-headless 9"]
    assert python(CLASHES) == ""


def test_a_library_that_is_too_old_is_named(python):
    python("-m pip install --no-deps parity torch==2.1")
    assert "torch 2.1 is left as it is, but Parity needs 2.5" in python("-m parity.install --dry-run")


def test_the_printed_command_mends_a_clash(python):
    python("-m pip install onnxruntime-gpu")
    python("-m pip install 'parity[yolo]'")
    assert builds(python, "onnxruntime") == ["onnxruntime 9"]
    (advice,) = python(CLASHES).split("To keep ")[1:]
    python(advice.partition("/python ")[2])
    assert (builds(python, "onnxruntime"), python(CLASHES)) == (["onnxruntime-gpu 9"], "")


def test_no_extra_brings_a_second_build():
    lines = [*PROJECT["dependencies"], *(line for extra in PROJECT["optional-dependencies"].values() for line in extra)]
    names = {line.partition(">")[0] for line in lines}
    assert [names.intersection(group) for group in BUILDS.values()] == [{group[-1]} for group in BUILDS.values()]
