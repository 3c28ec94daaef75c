"""What stages declare of themselves, and the type of their detections."""

import numpy as np

from parity.core.case import Case
from parity.core.detections import Columns, Detections
from parity.core.tensors import Sample
from parity.stages.heads import DecodedHead
from parity.stages.instances import InstancePipeline


def test_named_parts_are_views_of_the_rows():
    found = Detections(np.arange(28, dtype=np.float32).reshape(2, 14), Columns(keypoints=2))
    assert found.scores.tolist() == [4, 18] and found.classes.tolist() == [5, 19]
    assert found.keypoints[1].tolist() == [[20, 21, 22], [23, 24, 25]] and found.coefficients[0].tolist() == [12, 13]
    found.keypoints[..., 0] = -1
    assert found.rows[0, [6, 9]].tolist() == [-1, -1]


def test_a_stage_needs_only_the_stages_that_it_declares(tmp_path):
    pipeline = InstancePipeline(Case("yolov8-seg"), (32, 32), DecodedHead(((1, 9, 21),), 3), (1, 3, 8, 8))
    sample, random = Sample("a", tmp_path, np.zeros((20, 30, 3), np.uint8)), np.random.default_rng(0)
    outputs = {"rows": random.random((1, 9, 21), np.float32) * 9, "prototypes": random.random((1, 3, 8, 8), np.float32)}
    trace = pipeline.trace(sample, pipeline.before.reference(sample, {}), outputs)
    for name, stage in pipeline.stages.items():
        alone = stage.reference(sample, {earlier: trace[earlier] for earlier in pipeline.reads(name)})
        np.testing.assert_array_equal(alone[name], trace[name][name])
    assert pipeline.reads("masks") == ["engine", "nms"] and pipeline.reads("engine") == ["preprocess"]
    rows, size = pipeline.arguments("restore", sample, trace)
    assert rows.shape[1] == 6 and size == (20, 30) and not np.shares_memory(rows, trace["nms"]["nms"])
