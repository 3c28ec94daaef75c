"""Each family with its bundled weights, at FP32 and FP16, on every backend."""

import pytest

from parity import api
from tests.families import transformer

pytestmark = pytest.mark.gpu

BACKENDS = ("torch", "onnxruntime", "tensorrt", "cuda")
CASES = [
    *((name, False) for name in ("yolov5", "yolov3", "yolov8-seg", "unet", "classifier")),
    ("yolov8", True),
    ("custom", False),
]


@pytest.mark.parametrize(("family", "raw"), CASES, ids=[name + "-raw" * raw for name, raw in CASES])
def test_every_backend_passes(family, raw, tmp_path):
    own = {"weights": transformer.build(), "images": transformer.write_texts(tmp_path)} if family == "custom" else {}
    options = {"backend": BACKENDS, "precision": "fp32,fp16", "limit": 2, "out": tmp_path / "out"}
    results = api.run(family, decode={"raw": raw}, **options, **own)
    for target in results.targets:
        print(target.name, target.status, [(stage.name, stage.status, stage.summary) for stage in target.stages])
    assert results.verdict == "pass", (results.reason, results.findings)
    assert {target.backend for target in results.targets} == set(BACKENDS)
    assert all(stage.status == "pass" for target in results.targets for stage in target.stages)
