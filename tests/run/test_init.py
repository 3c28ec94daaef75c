"""`parity init`."""

import shutil

import pytest
import torch
from msgspec import toml
from torch import nn
from typer.testing import CliRunner

from parity import api
from parity.cli.main import app
from parity.core.errors import InputError
from parity.models.job import Job
from parity.models.reference import Reference
from tests import edits
from tests.families import transformer


@pytest.mark.parametrize(
    ("file", "family"),
    [
        ("models/yolov8n-seg.pt", "yolov8-seg"),
        ("models/yolov5n.pt", "yolov5"),
        ("deployed/yolov5n_fp16.onnx", "yolov5"),
    ],
)
def test_family_size_and_classes_come_from_the_model(file, family, data, tmp_path):
    case = Job.of(api.init(data / file, tmp_path / "case.toml")).case
    assert (case.family, case.imgsz, len(case.names), case.names[9]) == (family, (640, 640), 80, "traffic light")


@pytest.mark.parametrize("family", ["yolov3", "unet", "classifier"])
def test_an_onnx_file_gets_its_family(family, tmp_path):
    bundled = Reference(Job.of(family))
    case = Job.of(api.init(edits.saved(bundled.graph.model, tmp_path), tmp_path / "case.toml")).case
    assert (case.family, case.imgsz, case.preprocess) == (family, bundled.case.imgsz, bundled.case.preprocess)


def test_the_file_runs_from_another_folder_and_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Softmax(1))
    model.names, model.imgsz = ['a "b"\nc', "back\\slash", "ü 🐈 " * 40], (32, 48)
    torch.save(model, "best.pt")
    shutil.copytree(Job.of("classifier").family.demo_scenes("val", 8) / "images", "my photos")
    done = CliRunner().invoke(app, ["init", "best.pt", "--images", "my photos", "--out", "cases/mine.toml"])
    assert done.exit_code == 0, done.exception
    file = tmp_path / "cases" / "mine.toml"
    written = file.read_text(encoding="utf-8")
    settings = toml.decode(written)
    assert (settings["names"], settings["imgsz"], settings["decode"]) == (
        model.names,
        [32, 48],
        {"probabilities": True},
    )
    with pytest.raises(InputError, match="exists already"):
        api.init("best.pt", file)
    assert file.read_text(encoding="utf-8") == written
    monkeypatch.chdir("my photos")
    assert api.run(file, backend="onnxruntime", precision="fp32", limit=1, out=tmp_path / "out").verdict == "pass"


def test_a_model_with_stored_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = api.init("tests.families.transformer:build", images=transformer.write_texts(tmp_path))
    assert file.name == "build.toml" and Job.of(file).case.family == "custom"


def test_nothing_is_written_for_a_model_that_fits_no_family(tmp_path):
    torch.save(nn.Sequential(nn.Flatten(1, 2)), tmp_path / "odd.pt")
    with pytest.raises(InputError, match=r"odd\.pt outputs.*--model custom"):
        api.init(tmp_path / "odd.pt", tmp_path / "odd.toml")
    assert not (tmp_path / "odd.toml").exists()
