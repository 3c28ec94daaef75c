"""An option that was given is used or refused, and never ignored."""

import pytest

from parity import api
from parity.commands.repair.run import RepairRun
from parity.commands.repair.setup import check_study
from parity.commands.session import Run
from parity.core.errors import InputError
from parity.core.results import Target
from parity.execute.plan import plan_targets
from parity.io.out import OutFolder
from parity.models.job import Job
from parity.models.reference import Reference

QUICK = {"backend": "onnxruntime", "precision": "fp32", "limit": 8}


@pytest.fixture(scope="module")
def labels():
    return next(Reference(Job.of(limit=8)).samples[0].path.parent.parent.glob("*.json"))


def test_labels_add_the_gate_to_a_run(labels, tmp_path):
    results = api.run(labels=labels, out=tmp_path, **QUICK)
    assert (results.verdict, results.stages[-1]) == ("pass", "accuracy")
    assert results.targets[0].accuracy.map > 0.6
    assert api.run(labels=labels, gate={"floors": {"mAP50-95": 1.0}}, out=tmp_path, **QUICK).verdict == "fail"


def test_a_run_refuses_labels_that_are_not_there(tmp_path):
    with pytest.raises(InputError, match="absent"):
        api.run(labels=tmp_path / "absent.json", out=tmp_path, **QUICK)


def test_layers_refuses_dumps(tmp_path):
    with pytest.raises(InputError, match="reads no --dumps"):
        api.layers(dumps=tmp_path / "mine", out=tmp_path, **QUICK)


def test_an_engine_refuses_another_backend():
    with pytest.raises(InputError, match="only tensorrt"):
        plan_targets(Job.of(engine="model.engine", backend="tensorrt,onnxruntime"))


def test_a_study_keeps_the_last_repair(tmp_path):
    (repaired := OutFolder(tmp_path).claim("repaired.onnx")).touch()
    RepairRun(Job.of(out=tmp_path), check_study).clear()
    assert repaired.exists()


def test_calibration_that_nothing_uses_is_noted(labels, tmp_path):
    given = {"calibration": labels.parent / "images", "calibrator": "entropy", "out": tmp_path}
    results = api.layers(isolate=False, **given, **QUICK | {"limit": 1})
    assert results.verdict == "pass"
    assert results.notes[0].startswith("not used: --calibration and --calibrator")


@pytest.mark.parametrize(
    ("given", "backend", "status", "used"),
    [
        ({}, "onnxruntime", "fail", {"calibration", "calibrator"}),
        ({}, "onnxruntime", "skip", set()),
        ({"onnx": "int8.onnx"}, "onnxruntime", "pass", {"calibration"}),
        ({"dumps": "mine"}, "dumps", "pass", {"calibration"}),
    ],
)
def test_a_calibrator_is_used_only_by_int8_that_parity_makes(given, backend, status, used):
    target = Target(name="int8", status=status, backend=backend, precision="int8")
    assert Run(Job.of(**given)).calibration_used([target]) == used


def test_a_call_records_how_to_repeat_it(tmp_path):
    first = api.layers("yolov8", isolate=False, nms={"iou_threshold": 0.5}, out=tmp_path, **QUICK | {"limit": 1})
    assert "on 1 image from" in first.headline
    assert "isolate=False" in first.provenance.command
    (tmp_path / "results.json").unlink()
    exec(first.provenance.command)
    assert api.load_results(tmp_path).provenance.hashes == first.provenance.hashes
