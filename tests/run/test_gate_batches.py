"""The batched path, on the GPU and with its kernels emulated, against one image at a time."""

import numpy as np
import pytest
import torch

from parity.commands.gate import batches
from parity.commands.gate.data import GateData
from parity.commands.gate.measure import REFERENCE, Measurer
from parity.compare.detections import match
from parity.execute.plan import plan_targets
from parity.models.job import Job
from parity.models.reference import Reference
from tests.backends.cuda_emulator import machine  # noqa: F401


@pytest.mark.parametrize("backend", ["torch", "cuda"])
def test_batches_give_the_same_detections(monkeypatch, machine, backend):  # noqa: F811
    if (backend, machine) == ("cuda", "emulated"):
        pytest.skip("emulated convolutions are too slow")
    monkeypatch.setattr(batches, "_MOST_IMAGES", 2)
    job = Job.of(backend=backend, precision="fp32", limit=3, gate={"engine_only": True})
    measurer = Measurer(GateData(Reference(job)), plan_targets(job)[0])
    work = [(name, (REFERENCE, measurer.side)) for name in measurer.data.samples.names]
    assert all(batches.can_batch(measurer, side) for side in work[0][1])
    for together, alone in zip(measurer._in_batches(work), measurer._in_turn(work), strict=True):
        for got, wanted in zip(together, alone, strict=True):
            matches = match(wanted.rows(6), got.rows(6))
            assert got.size == wanted.size
            assert len(matches.left) >= max(len(wanted.rows(6)) - 1, 1)
            np.testing.assert_allclose(*matches.pairs, atol=0.01)


def test_a_model_that_mixes_a_batch_up_gets_one_image_at_a_time():
    images = torch.rand(2, 3, 4, 4)
    assert batches._takes_batches(lambda x: [x * 2], images)
    assert not batches._takes_batches(lambda x: [x[:1].expand_as(x)], images)
    assert not batches._takes_batches(lambda x: [x.view(1, 48)], images)
