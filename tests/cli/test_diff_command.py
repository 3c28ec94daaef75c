import json
import re
import subprocess
import sys

import numpy as np
import pytest

from parity.cli.main import main

X = np.random.default_rng(0).random((1, 5, 7), np.float32)


@pytest.fixture
def parity(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    np.savez("a.npz", x=X)
    np.savez("b.npz", y=X * 1.01)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["parity", "diff", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("a.npz a.npz", 0, "PASS  1 matching"),
        ("a.npz b.npz", 2, "only in the actual: y"),
        ("a.npz b.npz --map x=y", 1, "of 35 values are out of tolerance"),
        ("a.npz b.npz --map map.json --rtol 0.02", 0, "x → y"),
        ("a.npz b.npz --map a.npz", 2, "a.npz: not UTF-8"),
        ("a.npz a.npz --rtol nan", 2, "rtol must be a finite number"),
        ("a.npz gone.npy", 2, "gone.npy: no such file"),
        ("x.bin x.bin --shape 1,5,7 --dtype half", 0, "float16[1,5,7]"),
        ("x.bin x.bin --shape wide", 2, "is not like 1x84x8400"),
        ("x.bin x.bin --dtype flaot16", 2, "did you mean 'float16'"),
        ("empty empty", 2, "empty: holds no dumps"),
    ],
)
def test_status_and_message(parity, tmp_path, arguments, status, words):
    (tmp_path / "map.json").write_text('{"x": "y"}\r\n', encoding="utf-8-sig")
    (tmp_path / "empty").mkdir()
    X.astype(np.float16).tofile("x.bin")
    code, text = parity(*arguments.split())
    assert code == status
    assert words in text


def test_names_stay_text_on_the_screen_and_the_page(parity, tmp_path):
    name = "<script>[bold]\x1b[2J"
    np.savez("c.npz", **{name: X, "<img>": X})
    np.savez("d.npz", **{name: X + 1})
    _, text = parity("c.npz", "d.npz", "--out", "out")
    assert "<script>[bold]\\x1b[2J" in text
    page = (tmp_path / "out/index.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<svg" in page
    assert not re.search(r"<script|<img|https?:|src=|href=", page)
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert (results["verdict"], len(results["findings"])) == ("fail", 2)


def test_out_keeps_foreign_files_and_no_stale_pass(parity, tmp_path):
    assert parity("a.npz", "a.npz", "--out", "out")[0] == 0
    assert parity("a.npz", "gone.npz", "--out", "out")[0] == 2
    assert not (tmp_path / "out/results.json").exists()
    (tmp_path / "index.html").write_text("mine")
    assert parity("a.npz", "a.npz", "--out", ".")[0] == 2
    assert (tmp_path / "index.html").read_text() == "mine"


def test_many_failures_fit_one_screen(parity):
    np.savez("c.npz", **{f"t{i}": X for i in range(300)})
    np.savez("d.npz", **{f"t{i}": -X for i in range(100, 400)})
    _, text = parity("c.npz", "d.npz")
    assert "200 different, 200 unmatched" in text
    assert len(text.splitlines()) < 30


def test_small_files_load_nothing_heavy(tmp_path):
    np.savez(tmp_path / "a.npz", engine=X, nms=X[0])
    command = [sys.executable, "-X", "importtime", "-m", "parity", "diff", tmp_path / "a.npz", tmp_path / "a.npz"]
    imported = set(re.findall(r"\| +(\w+)", subprocess.run(command, capture_output=True, text=True, check=True).stderr))
    assert "numpy" in imported
    assert not imported & {"torch", "numba", "llvmlite", "onnx", "onnxruntime", "cv2", "jinja2", "ml_dtypes"}
