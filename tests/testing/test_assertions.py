import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from parity.core.errors import InputError
from parity.testing import assert_detections_match, assert_tensors_close

X = np.random.default_rng(0).random((3, 5, 6), np.float32)
ROWS = np.float32([[10, 10, 50, 60, 0.9, 1], [100, 80, 160, 200, 0.6, 2], [300, 300, 340, 330, 0.255, 1]])


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def test_close_tensors_pass():
    assert_tensors_close(X + 1e-6, X[None])
    assert_tensors_close(torch.tensor(X, requires_grad=True).half(), X)
    assert_tensors_close(torch.tensor(X).bfloat16(), X)
    assert_tensors_close({"a": (X, X[0])}, {"a": [X, X[0]]})
    assert_tensors_close([[1, 2]], [[1, 2]])
    assert_tensors_close(X + 0.05, X, atol=0.1)
    assert_tensors_close(X[:0], X[:0], allow_empty=True)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (changed(X, (1, 2, 3), 7), X, "1 of 90 values are out of tolerance; [1, 2, 3] is 7.0, expected"),
        (changed(X, 0, np.nan), X, "30 NaN or infinite in the actual"),
        (X * np.nan, X * np.nan, "90 NaN or infinite in the reference"),
        (np.ones((1, 6)), np.ones((3, 6)), "the shape is [1, 6], expected [3, 6]"),
        (np.uint8([1]), np.uint8([2]), "[0] is 1, expected 2"),
        (X * 1.01e-9, X * 1e-9, "out of tolerance"),
        (X.transpose(1, 2, 0), X, "transposed"),
        (X.astype("f2").view("u2"), X, "float16 saved as uint16"),
        ({"a": X}, {"a": X, "b": X}, "['b']: missing"),
        ([X, X], [X], "[1]: not expected"),
        (X[:0], X, "the shape is"),
        (X[:0], X[:0], "nothing was compared"),
        ({}, {}, "nothing was compared"),
    ],
)
def test_each_difference_in_tensors_fails(actual, expected, words):
    with pytest.raises(AssertionError, match=re.escape(words)):
        assert_tensors_close(actual, expected)


def test_matching_detections_pass():
    assert_detections_match(torch.tensor(ROWS).flip(0)[None], ROWS.tolist())
    assert_detections_match(changed(ROWS, (0, 0), 13), ROWS, pixels=4)
    assert_detections_match(ROWS[:2], ROWS, threshold=0.25)
    assert_detections_match([], ROWS[:0], allow_empty=True)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (ROWS[:2], ROWS, "lost: class 1 at [300.0, 300.0, 340.0, 330.0] scoring 0.255"),
        (ROWS[[0, 0, 1, 2]], ROWS, "3 kept, 1 new"),
        (changed(ROWS, (0, 0), 13), ROWS, "moved: class 1 at [13.0"),
        (changed(ROWS, (0, 4), 0.85), ROWS, "1 rescored"),
        (changed(ROWS, (0, 5), 3), ROWS, "1 reclassified"),
        (changed(ROWS, (0, 4), np.nan), changed(ROWS, (0, 4), np.nan), "1 lost, 1 new"),
        (ROWS[:, :5], ROWS, "[N,6] rows"),
        ([], ROWS, "3 lost"),
        ([], [], "nothing was compared"),
    ],
)
def test_each_difference_in_detections_fails(actual, expected, words):
    with pytest.raises(AssertionError, match=re.escape(words)):
        assert_detections_match(actual, expected)


def test_a_limit_that_would_pass_anything_is_refused():
    with pytest.raises(InputError, match="atol"):
        assert_tensors_close(X, -X, atol=np.nan)
    with pytest.raises(InputError, match="pixels"):
        assert_detections_match(ROWS, ROWS, pixels=np.inf)


def test_the_package_imports_them_only_on_demand():
    code = "import sys, parity.testing; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
