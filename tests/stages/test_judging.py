"""Each stage's check passes what is merely different, and fails what is wrong."""

from pathlib import Path

import numpy as np
import pytest

from parity.core.case import DecodeSettings, NmsSettings, PreprocessSettings
from parity.core.tensors import Sample
from parity.stages.boxes import compare_rows
from parity.stages.decode import Decode
from parity.stages.heads import DecodedHead
from parity.stages.nms import Nms
from parity.stages.preprocess import Preprocess
from parity.stages.restore import Restore

SAMPLE = Sample("noise", Path(), np.random.default_rng(0).integers(256, size=(50, 80, 3), dtype=np.uint8))
PREPROCESS = Preprocess(PreprocessSettings(), (64, 64))
ROWS = np.array([[10, 10, 30, 30, 0.9, 0], [11, 10, 31, 30, 0.9, 0], [40, 20, 60, 40, 0.5, 1]], np.float32)


def problem(stage, trace, actual):
    return stage.compare(stage.reference(SAMPLE, trace), {stage.name: actual}, SAMPLE, trace).problem


def with_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def test_preprocess_tolerates_one_grey_level_and_no_more():
    right = PREPROCESS.reference(SAMPLE, {})["preprocess"]
    assert problem(PREPROCESS, {}, right + 1 / 255) is None
    assert problem(PREPROCESS, {}, with_value(right, (0, 1, 5, 5), right[0, 1, 5, 5] + 2 / 255))
    assert problem(PREPROCESS, {}, with_value(right, (0, 1, 5, 5), np.nan))
    assert "expected" in problem(PREPROCESS, {}, right[:, :1])


@pytest.mark.parametrize(
    ("index", "value", "word"),
    [((2, 0), 41, "moved"), ((2, 4), 0.51, "rescored"), ((2, 5), 0, "reclassified"), ((2, 1), np.nan, "new")],
)
def test_a_changed_row_is_named(index, value, word):
    assert word in compare_rows(ROWS, with_value(ROWS, index, value)).problem


def test_order_and_half_precision_are_no_fault():
    rows = ROWS * np.array([20.01, 20.01, 20.01, 20.01, 1, 1], np.float32)
    assert compare_rows(rows, rows[::-1].astype(np.float16).astype(np.float32)).problem is None


def test_a_repeated_row_is_a_fault():
    assert "1 new" in compare_rows(ROWS, ROWS[[0, 1, 2, 2]]).problem


def test_decode_excuses_a_hair_and_a_tie_between_classes():
    head = np.array([[[20, 50], [20, 50], [10, 10], [10, 10], [0.8, 0.2501], [0.8, 0], [0.1, 0]]], np.float32)
    stage, trace = Decode(DecodeSettings(), DecodedHead((head.shape,))), {"engine": {"output0": head}}
    right = stage.reference(SAMPLE, trace)["decode"]
    np.testing.assert_allclose(right, [[15, 15, 25, 25, 0.8, 0], [45, 45, 55, 55, 0.2501, 0]])
    assert problem(stage, trace, right[:1]) is None
    assert problem(stage, trace, with_value(right, (0, 5), 1)) is None
    assert problem(stage, trace, with_value(right, (0, 5), 2))
    assert problem(stage, trace, right[1:])


def test_nms_accepts_either_winner_of_a_tie_but_not_both_or_neither():
    stage, trace = Nms(NmsSettings()), {"decode": {"decode": ROWS}}
    assert problem(stage, trace, ROWS[[1, 2]]) is None
    assert problem(stage, trace, ROWS)
    assert problem(stage, trace, ROWS[2:])
    assert problem(stage, trace, ROWS[:0])


def test_nms_rejects_a_weaker_winner():
    rows = with_value(ROWS, (1, 4), 0.8)
    assert problem(Nms(NmsSettings()), {"decode": {"decode": rows}}, rows[[1, 2]])


def test_restore_fails_on_one_network_pixel():
    stage, trace = Restore(PREPROCESS), {"nms": {"nms": ROWS[2:]}}
    shifted = stage.reference(SAMPLE, {"nms": {"nms": ROWS[2:] + np.float32([0, 1, 0, 1, 0, 0])}})["restore"]
    assert "moved" in problem(stage, trace, shifted)
