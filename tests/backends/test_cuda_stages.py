"""The stages' kernels against the reference, on random and edge cases."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest

from parity.backends.cuda import CudaBackend, runtime, upload
from parity.backends.cuda.classes import pixel_classes, top_classes
from parity.backends.cuda.decode import decode
from parity.backends.cuda.letterbox import letterbox, restore
from parity.backends.cuda.masks import masks
from parity.backends.cuda.nms import nms
from parity.backends.cuda.rows import Rows
from parity.core.case import Case, DecodeSettings, NmsSettings, PreprocessSettings
from parity.core.errors import InputError, UnsupportedError
from parity.core.tensors import Sample, first
from parity.io.formats.buffers import dtype_named
from parity.stages.classes import TopFive
from parity.stages.decode import Decode
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import AnchorHead, DecodedHead, DistributionHead, Head, ObjectnessHead
from parity.stages.masks import Masks
from parity.stages.nms import greedy
from parity.stages.pixels import PixelClasses
from parity.stages.preprocess import Preprocess
from parity.stages.restore import unwarp
from tests.backends.cuda_emulator import machine  # noqa: F401

SIZES = [(1, 1), (1, 9), (2, 3), (37, 53), (48, 64), (96, 128), (60, 48), (131, 67), (333, 500), (640, 427)]


def picture(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def sample_of(image):
    return Sample("noise", Path("noise.png"), image)


def levels_off(stage, images):
    got = letterbox(images, stage).cpu().numpy()
    pairs = zip(map(sample_of, images), got, strict=True)
    return [stage.compare(stage.reference(s, {}), {"x": tensor[None]}, s, {}).severity for s, tensor in pairs]


def boxes(count, seed=0, classes=3, extras=0, field=300):
    rng = np.random.default_rng(seed)
    corner, size = rng.integers(0, field, (count, 2)), rng.integers(0, 60, (count, 2))
    scores = rng.integers(0, 200, count) / 200  # Many ties, as whole pixels give many overlaps of exactly a half.
    columns = [corner, corner + size, scores, rng.integers(0, classes, count), rng.random((count, extras))]
    return np.column_stack(columns).astype(np.float32)


@pytest.mark.parametrize(
    ("fit", "sampling", "antialias"),
    list(product(["letterbox", "stretch", "crop"], ["nearest", "bilinear", "cubic"], [False, True])),
)
def test_letterbox_matches_opencv_and_pillow_on_a_mixed_batch(fit, sampling, antialias):
    stage = Preprocess(PreprocessSettings(fit=fit, sampling=sampling, antialias=antialias, crop_fraction=0.9), (48, 64))
    exact = sampling == "nearest" or (sampling == "bilinear" and not antialias)
    assert max(levels_off(stage, [picture(*size) for size in SIZES])) <= (0 if exact else 1.001)


def test_letterbox_follows_every_convention_to_the_bit():
    settings = PreprocessSettings(
        centered=False, pad_value=7, channels="bgr", divisor=2, mean=(1, 2, 3), std=(0.5, 3, 7), layout="nhwc"
    )
    assert levels_off(Preprocess(settings, (33, 53)), [picture(33, 20), picture(9, 53)]) == [0, 0]


@pytest.mark.parametrize("antialias", [False, True])
def test_letterbox_takes_8k_and_slivers(antialias):
    wide = np.tile(picture(270, 480), (16, 16, 1))
    stage = Preprocess(PreprocessSettings(antialias=antialias), (31, 33))
    images = [picture(1, 7680), picture(4320, 1), wide[:1000, :1500] if antialias else wide]
    assert max(levels_off(stage, images)) <= 1.001


def test_letterbox_takes_views_and_device_images_through_threads(monkeypatch):
    monkeypatch.setattr(upload, "_SHARE_BYTES", 100)
    monkeypatch.setattr(upload, "THREADS", 3)
    stage = Preprocess(PreprocessSettings(), (32, 32))
    images = [picture(20 + i, 41 - i, i)[::-1, :, ::-1] for i in range(7)]
    mixed = [runtime.to_device(image) if i % 3 == 1 else image for i, image in enumerate(images)]
    one_by_one = np.concatenate([letterbox([image.copy()], stage).cpu().numpy() for image in images])
    np.testing.assert_array_equal(letterbox(mixed, stage).cpu().numpy(), one_by_one)


@pytest.mark.parametrize("image", [np.zeros((4, 4), np.uint8), np.zeros((4, 4, 3)), np.zeros((0, 4, 3), np.uint8)])
def test_letterbox_refuses_what_is_no_colour_image(image):
    with pytest.raises(InputError, match="must be"):
        letterbox([image], Preprocess(PreprocessSettings(), (8, 8)))


def test_restore_is_the_reference_inverse():
    stage = Preprocess(PreprocessSettings(), (320, 256))
    placements = [stage.placement(size) for size in [(1, 1), (333, 500), (4320, 7680), (99, 40)]]
    images = [boxes(count, count, extras=2) for count in (3, 70, 0, 5)]
    images[0][0, :3] = np.nan, np.inf, -np.inf
    for got, rows, placement in zip(
        restore(Rows.from_host(images), placements).to_host(), images, placements, strict=True
    ):
        np.testing.assert_array_equal(got, unwarp(rows[:, :6], placement))


@pytest.mark.parametrize(("multi_label", "extras", "anchors"), [(False, 0, 700), (True, 3, 129), (False, 2, 1)])
def test_decode_gives_the_reference_rows_in_order(multi_label, extras, anchors):
    head = DecodedHead(((1, 9 + extras, anchors),), extras)
    stage = Decode(DecodeSettings(score_threshold=0.75, multi_label=multi_label), head)
    outputs = np.random.default_rng(0).integers(0, 17, (4, 9 + extras, anchors)).astype(np.float32) / 16
    outputs[1, 4:9], outputs[2, 4:9], outputs[3, 6, ::3] = 0.75, 1, np.nan  # No rows; all rows; NaN scores.
    for got, output in zip(decode([outputs], stage).to_host(), outputs, strict=True):
        np.testing.assert_array_equal(got, first(stage.reference(None, {"engine": {"out": output[None]}})))


PRIORS = (((10, 13), (16, 30), (33, 23)), ((30, 61), (62, 45), (59, 119)))
HEADS = {
    "objectness": ObjectnessHead(((1, 300, 9),)),
    "v3": AnchorHead(((1, 27, 3, 5), (1, 27, 6, 10)), (32, 16), PRIORS, "exp"),
    "v3 nhwc": AnchorHead(((1, 3, 5, 27), (1, 6, 10, 27)), (32, 16), PRIORS, "exp", "nhwc"),
    "v5": AnchorHead(((1, 3, 6, 10, 9), (1, 3, 3, 5, 9)), (8, 16), PRIORS, "square", "nahwc"),
    "v8": DistributionHead(((1, 68, 12, 10), (1, 68, 6, 5)), (8, 16)),
}


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_decode_follows_each_heads_formula(name, multi_label):
    stage, rng = (
        Decode(DecodeSettings(score_threshold=0.4, multi_label=multi_label), HEADS[name]),
        np.random.default_rng(0),
    )
    outputs = [2 * rng.standard_normal((2, *shape[1:]), np.float32) for shape in stage.head.shapes]
    for image, got in enumerate(decode(outputs, stage).to_host()):
        wanted = first(stage.reference(None, {"engine": {i: output[image, None] for i, output in enumerate(outputs)}}))
        assert len(wanted) > 20
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-4)


def test_masks_are_cropped_and_cut_as_the_references():
    rng = np.random.default_rng(0)
    stage = Masks(DecodedHead(((1, 10, 9),), 4), (1, 4, 9, 13), (35, 52))
    prototypes = rng.standard_normal((3, 4, 9, 13), np.float32)
    images = [boxes(count, count, extras=4, field=40) for count in (12, 0, 3)]
    for rows in images:
        rows[:, :4] -= 7.5 * (np.arange(len(rows)) % 2)[:, None]
    images[2][:, :4] = [np.nan, -np.inf, np.inf, 20], [0, 0, np.nan, 9], [30, 30, 10, 10]
    painted = masks(Rows.from_host(images), prototypes, stage)
    for got, rows, basis in zip(painted, images, prototypes, strict=True):
        trace = {"engine": {"anchors": np.zeros((1, 10, 9)), "prototypes": basis[None]}, "nms": {"nms": rows}}
        np.testing.assert_array_equal(got.cpu().numpy(), first(stage.reference(None, trace)))
    assert painted[0].any()
    with pytest.raises(InputError, match="do not fit"):
        masks(Rows.from_host([boxes(2)] * 3), prototypes, stage)


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize(
    ("kind", "shape", "axis"),
    [
        (PixelClasses, (1, 5, 17, 19), [1]),
        (PixelClasses, (1, 17, 19, 5), [3]),
        (PixelClasses, (1, 1, 3, 9), [1]),
        (TopFive, (1, 1000), []),
        (TopFive, (1, 3), []),
        (TopFive, (1, 1), []),
    ],
)
def test_class_scores_with_ties_and_nan(kind, shape, axis, probabilities):
    stage = kind(shape, *axis, probabilities)
    scores = np.random.default_rng(0).integers(-4, 5, (3, *shape[1:])).astype(np.float32) / 4
    scores[1].flat[1::7], scores[2] = np.nan, scores[2] * 200
    batched = (top_classes if kind is TopFive else pixel_classes)(scores, stage).cpu().numpy()
    for got, output in zip(batched, scores, strict=True):
        trace = {"engine": {"out": output[None]}}
        np.testing.assert_allclose(got, first(stage.reference(None, trace)), rtol=1e-5, atol=1e-30)
        np.testing.assert_array_equal(got, first(CudaBackend(Case(family="any")).stage(stage)(None, trace)))


def test_decode_refuses_another_shape():
    with pytest.raises(InputError, match=r"\[1, 50, 9\]"):
        decode([np.zeros((1, 50, 9), np.float32)], Decode(DecodeSettings(), DecodedHead(((1, 9, 50),))))


@pytest.mark.parametrize(
    "settings",
    [
        NmsSettings(),
        NmsSettings(iou_threshold=0.5, max_detections=5000),
        NmsSettings(iou_threshold=0, class_agnostic=True),
    ],
)
def test_nms_is_greedy(settings):
    images = [boxes(count, count, extras=1, field=100) for count in (0, 1, 33, 512, 1100)]
    images[2][:5, 4] = np.nan, -0.0, 0.0, -1, np.inf
    images[2][5:8, 0] = np.nan, np.inf, 500
    for got, rows in zip(nms(Rows.from_host(images), settings).to_host(), images, strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(got, greedy(rows, settings))


@pytest.mark.parametrize(("threshold", "kept"), [(0.7, 2), (0.6999999, 1)])
def test_an_overlap_equal_to_the_threshold_does_not_suppress(threshold, kept):
    rows = np.array([[0, 0, 10, 10, 0.9, 0], [0, 0, 10, 7, 0.9, 0]], np.float32)
    (got,) = nms(Rows.from_host([rows]), NmsSettings(iou_threshold=threshold)).to_host()
    np.testing.assert_array_equal(got, rows[:kept])


def test_rows_without_a_class_column_are_refused():
    with pytest.raises(InputError, match=r"not torch.float32 \[1, 3, 5\]"):
        Rows.from_host([boxes(3)[:, :5]])


def test_nms_reaches_the_weakest_of_many_candidates(machine):  # noqa: F811
    rows = np.tile(np.float32([0, 0, 10, 10, 0.9, 0]), (30_001 if machine == "gpu" else 3001, 1))
    rows[7] = 50, 50, 60, 60, 0.01, 0
    np.testing.assert_array_equal(nms(Rows.from_host([rows]), NmsSettings()).to_host()[0], rows[[0, 7]])


@pytest.mark.parametrize("threshold", [0.9, 1.0], ids=["boxes", "no boxes"])
def test_the_backend_runs_a_whole_pipeline(threshold):
    case = Case(family="yolov8", decode=DecodeSettings(score_threshold=threshold, multi_label=True))
    pipeline, sample = DetectionPipeline(case, (32, 32), DecodedHead(((1, 7, 84),))), sample_of(picture(40, 50))
    output = np.random.default_rng(0).random((1, 7, 84), np.float32)
    output[:, :4] *= 32
    trace = {"engine": {"out": output}}
    for name, stage in pipeline.stages.items():
        trace[name] = CudaBackend(case).stage(stage)(sample, trace)
        assert stage.compare(stage.reference(sample, trace), trace[name], sample, trace).problem is None
    assert bool(len(first(trace["restore"]))) == (threshold < 1)


def test_a_head_without_a_kernel_is_unsupported():
    class Other(Head):
        classes = dense = parts = None

    with pytest.raises(UnsupportedError, match="Other"):
        CudaBackend(Case(family="other")).stage(Decode(DecodeSettings(), Other(((1, 5),))))


def test_masks_of_more_blocks_than_a_grid_is_high(machine):  # noqa: F811
    if machine != "gpu":
        pytest.skip("too slow to emulate")
    stage = Masks(DecodedHead(((1, 7, 9),), 1), (1, 1, 4, 4), (4320, 7680))
    rows = Rows.from_host([np.float32([[7000, 4300, 7680, 4320, 0.9, 0, 1]])])
    assert masks(rows, np.ones((1, 1, 4, 4), np.float32), stage)[0].sum() == 680 * 20


def test_rows_that_are_not_on_the_gpu_are_refused(monkeypatch):
    rows = Rows.from_host([boxes(3)])
    monkeypatch.setattr(runtime, "DEVICE", "cuda")
    with pytest.raises(InputError, match="on the GPU"):
        Rows(rows.values.cpu(), rows.counts)


def test_a_bfloat16_array_reaches_the_gpu():
    halves = np.float32([1.5, -3]).astype(dtype_named("bfloat16"))
    assert runtime.to_device(halves).tolist() == [1.5, -3]
