"""Each head's formula, against values worked out one cell at a time."""

import math

import numpy as np
import pytest

from parity.core.errors import InputError
from parity.core.tensors import TensorSpec, first
from parity.models.job import Job

DARKNET_ANCHORS = [(10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326)]
DARKNET_MASKS = {13: (6, 7, 8), 26: (3, 4, 5), 52: (0, 1, 2)}


def decode(family, outputs, **options):
    job = Job.of(family, **options)
    engine = {f"output{index}": np.ascontiguousarray(array, np.float32) for index, array in enumerate(outputs)}
    specs = tuple(TensorSpec(name, "float32", array.shape) for name, array in engine.items())
    assert job.family.fits(job.case, specs)
    rows = first(job.family.pipeline(job.case, specs).stages["decode"].reference(None, {"engine": engine}))
    return rows[np.argsort(-rows[:, 4])]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def planted_maps():
    """Silent maps for 416 pixels and 80 classes, with one object for each anchor box; and Darknet's reading of them."""
    random, maps, rows = np.random.default_rng(0), [], []
    for side, mask in DARKNET_MASKS.items():
        logits = np.full((1, 255, side, side), -9.0)
        for slot, anchor in enumerate(mask):
            row, column, label = *random.integers(side, size=2), random.integers(80)
            tx, ty, tw, th = logits[0, slot * 85 : slot * 85 + 4, row, column] = random.normal(size=4)
            objectness, certainty = random.uniform(1, 4, 2)
            logits[0, [slot * 85 + 4, slot * 85 + 5 + label], row, column] = objectness, certainty
            x, y = (column + sigmoid(tx)) / side * 416, (row + sigmoid(ty)) / side * 416
            w, h = DARKNET_ANCHORS[anchor][0] * math.exp(tw), DARKNET_ANCHORS[anchor][1] * math.exp(th)
            rows.append([x - w / 2, y - h / 2, x + w / 2, y + h / 2, sigmoid(objectness) * sigmoid(certainty), label])
        maps.append(logits)
    return maps, sorted(rows, key=lambda row: -row[4])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda maps: maps,
        lambda maps: [maps[1], maps[2], maps[0]],
        lambda maps: [level.transpose(0, 2, 3, 1) for level in maps],
        lambda maps: [level.reshape(1, 3, 85, *level.shape[2:]).transpose(0, 1, 3, 4, 2) for level in maps],
    ],
    ids=["coarsest first", "another order", "channels last", "an axis for the anchors"],
)
def test_yolov3_decodes_as_darknet_defines(arrange):
    maps, expected = planted_maps()
    np.testing.assert_allclose(decode("yolov3", arrange(maps)), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "box"), [("yolov3", [8, 3, 168, 93]), ("yolov5", [6, 3, 186, 93])], ids=["exp", "square"]
)
def test_one_box_worked_out(family, box):
    """Cell (row 1, column 2) at stride 32, anchor 80x90, with logits ln 3, 0, and ln 2 or ln 3, 0."""
    maps = [np.full((1, 6, side, side), -20.0) for side in (4, 8)]
    maps[0][0, :, 1, 2] = math.log(3), 0, math.log(2 if family == "yolov3" else 3), 0, 0, math.log(9)
    (row,) = decode(family, maps, imgsz=128, decode={"anchors": [[[80, 90]], [[8, 9]]]})
    np.testing.assert_allclose(row, [*box, 0.45, 0], atol=1e-4)


def test_strides_say_which_anchors_a_head_gets():
    maps, _ = planted_maps()
    groups = [DARKNET_ANCHORS[:3], DARKNET_ANCHORS[3:6], DARKNET_ANCHORS[6:]]
    usual, swapped = (
        decode("yolov3", maps, decode={"anchors": groups, "strides": s}) for s in ([8, 16, 32], [32, 16, 8])
    )
    np.testing.assert_array_equal(usual, decode("yolov3", maps))
    assert (np.abs(usual - swapped).max(1) > 1).sum() == 6
    with pytest.raises(InputError, match=r"`strides`.*\[4, 8, 16\]"):
        decode("yolov3", maps, decode={"strides": [4, 8, 16]})
    with pytest.raises(InputError, match=r"2 heads.*`anchors`"):
        decode("yolov3", maps[:2])


def test_a_yolov5_score_is_objectness_times_class():
    rows = np.zeros((1, 3 * (16 + 4 + 1), 7))
    rows[0, 5], rows[0, 6] = [20, 10, 8, 4, 0.5, 0.1, 0.8], [20, 10, 8, 4, 0.2, 0.1, 1.0]
    np.testing.assert_allclose(decode("yolov5", [rows], imgsz=32), [[16, 8, 24, 12, 0.4, 1]])
