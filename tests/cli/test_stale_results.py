"""A command that is refused leaves no earlier pass behind, and touches nothing of anybody else's."""

from pathlib import Path

import pytest

from parity import api
from parity.core.results import Results
from parity.report.publish import publish, publishing
from parity.report.publish_gate import summarising
from tests.command import parity, pytest_front

PASS = Results(verdict="pass")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def passed(folder):
    publish(PASS, Path(folder))
    return Path(folder)


@pytest.mark.parametrize(
    ("front", "line", "folder"),
    [
        (parity, "run --limt 3 --out out", "out"),
        (parity, "repair --out=out --max-drop much", "out"),
        (pytest_front, "parity --limt 3 --out out", "out"),
        (pytest_front, "parity --limit few --parity-out=out", "out"),
        (pytest_front, "parity --precision fp17 --out out", "out"),
        (pytest_front, "parity --images absent --backend onnxruntime --out out", "out"),
        (pytest_front, "parity -k no_such_check --out out", "out"),
    ],
)
def test_the_last_pass_is_withdrawn(front, line, folder):
    out, other = passed(folder), passed("reports/yolov8")
    assert front(*line.split())[0] != 0
    assert (api.load_results(out).verdict, api.load_results(other).verdict) == ("error", "pass")
    assert not (out / "index.html").exists() or "No verdict" in (out / "index.html").read_text()


def test_a_gate_withdraws_its_files_for_ci_too():
    with summarising(out := passed("out")) as summarise:
        summarise(PASS)
    assert parity("gate", "--out", out, "--max-drop")[0] == 2
    assert 'errors="1"' in (out / "junit.xml").read_text()
    assert "did not parse" in (out / "summary.md").read_text()


def test_a_diff_withdraws_only_the_folder_that_it_names():
    out, default = passed("out"), passed("reports/yolov8")
    assert parity("diff", "a", "--out", out)[0] == parity("diff", "a")[0] == 2
    assert not (out / "results.json").exists()
    assert api.load_results(default).verdict == "pass"


@pytest.mark.parametrize("line", ["", "run -h", "run --help", "report", "gat", "run --modle unet", "run --ot out"])
def test_a_folder_that_was_not_named_is_left_alone(line):
    out = passed("reports/yolov8")
    parity(*line.split())
    assert api.load_results(out).verdict == "pass"


def test_a_folder_that_is_not_ours_or_is_in_use_is_left_alone(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    for out in (tmp_path, tmp_path / "new"):
        assert parity("run", "--limt", "--out", out)[0] == 2
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("results.json", "mine")]
    with publishing(Path("busy"), "case"):
        passed("busy")
        assert parity("run", "--limt", "--out", "busy")[0] == 2
    assert api.load_results("busy").verdict == "pass"


def test_a_command_that_started_keeps_its_own_reason():
    assert parity("run", "--precision", "fp17", "--out", passed("out"))[0] == 2
    assert "fp17" in api.load_results("out").reason
