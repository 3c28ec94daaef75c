"""Files that version 0.1.0 wrote, on the bundled YOLOv8 and on generated scenes. Never write them again.

`run` checked a file with one wrong convolution, `gate` wrote the baseline from the case file that `parity init` made,
`repair` mended ONNX Runtime's default INT8, and the dumps are ONNX Runtime's at 96 pixels. The largest are xz-packed.
"""

import json
import lzma
import shutil
from pathlib import Path

import msgspec
import pytest
from msgspec import toml

from parity import api
from parity.models.job import Job
from tests.gating import detector


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("0.1.0"), tmp_path / "stored")
    for packed in list(folder.rglob("*.xz")):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
        packed.unlink()
    return folder


def lost(written, read, place=""):
    """Where `read` lacks or changes something of `written`. Keys may be added."""
    if isinstance(written, dict) and isinstance(read, dict):
        return [at for key in written for at in lost(written[key], read.get(key, ...), f"{place}.{key}")]
    if isinstance(written, list) and isinstance(read, list) and len(written) == len(read):
        return [
            at for index, pair in enumerate(zip(written, read, strict=True)) for at in lost(*pair, f"{place}[{index}]")
        ]
    return [] if written == read else [place]


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def test_a_dropped_or_changed_value_is_noticed():
    assert lost({"a": [{"b": None}], "c": 1, "d": 2}, {"a": [{}], "c": 0, "d": 2, "new": 3}) == [".a[0].b", ".c"]


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("run", "at /detect/score.2/score.2.2/Conv"),
        ("gate", "mAP50-95 drops by"),
        ("repair", "Within the goal of 0.05"),
    ],
)
def test_results_open_whole_and_draw_their_page(stored, command, shown):
    written = json.loads((stored / command / "results.json").read_bytes())
    assert lost(written, as_json(api.load_results(stored / command))) == []
    assert shown in api.report(stored / command).read_text()


def test_the_case_file_keeps_its_meaning(stored):
    (stored / "model.onnx").touch()
    paths = {"weights": "model.onnx", "images": "images", "labels": "labels"}
    written = toml.decode((stored / "case.toml").read_text()) | {key: str(stored / name) for key, name in paths.items()}
    assert lost(written, as_json(Job.of(stored / "case.toml").case)) == []


def test_the_baseline_is_accepted_and_the_old_output_folder_is_reused(stored):
    detector(stored, "model.onnx")
    options = {"backend": "onnxruntime", "precision": "fp32", "baseline": stored / "baseline.json"}
    results = api.gate(stored / "case.toml", out=stored / "gate", **options)
    baseline = results.targets[0].accuracy.baseline
    assert (results.verdict, baseline.status) == ("pass", "pass")
    assert "the settings" not in baseline.changes


def test_every_stage_of_the_dumps_passes(stored):
    results = api.run(dumps=stored / "dumps", images=stored / "images", limit=1, imgsz=96, out=stored / "out")
    assert [stage.status for stage in results.targets[0].stages] == ["pass"] * 5
