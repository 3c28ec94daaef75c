"""Bad input ends in one line and status 2, and leaves nothing that reads as a pass."""

import ctypes
import re
import resource
import shlex
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from parity import api
from parity.core import cache
from tests.command import parity, pytest_front
from tests.gating import detector, scenes

PASSING_PAGE = "<title>Passes"
GOOD = ["--weights", "float.onnx", "--onnx", "float.onnx", "--images", "images", "--out", "out"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Good files, damaged ones, and a pass in `out`."""
    folder = tmp_path_factory.mktemp("files")
    for name in ("images", "empty", "text", "cut", "dumps/a"):
        (folder / name).mkdir(parents=True)
    photo = shutil.copy(min((scenes(8) / "images").iterdir()), folder / "images/a.jpg").read_bytes()
    model = detector(folder)
    torch.save(torch.nn.Conv2d(3, 3, 1), folder / "conv.pt")
    np.savez(folder / "dumps/a/engine.npz", output0=np.ones((1, 12, 1344), np.float32))
    (folder / "text/a.jpg").write_text("<html>Not found</html>")
    (folder / "cut/a.jpg").write_bytes(photo[:200])
    for whole, cut in [("float.onnx", "cut.onnx"), ("conv.pt", "cut.pt"), ("dumps/a/engine.npz",) * 2]:
        (folder / cut).write_bytes((folder / whole).read_bytes()[:700])
    for name in ("text.onnx", "text.pt", "text.pt2", "text.engine", "photos.zip", "text.toml"):
        (folder / name).write_text("<html>Not found</html>")
    assert api.run(weights=model, onnx=model, images=folder / "images", out=folder / "out").verdict == "pass"
    return folder


@pytest.fixture(autouse=True)
def here(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PARITY_DEBUG", raising=False)


def assert_refused(status, printed, cause):
    assert status == 2, printed
    assert len(re.findall(cause, printed)) == 1, printed
    assert len(printed.splitlines()) <= 5 and "PARITY_DEBUG" not in printed and "Error:" not in printed[:30], printed
    assert_no_pass()


def assert_no_pass():
    assert not Path("out/results.json").exists() or api.load_results("out").verdict == "error"
    assert not Path("out/index.html").exists() or PASSING_PAGE not in Path("out/index.html").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--images text", r"a\.jpg: not a readable image"),
        ("--images cut", r"a\.jpg: not a readable image"),
        ("--images empty", "empty: holds no"),
        ("--images photos.zip", r"photos\.zip: is an archive"),
        ("--onnx cut.onnx", r"cut\.onnx: not a readable ONNX"),
        ("--onnx conv.pt", r"conv\.pt: not a readable ONNX"),
        ("--onnx absent.onnx", r"absent\.onnx: no such file"),
        ("--weights text.onnx", r"text\.onnx: not a readable ONNX"),
        ("--weights cut.pt", r"cut\.pt: not a readable PyTorch"),
        ("--weights text.pt", r"text\.pt: not a readable PyTorch"),
        ("--weights text.pt2", r"text\.pt2: "),
        ("--model text.toml", r"text\.toml: not valid TOML"),
        ("--model classifier", "try --model yolov8"),
        ("--onnx ''", "onnx is empty"),
        ("--model ''", "unknown model family ''"),
        ("--dumps ''", "dumps is empty"),
        ("--limit 0", "limit: expected `int` >= 1"),
        ("--imgsz 6400", "imgsz 6400x6400 is past the limit"),
        ("--imgsz 640000", r"imgsz\[0\]: expected"),
        ("--imgsz large", "not like 640"),
        ("--imgsz 7", r"float\.onnx takes an input of .*, not \[1, 3, 7, 7\]"),
    ],
)
def test_a_bad_file_or_value(options, cause):
    assert_refused(*parity("run", *GOOD, *shlex.split(options)), cause)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--engine text.engine", r"text\.engine: not a TensorRT engine"),
        ("--dumps dumps", r"engine\.npz: "),
        ("--dumps empty", "empty: no dumps"),
    ],
)
def test_a_bad_deployment(options, cause):
    assert_refused(*parity("run", *GOOD[:2], *GOOD[4:], *options.split()), cause)


def test_no_end_of_scenes_is_generated():
    assert_refused(*parity("run", "--limit", 10**9, "--out", "out"), "lower --limit")


@pytest.mark.parametrize("command", ["layers", "gate", "repair", "study"])
def test_each_command_withdraws_the_last_pass(command):
    assert PASSING_PAGE in Path("out/index.html").read_text()
    assert_refused(*parity(command, *GOOD, "--limit", 0), "limit: expected")


def test_the_gate_replaces_no_link_with_its_summary():
    Path("link").symlink_to("conv.pt")
    assert parity("gate", *GOOD, "--markdown", "link") == (
        2,
        "error: link: is a link, folder or device; name a plain file\n",
    )
    assert Path("link").is_symlink()


def test_diff_withdraws_the_last_pass():
    assert_refused(*parity("diff", "dumps", "dumps", "--map", "text.toml", "--out", "out"), "no JSON object")


def test_pytest_withdraws_the_last_pass():
    status, printed = pytest_front("parity", *GOOD, "--onnx", "cut.onnx")
    assert status and printed.count("cut.onnx: not a readable ONNX") == 1
    assert_no_pass()


def test_a_case_file_with_a_wrong_key_withdraws_the_pass_in_its_own_folder():
    Path("case.toml").write_text('family = "yolov8"\nout = "out"\nlimt = 1')
    assert_refused(*parity("run", "--model", "case.toml"), "did you mean 'limit'")


@contextmanager
def disk_with_room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [0, 10_000])
def test_a_full_disk_under_out(room):
    with disk_with_room_for(room):
        ended = parity("run", *GOOD)
    assert_refused(*ended, r"out/\S+: cannot be written")
    assert parity("run", *GOOD)[0] == 0


def test_a_full_disk_under_the_cache(monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", "cache")
    with disk_with_room_for(10_000):
        ended = parity("run", *GOOD)
    assert_refused(*ended, "the cache cache: cannot be written .* set PARITY_CACHE")
    assert not list(cache.root().glob("*.partial"))


def test_a_cache_or_out_folder_that_cannot_be_made(monkeypatch):
    status, printed = parity("run", *GOOD, "--out", "conv.pt/out")
    assert (status, printed) == (2, "error: conv.pt/out: cannot be written (Not a directory); choose another --out\n")
    monkeypatch.setenv("PARITY_CACHE", "conv.pt/cache")
    assert_refused(*parity("run", *GOOD), "set PARITY_CACHE")


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(file.read_bytes().swapcase()), Path.unlink])
def test_a_damaged_cache_entry_is_built_again(monkeypatch, damage):
    monkeypatch.setenv("PARITY_CACHE", "cache")
    assert parity("run", *GOOD)[0] == 0
    stored = {file: file.stat().st_size for file in cache.root().glob("*/*") if not file.name.startswith(".")}
    assert stored
    for file in stored:
        damage(file)
    status, printed = parity("run", *GOOD)
    assert status == 0 and all(file.exists() for file in stored), printed


def test_a_build_that_fails_is_not_blamed_on_the_cache():
    with pytest.raises(OSError, match="absent"):
        cache.blob("test", "absent", lambda: ctypes.CDLL("absent.so"))


def _png_header(side):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", *GOOD, "--images", "huge.png"], r"huge\.png: more than the limit"),
        (["diff", "huge.npy", "huge.npy"], r"huge\.npy: .*limit"),
        (["diff", "huge.npz", "huge.npz"], r"huge\.npz: .*limit"),
    ],
)
def test_what_is_too_large_is_refused_within_little_memory(arguments, cause):
    shutil.rmtree("out")
    Path("huge.png").write_bytes(_png_header(40_000))
    with Path("huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**10,)})
    with zipfile.ZipFile("huge.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("huge.npy")
        archive.infolist()[0].file_size = 3 << 30
    capped = ["sh", "-c", 'ulimit -d 1500000; exec "$@"', "sh", sys.executable, "-m", "parity", *arguments]
    done = subprocess.run(capped, capture_output=True, text=True)
    assert_refused(done.returncode, done.stdout + done.stderr, cause)


@pytest.mark.parametrize(
    "words", ["layers --dumps out", "layers --max-drop 0", "study --labels out", "inputs --engine x"]
)
def test_a_command_takes_no_option_that_it_would_ignore(words):
    status, printed = parity(*words.split())
    assert status == 2 and "No such option" in printed
