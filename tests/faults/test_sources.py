"""Faults of the pixels before the resize, of NMS's class offset and of the input size; and sound JPEG decoders."""

import cv2
import numpy as np
import pytest

from parity.core.case import PreprocessSettings
from parity.core.tensors import Sample
from parity.diagnose.causes.preprocess import fit_recipe
from parity.stages.heads import DecodedHead
from parity.stages.preprocess import Preprocess
from tests.faults.deployment import Deployment
from tests.faults.suite import Rig, named
from tests.faults.test_rows import SIZE, causes, crowd

STAGE = Preprocess(PreprocessSettings(), (320, 320))


def by_ffmpeg(path):
    return cv2.VideoCapture(str(path), cv2.CAP_FFMPEG).read()[1]


def through_yuv(image, code):
    """OpenCV writes limited-range BT.601, with colour planes of half the size."""
    even = np.pad(image, [(0, len(image) % 2), (0, image.shape[1] % 2), (0, 0)], "edge")
    planes = cv2.cvtColor(even, cv2.COLOR_BGR2YUV_I420)
    if code is None:  # Read as full range.
        u, v = planes[len(even) :].reshape(2, len(even) // 2, -1).repeat(2, 1).repeat(2, 2)
        whole = cv2.cvtColor(np.dstack([planes[: len(even)], v, u]), cv2.COLOR_YCrCb2BGR)
    else:
        whole = cv2.cvtColor(planes, code)
    return whole[: len(image), : image.shape[1]]


def as_bt709(image):
    """Written with BT.709's weights and read with BT.601's."""
    blue, green, red = np.moveaxis(np.float32(image), 2, 0)
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    u, v = (blue - luma) / 1.8556, (red - luma) / 1.5748
    return np.uint8(
        np.dstack([luma + 1.772 * u, luma - 0.3441 * u - 0.7141 * v, luma + 1.402 * v]).round().clip(0, 255)
    )


def plain(image, **switches):
    return Deployment(None, 320, **switches).preprocess(image)


PORTS = {
    "FFmpeg": (lambda s: plain(by_ffmpeg(s.path)), []),
    "FFmpeg, BGR": (lambda s: plain(by_ffmpeg(s.path), bgr=True), ["channel-order"]),
    "FFmpeg, nearest": (lambda s: plain(by_ffmpeg(s.path), sampler="nearest"), ["resize-sampling"]),
    "FFmpeg, top left": (lambda s: plain(by_ffmpeg(s.path), position=0), ["pad-position"]),
    "limited as full": (lambda s: plain(through_yuv(s.image, None)), ["colour-matrix"]),
    "V before U": (lambda s: plain(through_yuv(s.image, cv2.COLOR_YUV2BGR_YV12)), ["colour-matrix"]),
    "BT.709 as BT.601": (lambda s: plain(as_bt709(s.image)), ["colour-matrix"]),
    "signed after the resize": (lambda s: np.uint8(plain(s.image) * 255 + 0.5).view(np.int8) / 255, ["integer-wrap"]),
    "signed before it": (lambda s: plain(np.float32(s.image.view(np.int8))), ["integer-wrap"]),
    "cubic": (lambda s: plain(s.image, sampler="cubic"), ["resize-sampling"]),
}


@pytest.mark.parametrize("port", PORTS)
def test_real_photos(photos, port):
    make, expected = PORTS[port]
    for path in sorted(photos.glob("*.jpg"))[:3]:
        sample = Sample(path.stem, path, cv2.imread(str(path)))
        recipe = fit_recipe(STAGE, sample, np.float32(make(sample)))
        assert recipe and [cause.name for cause in recipe.causes()] == expected, path.name


def test_another_decoder_behind_final_boxes_passes_and_says_what_may_hide(rig, tmp_path):
    for name, image in rig.images.items():
        cv2.imwrite(str(tmp_path / f"{name}.jpg"), image)
    jpeg = Rig(tmp_path / "rig", rig.network.modules[False], sorted(tmp_path.glob("*.jpg")), 320)
    jpeg.images = {name: by_ffmpeg(tmp_path / f"{name}.jpg") for name in jpeg.images}
    results = jpeg.check(jpeg.dumps(), ["restore"])
    assert results.verdict == "pass" and any("dump preprocess and engine" in n for n in results.targets[0].notes)
    assert named(jpeg.check(jpeg.dumps(bgr=True), ["restore"])) == [("preprocess", "channel-order")]


@pytest.mark.parametrize("stages", [["preprocess", "engine", "restore"], ["engine"], ["restore"]], ids="-".join)
def test_dumps_of_another_input_size(rig, stages):
    dumps = {name: Deployment(rig.network, 256)(image) for name, image in rig.images.items()}
    assert named(rig.check(dumps, stages)) == [("preprocess", "input-shape")]


def offset_nms(rows, corner, size, left_in=False):
    rects = np.hstack([rows[:, :2] + rows[:, 5:] * corner, rows[:, 2:4] - rows[:, :2] + rows[:, 5:] * size])
    kept = rows[np.ravel(cv2.dnn.NMSBoxes(rects.tolist(), rows[:, 4].tolist(), 0, 0.7))]
    kept[:, :4] += kept[:, 5:] * corner * left_in
    return kept


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [((7680, 0), []), ((4096, 4096), ["class-offset"]), ((1, 0), ["class-offset"]), ((4096, 0, 1), ["class-offset"])],
)
def test_class_offsets(offsets, expected):
    traces = [crowd(np.random.default_rng(seed)) for seed in range(3)]
    traces = [trace | {"nms": offset_nms(trace["decode"], *offsets)} for trace in traces]
    assert [finding.cause for finding in causes(DecodedHead(((1, 7, 200),)), ["nms"], traces)] == expected


def test_misread_corners_are_not_called_a_threshold():
    rows = np.float32([[50, 50, 80, 80, 0.9, 0], [55, 55, 85, 85, 0.8, 0], [5, 5, 20, 20, 0.5, 0]])
    trace = {"engine": [], "decode": rows, "nms": Deployment(None, SIZE, nms_boxes="as rect").nms(rows)}
    (finding,) = causes(DecodedHead(((1, 7, 200),)), ["nms"], [trace] * 2)
    assert finding.cause == "unknown" and {"box-format", "iou-threshold"} <= set(finding.evidence["rivals"])
