"""The manual: its commands and snippets run, its links lead somewhere, and it has every option."""

import json
import re
import shlex
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import typer
from msgspec import toml
from polygraphy.comparator import RunResults

from parity import api
from parity.cli.main import app
from parity.core.options import GATE_OPTIONS, OPTIONS
from parity.demo.networks import load
from parity.families import checkpoints
from parity.graph.calibrate import calibrate
from parity.graph.quantise import default_layers
from parity.models.job import Job
from parity.models.reference import Reference
from tests.command import parity, pytest_front
from tests.families.test_extending import TinyYoloX, installed  # noqa: F401 - a fixture
from tests.gating import scenes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands

NEEDS_GPU = re.compile(
    r"--backend (tensorrt|cuda)|--engine |parity rebuild |compute-sanitizer|parity\.backends\.cuda|benchmarks --gpu"
)
NEEDS_NETWORK = re.compile(r"from_pretrained|pip install (?!\./docs)|pip uninstall|parity\.install|-m venv")
SIZE = 128

ENCODER = """
import numpy as np

def load():
    import torch
    return torch.nn.Embedding(10, 4)

if __name__ == "__main__":
    for index in range(2):
        np.savez(f"texts/{index}.npz", input=np.arange(3 + index)[None])
"""


def blocks(page):
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)


def steps(page):
    """Its Python snippets and its shell commands, in order. A loop is one command."""
    for language, text in blocks(page):
        if language == "python":
            yield language, text
        elif language == "yaml":
            yield from (("sh", line) for line in re.findall(r"run: (parity .*)", text))
        elif language in ("sh", "console", "bash", "shell"):
            whole = re.search(r"^for ", text, re.MULTILINE)
            yield from (("sh", line) for line in ([text] if whole else text.replace("\\\n", "").splitlines()) if line)
        else:
            assert not re.search(r"^(\$ )?(pytest )?parity ", text, re.MULTILINE), f"{page.name}: mark it as `sh`"


@pytest.fixture(scope="module")
def small():
    """Few scenes in place of many, and leave for a checkpoint to hold the bundled detector's layers."""
    with pytest.MonkeyPatch.context() as patch:
        for module, count in (("models.inputs", 1), ("commands.repair.run", 4)):
            patch.setattr(f"parity.{module}.DEMO_SCENES", count)
        harmless, ours = checkpoints._harmless, ("parity.demo.",)
        patch.setattr(checkpoints, "_harmless", lambda name: checkpoints.layer_class(name, ours) or harmless(name))
        yield


@pytest.fixture(scope="module")
def stand_ins(small, tmp_path_factory):
    """The files that the manual names, all healthy."""
    folder, data = tmp_path_factory.mktemp("manual"), scenes(10)
    images = sorted((data / "images").iterdir())
    for name, chosen in {"photos": images[:2], "calibration": images[8:], "data/images": images[:8]}.items():
        (folder / name).mkdir(parents=True)
        for image in chosen:
            shutil.copy(image, folder / name)
    shutil.copytree(data / "labels", folder / "data/labels")
    (folder / "data.yaml").write_text("path: data\nval: images")
    (folder / "case.toml").write_text(
        'family = "yolov8"\nweights = "best.pt"\nonnx = "best.onnx"\nimages = "data.yaml"'
    )
    (folder / "encoder.py").write_text(ENCODER)

    network = load("yolov8")
    network.imgsz = SIZE, SIZE
    torch.save(network, folder / "best.pt")
    options = {"weights": folder / "best.pt", "images": folder / "photos"}
    reference = Reference(Job.of(**options))
    onnx.save(reference.graph.model, folder / "best.onnx")
    onnx.save(reference.converted("int8").model, folder / "int8.onnx")
    inputs = [layer.activation for layer in default_layers(reference.graph)]
    ranges = calibrate(reference.graph, inputs, reference.calibration_feeds())
    scales = [f"{name}: {struct.pack('>f', limit / 127).hex()}" for name, limit in ranges.items()]
    (folder / "yolov8n.cache").write_text("\n".join(["TRT-8601-MinMaxCalibration", *scales]))
    torch.onnx.export(TinyYoloX(), (torch.zeros(1, 3, 64, 96),), folder / "yolox_s.onnx", dynamo=False)
    api.run(**options, onnx=folder / "best.onnx", out=folder / "reports/yolov8")

    values = np.float32([[1, 2, 3, 4]])
    np.save(folder / "reference.npy", values)
    values.tofile(folder / "engine.bin")
    saved = RunResults()
    saved.add([{"output0": values}], runner_name="onnxrt")
    saved.save(str(folder / "onnxruntime.json"))
    (folder / "trtexec.json").write_text(json.dumps([{"name": "boxes", "dimensions": "1x4", "values": [1, 2, 3, 4]}]))

    # The gate cannot pass a real INT8 file on so few images.
    for source, name in [("best.pt", "yolov8n.pt"), ("best.onnx", "yolov8n.onnx"), ("best.onnx", "best_int8.onnx")]:
        shutil.copy(folder / source, folder / name)
    for source, name in [("photos", "imgs"), ("photos", "data/val"), ("reports/yolov8/dumps/reference", "out")]:
        shutil.copytree(folder / source, folder / name)
    return folder


