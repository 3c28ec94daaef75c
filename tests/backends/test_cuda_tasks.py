"""The further tasks' kernels and programs against the reference."""

import numpy as np
import pytest

from parity.backends.cuda import CudaBackend
from parity.backends.cuda.detect import detect
from parity.core.case import Case, DecodeSettings, NmsSettings
from parity.core.detections import Columns
from parity.core.tensors import first
from parity.stages.base import eager
from parity.stages.detection import DetectionPipeline
from parity.stages.function import FunctionHead, FunctionPipeline, SplitHead
from parity.stages.heads import CellHead, DecodedHead
from parity.stages.oriented import OrientedNms
from parity.stages.ranked_heads import QueryHead, RowsHead
from tests.backends.cuda_emulator import machine  # noqa: F401
from tests.backends.test_cuda_stages import boxes, picture, sample_of

SIZE, ORIENTED = (32, 64), Columns(angle=True)
POSE, FLAT_POSE = Columns(keypoints=3, sigmas=(0.1,) * 3), Columns(keypoints=2, point_values=2, sigmas=(0.1,) * 2)
HEADS = {
    "pose": DecodedHead(((1, 15, 150),), 9, columns=POSE),
    "oriented": DecodedHead(((1, 8, 150),), 1, columns=ORIENTED),
    "yolox": CellHead(((1, 42, 8),), (8, 16, 32), ((4, 8), (2, 4), (1, 2))),
    "rows": RowsHead(((1, 150, 10),), 3, 4, columns=FLAT_POSE),
    "unit rows": RowsHead(((1, 150, 6),), 3, centred=True, size=SIZE),
    "softmax": QueryHead(((1, 150, 3), (1, 150, 4)), SIZE, "softmax"),
    "sigmoid": QueryHead(((1, 150, 4), (1, 150, 3)), SIZE, "sigmoid", True),
    "joined": QueryHead(((1, 150, 7),), SIZE, "none"),
    "function": FunctionHead(
        ((1, 150, 7),),
        "f",
        "",
        SplitHead(((1, 150, 4), (1, 150, 3))),
        lambda x: (x[0, :, :4].cumsum(1) * 9, x[0, :, 4:]),
    ),
}


def outputs_of(head, images):
    arrays = [np.random.default_rng(n).random((images, *shape[1:]), np.float32) for n, shape in enumerate(head.shapes)]
    if isinstance(head, DecodedHead):
        arrays[0][:, :4] *= 40
        arrays[0][:, 6:] *= np.float32(70 if head.columns.keypoints else 1)
    if isinstance(head, RowsHead):
        arrays[0][..., 5] = np.floor(arrays[0][..., 5] * 3)
        arrays[0][..., 6:] *= 70
    return arrays


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_each_stage_alone_and_a_batch_from_end_to_end(name, multi_label):
    head, case = HEADS[name], Case("test", decode=DecodeSettings(0.4, multi_label), nms=NmsSettings(0.5))
    pipeline = (FunctionPipeline if name == "function" else DetectionPipeline)(case, SIZE, head)
    samples, arrays = [sample_of(picture(50, 70)), sample_of(picture(90, 40))], outputs_of(head, 2)
    traces = [
        pipeline.finish(sample, {"engine": {str(n): array[slot : slot + 1] for n, array in enumerate(arrays)}})
        for slot, sample in enumerate(samples)
    ]
    for stage in pipeline.after:
        kernel = CudaBackend(case).stage(stage)(samples[1], traces[1])
        program = stage.run(eager(stage.program()), samples[1], traces[1])
        assert len(first(traces[1][stage.name])) > 3
        for actual in (kernel, program):
            np.testing.assert_allclose(first(actual), first(traces[1][stage.name]), 1e-5, 1e-4)
    if name != "function":
        found = detect(arrays, pipeline, [pipeline.before.placement(sample.size) for sample in samples]).to_host()
        for rows, trace in zip(found, traces, strict=True):
            np.testing.assert_allclose(rows, first(trace["restore"]), 1e-5, 1e-4)


@pytest.mark.parametrize(("count", "cap", "agnostic"), [(0, 300, False), (1200, 2000, False), (1200, 40, True)])
def test_oriented_nms_over_several_windows(count, cap, agnostic):
    stage = OrientedNms(NmsSettings(0.45, agnostic, cap), ORIENTED)
    trace = {"decode": {"decode": boxes(count, extras=1) + np.float32([0, 0, 1, 1, 0, 0, 0])}}
    wanted = first(stage.reference(None, trace))
    np.testing.assert_array_equal(first(CudaBackend(Case("test")).stage(stage)(None, trace)), wanted)
    np.testing.assert_array_equal(first(stage.run(eager(stage.program()), None, trace)), wanted)
