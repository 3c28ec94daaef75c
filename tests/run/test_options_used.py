"""An option that was given is used or refused, and never ignored."""

import pytest

from parity import api
from parity.core.errors import InputError
from parity.io.out import OutFolder
from parity.run.job import Job
from parity.run.plan import plan_targets
from parity.run.reference.model import Reference
from parity.run.repair.run import RepairRun
from parity.run.repair.workshop import check_study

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
