"""Each further task from end to end: sound targets pass, and a planted stage fault and a planted scale are found."""

from functools import cache

import numpy as np
import pytest

from parity import api
from parity.models.job import Job
from parity.models.reference import Reference
from tests import edits
from tests.families.tasks import LAYER, SETTINGS, Task


@cache
def options(family):
    images = Job.of().family.demo_scenes("val", 4) / "images"
    return {"weights": Task(family).eval(), "images": images, "limit": 2} | SETTINGS[family]


@cache
def reference(family):
    return Reference(Job.of(family, **options(family)))


def badly_scaled(family, folder):
    """Sound INT8, but for one scale that is 20 times too small."""
    graph = reference(family).converted("int8")
    (quantiser,) = (n for n in graph.consumers[graph.by_name[LAYER].output[0]] if n.op_type == "QuantizeLinear")
    model = graph.copy_model()
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == quantiser.input[1])
    scale.raw_data = (graph.constant(scale.name) / np.float32(20)).tobytes()
    return edits.saved(model, folder)


@pytest.mark.parametrize("family", SETTINGS)
def test_a_sound_target_passes_every_stage(family, tmp_path):
    results = api.run(family, backend="onnxruntime", precision="fp16", out=tmp_path, **options(family))
    assert results.verdict == "pass", (results.reason, results.findings)
    (target,) = results.targets
    assert [stage.status for stage in target.stages] == ["pass"] * 5
    assert target.agreement.counts["kept"] and target.coverage.compared > 90


@pytest.mark.parametrize("family", SETTINGS)
def test_a_planted_scale_is_named(family, tmp_path):
    results = api.run(family, onnx=badly_scaled(family, tmp_path), out=tmp_path / "out", **options(family))
    assert results.verdict == "fail"
    assert (results.findings[0].cause, results.findings[0].layer) == ("clipping", LAYER)
