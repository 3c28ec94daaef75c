"""Replay and blame on the GPU give what they give on the CPU."""

import numpy as np
import pytest
import torch

from parity.diagnose.blame import blame
from parity.graph.convert import to_float_type
from parity.graph.lower import to_qdq
from parity.graph.model import Graph
from parity.graph.replay import Replay
from parity.models.job import Job
from parity.models.reference import Reference

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def reference(data, photos):
    return Reference(Job.of("yolov8", weights=data / "models" / "yolov8n.pt", images=photos, imgsz=320, limit=4))


def test_replay_is_strict_fp32(reference):
    feeds = reference.graph_feeds(reference.example)
    (got,), (wanted,) = (Replay(reference.graph, device).run(feeds).values() for device in ("cuda", "cpu"))
    assert got.is_cuda
    np.testing.assert_allclose(got.cpu(), wanted, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_replay_never_waits_for_the_device(reference, precision):
    replay = Replay(to_qdq(reference.converted(precision)), "cuda")
    feeds = replay.inputs(reference.graph_feeds(reference.example))
    replay.run(feeds)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (output,) = replay.run(feeds).values()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.isfinite().all()


def test_blame(reference, data):
    cases = [(sample, reference.trace(sample)) for sample in reference.samples]
    broken = Graph.load(data / "deployed" / "yolov8n_320_qdq.onnx")
    first = blame(reference.graph, broken, reference.pipeline, cases, "cuda").findings[0]
    assert (first.layer, first.cause) == ("/model.22/Concat_5", "shared-scale")
    assert not blame(
        reference.graph, to_float_type(reference.graph, "fp16"), reference.pipeline, cases, "cuda"
    ).findings
