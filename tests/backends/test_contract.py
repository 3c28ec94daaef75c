"""What every backend owes every stage. A new backend is added to these by registering it."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from parity.backends import BACKENDS
from parity.core.case import Case, DecodeSettings, NmsSettings, PreprocessSettings
from parity.core.tensors import Sample
from parity.stages.decode import Decode
from parity.stages.heads import DecodedHead
from parity.stages.nms import Nms, greedy
from parity.stages.preprocess import Preprocess
from parity.stages.restore import Restore

ON_THE_CPU = ("torch", "onnxruntime")
RESIZES = [
    PreprocessSettings(),
    PreprocessSettings(sampling="cubic", pad_value=127, centered=False, channels="bgr"),
    PreprocessSettings(fit="stretch", sampling="nearest", layout="nhwc"),
    PreprocessSettings(fit="crop", crop_fraction=0.875, antialias=True, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25)),
]


@pytest.fixture(params=[pytest.param(n, marks=() if n in ON_THE_CPU else pytest.mark.gpu) for n in BACKENDS.names()])
def backend(request):
    return request.param


@cache
def function(backend, stage):
    return BACKENDS.load(backend)(Case(family="yolov8")).stage(stage)


def noise(height, width):
    return Sample("noise", Path(), np.random.default_rng(1).integers(256, size=(height, width, 3), dtype=np.uint8))


def check(backend, stage, trace, sample=None):
    sample = sample or noise(30, 50)
    expected, actual = stage.reference(sample, trace), function(backend, stage)(sample, trace)
    assert stage.compare(expected, actual, sample, trace).problem is None
    return expected[stage.name], actual[stage.name]


def crowd(seed, count):
    rng = np.random.default_rng(seed)
    corner = rng.integers(0, 200, (count, 2))
    scores, classes = rng.permutation(count) / max(count, 1), rng.integers(3, size=count)
    return np.column_stack([corner, corner + rng.integers(20, 90, (count, 2)), scores, classes]).astype(np.float32)


@pytest.mark.parametrize("settings", RESIZES, ids=lambda settings: f"{settings.fit}-{settings.sampling}")
def test_preprocess(backend, settings):
    for size in [(1, 1), (96, 96), (37, 211), (333, 100), (97, 96)]:
        check(backend, Preprocess(settings, (96, 96)), {}, noise(*size))


@pytest.mark.parametrize("multi_label", [False, True])
def test_decode(backend, multi_label):
    head = np.random.default_rng(2).uniform(0, 0.4, (1, 9, 200)).astype(np.float32)
    head[:, :4] *= 500
    stage = Decode(DecodeSettings(multi_label=multi_label), DecodedHead((head.shape,)))
    assert len(check(backend, stage, {"engine": {"output0": head}})[1]) > 50
    assert len(check(backend, stage, {"engine": {"output0": head * 0}})[1]) == 0


@pytest.mark.parametrize("count", [0, 1, 70, 1500])
def test_nms_is_exactly_greedy(backend, count):
    np.testing.assert_array_equal(*check(backend, Nms(NmsSettings(0.5)), {"decode": {"decode": crowd(count, count)}}))


def test_nms_follows_a_long_chain_of_suppression(backend):
    chain = np.array([[2 * i, 0, 2 * i + 10, 10, 1 - i / 100, 0] for i in range(41)], np.float32)
    np.testing.assert_array_equal(check(backend, Nms(NmsSettings(0.5)), {"decode": {"decode": chain}})[1], chain[::2])


def test_nms_keeps_an_overlap_exactly_at_the_threshold(backend):
    pair = np.array([[0, 0, 10, 10, 0.9, 0], [0, 0, 10, 5, 0.8, 0]], np.float32)
    assert len(check(backend, Nms(NmsSettings(0.5)), {"decode": {"decode": pair}})[1]) == 2


@pytest.mark.parametrize("count", [0, 40])
def test_restore(backend, count):
    stage = Restore(Preprocess(PreprocessSettings(), (256, 256)))
    np.testing.assert_allclose(*check(backend, stage, {"nms": {"nms": crowd(0, count)}}), atol=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_the_reference_nms_is_torchvisions(seed):
    rows = crowd(seed, 400)
    boxes = torch.tensor(rows)
    kept = batched_nms(boxes[:, :4], boxes[:, 4], boxes[:, 5], 0.45)[:100]
    np.testing.assert_array_equal(greedy(rows, NmsSettings(0.45, max_detections=100)), rows[kept])
