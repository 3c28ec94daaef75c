"""A command that is refused leaves no earlier pass behind, and touches nothing of anybody else's."""

from pathlib import Path

import pytest

from parity import api
from parity.core.results import Provenance, Results
from parity.report.publish import publish, publishing
from parity.report.publish_gate import summarising
from tests.command import parity, pytest_front
from tests.report.samples import failing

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


@pytest.mark.parametrize(
    "line", ["", "run -h", "run --help", "report", "doctr", "run --modle unet", "run --ot out", "gate --model unet -x"]
)
def test_a_folder_that_was_not_meant_is_left_alone(line):
    out = passed("reports/yolov8")
    parity(*line.split())
    assert api.load_results(out).verdict == "pass"


def gated(folder, *copies):
    with summarising(out := passed(folder), *copies) as summarise:
        summarise(PASS)
    assert green(out / "junit.xml") and green(out / "summary.md")
    return out


def green(file):
    return file.exists() and any(sign in file.read_text() for sign in ('failures="0" errors="0"', "gate: passed"))


@pytest.mark.parametrize(
    ("front", "line", "folder"),
    [
        (parity, "gate --limt 3", "reports/yolov8"),
        (parity, "gat --out out", "out"),
        (parity, "gate --waterfall --modle unet", "reports/unet"),
        (parity, "gate --ot out", "out"),
        (parity, "gate --floor 0.5", "reports/yolov8"),
        (parity, "gate --images a --inputs b --out out", "out"),
        (parity, "gate a.pt --weights b.pt --out out", "out"),
        (parity, "run --precision fp17", "reports/yolov8"),
        (parity, "layers --onnx absent.onnx --out out", "out"),
        (parity, "repair --calibrator best --out out", "out"),
        (parity, "diff a b --out out", "out"),
        (pytest_front, "parity --limt 3", "reports/yolov8"),
        (pytest_front, "parity --images a --inputs b --out out", "out"),
        (pytest_front, "parity --model yolov8 --weights absent.ckpt --out out", "out"),
    ],
)
def test_no_green_file_survives_a_later_failure(front, line, folder):
    out = gated(folder)
    assert front(*line.split())[0] != 0
    assert not green(out / "junit.xml") and not green(out / "summary.md")
    assert not (out / "results.json").exists() or api.load_results(out).verdict == "error"


@pytest.mark.parametrize(
    "text",
    [
        'family = "yolov8"\nout = "mine"\nlimit = = 3',
        'family = "yolov8\nout = "mine"',
        'family = "yolov8"\nout = mine # no quotes',
        'family = "yolov8"\nouy = "mine"',
        'out = "mine"\n[gate\nwaterfall = true',
    ],
)
def test_a_slip_in_the_case_file_withdraws_its_own_folder(text):
    Path("cases").mkdir()
    Path("cases/case.toml").write_text(text)
    out = gated("cases/mine")
    assert parity("gate", "--model", "cases/case.toml")[0] == 2
    assert api.load_results(out).verdict == "error"
    assert not green(out / "junit.xml") and not green(out / "summary.md")


@pytest.mark.parametrize(("front", "line"), [(parity, "gate gone.pt"), (pytest_front, "parity --weights=gone.pt")])
def test_a_pass_is_withdrawn_once_its_weights_no_longer_tell_their_family(front, line):
    for name, command in {"unet": "parity gate gone.pt", "classifier": "parity gate other.pt"}.items():
        publish(Results(verdict="pass", provenance=Provenance(command=command)), Path("reports", name))
    assert front(*line.split())[0] != 0
    assert [api.load_results(f"reports/{name}").verdict for name in ("unet", "classifier")] == ["error", "pass"]


def test_the_copies_that_a_line_names_are_withdrawn_if_they_are_ours():
    copies, mine = [Path("ci.xml"), Path("ci.md")], Path("mine.md")
    gated("out", *copies)
    mine.write_text("## My gate: passed")
    parity("gate", "--limt", "--markdown", mine)
    assert all(map(green, [*copies, mine]))
    parity("gate", "--limt", "--junit", copies[0], "--markdown=ci.md")
    assert all(copy.exists() and not green(copy) for copy in copies)


def test_a_later_run_writes_its_failure_but_not_its_pass_into_the_files_of_a_gate():
    publish(failing(), out := gated("out"))
    assert 'failures="1"' in (out / "junit.xml").read_text()
    assert "it clips" in (out / "summary.md").read_text()
    passed(out)
    assert not (out / "junit.xml").exists() and not (out / "summary.md").exists()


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
