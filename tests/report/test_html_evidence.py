"""The evidence that a run saves for its report."""

from pathlib import Path

import cv2
import msgspec
import numpy as np
import pytest
from onnx import TensorProto

from parity import api
from parity.core.case import PreprocessSettings
from parity.core.evidence import LayerDetail, Photo
from parity.core.tensors import Sample, first
from parity.diagnose.checks.stage import StageCheck
from parity.graph.quantisers import Quantiser
from parity.measure.evidence.images import photograph
from parity.measure.evidence.inputs import input_pair
from parity.measure.evidence.layers import layer_detail
from parity.measure.evidence.pictures import Worst, heat_map
from parity.measure.evidence.results import MOST_DETECTIONS
from parity.models.job import Job
from parity.models.reference import Reference
from parity.stages.preprocess import Preprocess
from tests.edits import change_weights, convolutions, saved


def pixels(picture):
    return cv2.imdecode(np.frombuffer(picture, np.uint8), cv2.IMREAD_UNCHANGED)


def stored(value, shape):
    return msgspec.json.decode(msgspec.json.encode(value), type=shape)


def photo_of(model, stage, change):
    """The bundled model's first scene, with one stage's output changed."""
    reference = Reference(Job.of(model, limit=1))
    sample = reference.samples[0]
    right = reference.trace(sample)
    actual = right | {stage: {stage: change(first(right[stage]).copy())}}
    return stored(photograph(reference.pipeline, sample, right, actual), Photo), right


def test_only_the_worst_are_made_and_kept():
    worst, made = Worst(2), []
    for severity in (5, 1, 7, 2, 5):
        worst.offer(severity, lambda severity=severity: made.append(severity) or severity)
    assert (worst.items, made) == ([7, 5], [5, 1, 7])


def test_a_small_heat_map_keeps_a_lone_error():
    errors = np.zeros((1000, 500))
    errors[999, 0] = 3
    heat = heat_map(errors, 10)
    assert heat.peak == 3
    assert np.argwhere(pixels(heat.picture).max(2) > 100).tolist() == [[9, 0]]


def test_a_layer_detail_places_the_error_and_the_range():
    wanted = np.ones((1, 300, 4, 5), np.float32)
    wanted[0, 200, 3, 1] = 9
    quantiser = Quantiser("codes", None, (), TensorProto.UINT8, np.float32([0.01]), np.float32([0]), None, True)
    detail = stored(layer_detail("a", wanted, wanted.clip(0, 2.55), quantiser), LayerDetail)
    assert (detail.clip, detail.step, detail.span) == (pytest.approx((0, 2.55)), pytest.approx(0.01), (1, 9))
    assert (detail.reference_counts[-1], detail.actual_counts[-1], sum(detail.actual_counts)) == (1, 0, wanted.size)
    assert [(element.index, element.reference) for element in detail.worst] == [((0, 200, 3, 1), 9)]
    assert len(detail.channels) <= 128
    assert [(index, error) for index, error, _ in detail.channels if error] == [(200, pytest.approx(1.442, 1e-3))]
    assert np.argwhere(pixels(detail.heat.picture).max(2) > 100).tolist() == [[3, 1]]


@pytest.mark.parametrize("shape", [(), (3,), (1, 4), (1, 1, 1), (2, 3, 4), (1, 2, 3, 4, 5)])
@pytest.mark.parametrize(("right", "wrong"), [(1, np.nan), (-3e38, 3e38), (1e-45, 0), (0, np.inf), (3e38, -np.inf)])
def test_any_shape_and_value_survives_results_json(shape, right, wrong):
    detail = layer_detail("a", np.full(shape, right, np.float32), np.full(shape, wrong, np.float32))
    assert stored(detail, LayerDetail).worst[0].actual == (np.float32(wrong) if np.isfinite(wrong) else str(wrong))


def test_the_same_infinity_is_no_error():
    mask = np.float32([[[0, -np.inf]]])
    assert layer_detail("a", mask, mask).worst == []


