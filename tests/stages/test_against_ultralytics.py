"""The reference's stages are Ultralytics' own."""

from pathlib import Path

import numpy as np
import pytest
import torch
from ultralytics.data.augment import LetterBox
from ultralytics.utils.nms import non_max_suppression
from ultralytics.utils.ops import scale_boxes

from parity.core.case import PreprocessSettings
from parity.core.tensors import Sample
from parity.models.job import Job
from parity.models.reference import Reference
from parity.stages.preprocess import Preprocess
from parity.stages.restore import Restore

SIZES = [(480, 640), (641, 427), (1, 1), (3, 999), (640, 640), (1080, 1920), (333, 500), (639, 640)]


@pytest.mark.parametrize("canvas", [(640, 640), (384, 672)])
@pytest.mark.parametrize("size", SIZES)
def test_letterbox_and_its_inverse(size, canvas):
    rng = np.random.default_rng(0)
    sample = Sample("noise", Path(), rng.integers(256, size=(*size, 3), dtype=np.uint8))
    stage = Preprocess(PreprocessSettings(), canvas)
    theirs = LetterBox(canvas, auto=False)(image=sample.image)[..., ::-1].transpose(2, 0, 1)[None]
    np.testing.assert_array_equal(stage.reference(sample, {})["preprocess"], theirs.astype(np.float32) / 255)

    rows = rng.uniform(-20, 700, (50, 6)).astype(np.float32)
    ours = Restore(stage).reference(sample, {"nms": {"nms": rows}})["restore"]
    np.testing.assert_allclose(ours[:, :4], scale_boxes(canvas, torch.tensor(rows[:, :4]), size), atol=1e-3)


@pytest.mark.parametrize(("threshold", "multi_label"), [(0.25, False), (0.001, True)])
def test_decode_and_nms_on_real_outputs(data, photos, threshold, multi_label):
    decode = {"score_threshold": threshold, "multi_label": multi_label}
    reference = Reference(Job.of(weights=data / "models/yolov8n.pt", images=photos, limit=4, imgsz=320, decode=decode))
    found = 0
    for sample in reference.samples:
        trace = reference.trace(sample)
        # Ultralytics shifts each class's boxes far apart, which in float32 rounds them enough to flip an overlap.
        head = torch.tensor(trace["engine"]["output0"]).double()
        (theirs,) = non_max_suppression(head, threshold, 0.7, multi_label=multi_label, max_time_img=60)
        np.testing.assert_allclose(trace["nms"]["nms"], theirs, atol=1e-3)
        found += len(theirs)
    assert found > 5