def run_command(line, request):
    program, *words = shlex.split(line, comments=True)
    if program == "parity":
        COMMANDS[words[0]].make_context(words[0], words[1:])  # Even one that cannot run here must parse.
    if NEEDS_GPU.search(line) or NEEDS_NETWORK.search(line):
        return
    if program in ("parity", "pytest"):
        status, printed = (parity if program == "parity" else pytest_front)(*words)
        # On a few scenes, whether a repair meets its goal is chance.
        assert status == 0 or (status == 1 and "MISSED the goal" in printed), f"{line}\n{printed}"
    elif program == "make":  # It would install a second environment.
        assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE), line
    elif words[:2] == ["-m", "benchmarks"] or "-m benchmarks." in line:  # Minutes each, on models that we do not ship.
        module = re.search(r"-m benchmarks\.?(\w*)", line)[1] or "__main__"
        assert (ROOT / "benchmarks" / f"{module}.py").exists(), line
    elif program == "pip":
        assert (ROOT / words[1] / "pyproject.toml").exists(), line
        request.getfixturevalue("installed")
    else:
        subprocess.run(re.sub(r"\bpython\b", shlex.quote(sys.executable), line), shell=True, check=True)


def run_snippet(text, page):
    code = compile(text, page.name, "exec")
    quoted = any(text in file.read_text() for file in (ROOT / "docs/examples").rglob("*.py"))  # Tested as a whole.
    if not (quoted or NEEDS_GPU.search(text) or NEEDS_NETWORK.search(text)):
        rows = np.float32([[10, 10, 50, 50, 0.9, 1]])
        exec(code, dict.fromkeys(("actual", "expected", "actual_rows", "expected_rows"), rows))


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps(page))], ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, stand_ins, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    for language, text in steps(page):
        if language == "python":
            run_snippet(text, page)
        else:
            run_command(text, request)


@pytest.mark.parametrize("line", ["parity run --no-such-option", "parity run --images absent", "make absent", "absent"])
def test_a_wrong_command_is_noticed(line, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Exception, match=r"No such option|absent"):
        run_command(line, request)


def test_the_case_files_are_valid(tmp_path):
    for text in (text for page in PAGES for language, text in blocks(page) if language == "toml"):
        if "project" not in (content := toml.decode(text)):
            (tmp_path / "case.toml").write_text(text if "family" in content else f'family = "yolov8"\n{text}')
            assert Job.of(tmp_path / "case.toml").case.family


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "fixtures/README.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_every_command_and_option_is_in_the_manual():
    """tests/families/test_case_files.py does the same for the keys of a case file."""
    manual = "\n".join(page.read_text() for page in PAGES)
    flags = {flag for command in COMMANDS.values() for option in command.params for flag in option.opts}
    flags = {flag for flag in flags if flag.startswith("--")} | {option.flag for option in (*OPTIONS, *GATE_OPTIONS)}
    assert sorted(flags - set(re.findall(r"--[a-z][\w-]*", manual))) == []
    assert all(f"`parity {name}" in (ROOT / "docs/commands.md").read_text() for name in COMMANDS)


def test_commands_in_the_prose_have_their_options():
    for name, rest in (found for page in PAGES for found in re.findall(r"`parity (\w+)([^`]*)`", prose(page))):
        offered = {flag for option in COMMANDS[name].params for flag in option.opts}
        assert offered | {"--help"} >= set(re.findall(r"--[\w-]+", rest)), f"parity {name}{rest}"


def test_benchmarks_are_started_as_modules():
    """As scripts, they cannot import each other."""
    files = [*PAGES, *(ROOT / "benchmarks").glob("*.py")]
    assert not [file.name for file in files if "python benchmarks/" in file.read_text()]
