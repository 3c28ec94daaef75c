"""The gate on the GPU, with real YOLOv8n on coco128."""

import pytest

from parity import api
from parity.backends import BACKENDS
from parity.core.case import Case
from parity.execute.device import DeviceExecutor

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_fp16_passes_in_batches_with_the_known_figure(data, photos, tmp_path, monkeypatch, backend):
    if reason := BACKENDS.load(backend)(Case(family="yolov8")).missing():
        pytest.skip(reason)
    batched, run = [], DeviceExecutor._target
    monkeypatch.setattr(DeviceExecutor, "_target", lambda *given: batched.append(len(given[-1])) or run(*given))
    results = api.gate(
        weights=data / "models" / "yolov8n.pt",
        images=photos,
        labels=data / "coco128" / "annotations" / "instances_train2017.json",
        backend=backend,
        precision="fp16",
        max_drop=0.015,
        gate={"engine_only": True, "cache": False},
        out=tmp_path,
    )
    assert results.verdict == "pass", results.reason or results.findings
    accuracy = results.targets[0].accuracy
    print(accuracy.summary, accuracy.reference_map, results.provenance.seconds)
    assert accuracy.reference_map == pytest.approx(0.4587, abs=0.002)
    assert batched == [32] * 4


def test_the_cuda_backends_own_stages_pass_and_cost_nothing(tmp_path):
    results = api.gate(backend="cuda", precision="fp32", limit=48, gate={"waterfall": True}, out=tmp_path)
    assert results.verdict == "pass", results.reason or results.findings
    steps = results.targets[0].accuracy.waterfall
    assert len(steps) == 5
    assert max(abs(step.drop) for step in steps) < 0.005
