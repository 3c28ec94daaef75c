"""The batched path, on the GPU and with its kernels emulated, against one image at a time."""

import numpy as np
import pytest
import torch

from parity.compare.detections import match
from parity.compare.stats_sums import to_stats
from parity.execute import device
from parity.execute.plan import plan_targets
from parity.execute.subject import RuntimeSubject
from parity.measure.records import REFERENCE, Recorder, Side
from parity.models.job import Job
from parity.models.reference import Reference
from tests.backends.cuda_emulator import machine  # noqa: F401


@pytest.mark.parametrize("backend", ["torch", "cuda"])
@pytest.mark.parametrize("comparing", [False, True])
def test_batches_give_the_same_detections(monkeypatch, machine, backend, comparing):  # noqa: F811
    if (backend, machine) == ("cuda", "emulated"):
        pytest.skip("emulated convolutions are too slow")
    monkeypatch.setattr(device, "_MOST_IMAGES", 2)
    job = Job.of(backend=backend, precision="fp32", limit=3)
    reference, plan = Reference(job), plan_targets(job)[0]
    subject, side = RuntimeSubject(reference, plan), Side(plan.name, ("engine",))
    recorder, sides = Recorder(reference, [subject], comparing), (REFERENCE, side)[comparing:]
    assert all(device.runs_on_device(reference, route) for one in sides for route in recorder.routes(one))

    def records(on_device):
        monkeypatch.setattr(Recorder, "_on_device", lambda *_: on_device)
        return list(recorder.records([(name, sides, 0) for name in reference.samples.names], sides))

    for together, alone in zip(records(True), records(False), strict=True):
        for one, other in zip(together, alone, strict=True):
            got, wanted = one.predictions, other.predictions
            assert one.agreement.counts == other.agreement.counts
            assert [to_stats(sums).relative_error < 1e-4 for sums in one.errors.values()] == [True] * 2 * comparing
            matches = match(wanted.rows(6), got.rows(6))
            assert got.size == wanted.size
            assert len(matches.left) >= max(len(wanted.rows(6)) - 1, 1)
            np.testing.assert_allclose(*matches.pairs, atol=0.01)


def test_a_model_that_mixes_a_batch_up_gets_one_image_at_a_time():
    images = torch.rand(2, 3, 4, 4)
    assert device._takes_batches(lambda x: [x * 2], images)
    assert not device._takes_batches(lambda x: [x[:1].expand_as(x)], images)
    assert not device._takes_batches(lambda x: [x.view(1, 48)], images)