def test_a_failing_preprocess_keeps_both_inputs_as_the_network_reads_them():
    stage = Preprocess(PreprocessSettings(mean=(0.5, 0.4, 0.3), std=(0.2, 0.2, 0.2), layout="nhwc"), (32, 32))
    check = StageCheck(None, stage)
    for red in (0, 100, 200, 50):
        sample = Sample(str(red), Path(), np.full((32, 32, 3), (0, 0, red), np.uint8))
        swapped = stage.reference(Sample("", Path(), sample.image[..., ::-1].copy()), {})
        check.add(sample, {}, stage.reference(sample, {}), swapped)
    worst, second = check.result().inputs
    assert (worst.image, second.image, worst.difference.peak) == ("200", "100", pytest.approx(200, abs=0.01))
    assert pixels(worst.reference)[0, 0].tolist() == pytest.approx([0, 0, 200], abs=4)
    assert pixels(worst.actual)[0, 0].tolist() == pytest.approx([200, 0, 0], abs=4)


@pytest.mark.parametrize(("shape", "drawn"), [((1, 3, 4, 6), True), ((1, 5, 7, 3), True), ((9,), False), ((0,), False)])
def test_an_input_of_another_shape_has_no_difference(shape, drawn):
    pair = input_pair(PreprocessSettings(), "a", "", np.zeros((1, 3, 8, 8)), np.full(shape, np.nan))
    assert (pair.actual is not None, pair.difference) == (drawn, None)


def test_boxes_are_marked_and_bounded():
    def crowd(rows):
        return np.vstack([rows[1:], [[n, 0, n + 0.5, 9, 0.26, 0] for n in range(99)], np.full((1, 6), np.nan)])

    photo, right = photo_of("yolov8", "restore", crowd)
    lost, *others = photo.detections
    assert (lost.change, lost.actual, {found.change for found in others}) == ("lost", None, {"new"})
    assert lost.reference.corners == pytest.approx(first(right["restore"])[0, :4], abs=0.06)
    assert (len(photo.detections), photo.left_out) == (MOST_DETECTIONS, len(first(right["restore"])) + 100 - 60)


def test_masks_lie_in_their_boxes_and_a_changed_one_is_marked():
    def spoil(masks):
        masks[-1] = np.roll(masks[-1], 20, 1)
        return masks

    photo, _ = photo_of("yolov8-seg", "masks", spoil)
    changed, *others = photo.detections
    assert (changed.change, {found.mask_iou for found in others}) == ("reshaped", {1})
    for found in others:
        points = np.reshape(found.reference.outline[0], (-1, 2))
        assert [*points.min(0), *points.max(0)] == pytest.approx(found.reference.corners, abs=0.05 * max(photo.size))


def test_pixels_that_change_class_are_marked():
    photo, _ = photo_of("unet", "decode", np.zeros_like)
    assert (photo.classes[0].label, photo.classes[0].actual) == (0, 1)
    coloured, striped = (pixels(picture)[..., 3] > 0 for picture in (photo.maps.reference, photo.maps.changed))
    assert striped.any()
    assert not (striped & ~coloured).any()
    assert not pixels(photo.maps.actual).any()


def test_predictions_are_those_that_the_target_reported():
    photo, right = photo_of("classifier", "decode", lambda rows: np.column_stack([rows[::-1, 0], rows[:, 1]]))
    rows = first(right["decode"])
    assert max(photo.classes, key=lambda share: share.reference).label == rows[0, 0]
    assert max(photo.classes, key=lambda share: share.actual).label == rows[-1, 0]


@pytest.mark.parametrize(("model", "stage"), [("yolov8-seg", "masks"), ("unet", "decode"), ("classifier", "decode")])
def test_a_misshapen_result_still_gives_a_photo(model, stage):
    assert photo_of(model, stage, lambda _: np.zeros(3))[0].picture


def test_a_run_saves_evidence_and_a_passing_layer_table_saves_none(tmp_path):
    reference = Reference(Job.of(limit=2))
    model = reference.graph.model
    node, weights = convolutions(model)[5], saved(model, tmp_path, "reference.onnx")
    options = {"weights": weights, "images": str(reference.samples[0].path.parent), "limit": 2, "out": tmp_path / "out"}
    api.run(onnx=saved(change_weights(model, node, lambda values: values * 1.5), tmp_path), **options)
    (target,) = api.load_results(tmp_path / "out").targets
    detailed = [layer for layer in target.layers if layer.detail]
    assert (len(detailed), [layer.name for layer in detailed if layer.wrong]) == (4, [node.name])
    for layer in detailed:
        with np.load(tmp_path / "out" / layer.dump) as dump:
            assert dump["actual"].size == sum(layer.detail.actual_counts)
    assert all(image.photo.detections for image in target.images)

    (target,) = api.layers(onnx=weights, **options).targets
    assert target.status == "pass"
    assert not any(layer.detail or layer.dump for layer in target.layers)
