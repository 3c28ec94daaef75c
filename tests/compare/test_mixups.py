import ml_dtypes
import numpy as np
import pytest

from parity.compare.mixups import find_mixup

REFERENCE = np.random.default_rng(0).random((1, 3, 40, 56), np.float32)
HALF = REFERENCE.astype(np.float16)
SHAPE = REFERENCE.shape
CHANNELS_LAST = np.ascontiguousarray(REFERENCE.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("actual", "kind", "words"),
    [
        (CHANNELS_LAST, "layout", "axes [0, 2, 3, 1]"),
        (CHANNELS_LAST[0] + 1e-4, "layout", "axes [0, 2, 3, 1]"),
        (REFERENCE.transpose(0, 1, 3, 2), "layout", "axes [0, 1, 3, 2]"),
        (CHANNELS_LAST.reshape(SHAPE), "layout", "labelled [1, 3, 40, 56]"),
        (REFERENCE.reshape(1, 40, 56, 3).transpose(0, 3, 1, 2), "layout", "walked as [1, 40, 56, 3]"),
        (REFERENCE.reshape(-1), "layout", "same order"),
        (HALF.view(np.uint16), "dtype", "float16 saved as uint16"),
        (HALF.view(np.uint16).astype(np.float32), "dtype", "float16 bits converted"),
        (HALF.view(np.float32), "dtype", "float16 read as float32"),
        (np.concatenate([HALF.ravel(), HALF.ravel() * 0]).view(np.float32).reshape(SHAPE), "dtype", "float16 read as"),
        (REFERENCE.astype(ml_dtypes.bfloat16).view(np.uint16), "dtype", "bfloat16 saved as uint16"),
        (REFERENCE.view(np.uint8), "dtype", "float32 saved as uint8"),
        (REFERENCE.ravel().view(np.float16)[: REFERENCE.size].reshape(SHAPE), "dtype", "float32 read as float16"),
        (CHANNELS_LAST.astype(np.float16).view(np.uint16), "dtype", "uint16; transposed"),
    ],
)
def test_a_mixup_is_named_and_undone(actual, kind, words):
    mixup = find_mixup(REFERENCE, actual)
    assert mixup.kind == kind
    assert words in mixup.description
    np.testing.assert_allclose(mixup.restore(), REFERENCE, atol=4e-3)


def test_a_square_transpose_is_found_though_the_shape_hides_it():
    square = REFERENCE[0, 0, :, :40]
    assert find_mixup(square, square.T).axes == (1, 0)


@pytest.mark.parametrize(
    "actual",
    [REFERENCE, REFERENCE + 0.01, REFERENCE[:, ::-1], REFERENCE * 255, REFERENCE * np.nan, REFERENCE[:, :2], HALF[:0]],
)
def test_other_differences_are_no_mixup(actual):
    assert find_mixup(REFERENCE, actual) is None


def test_constant_and_scalar_tensors_are_no_mixup():
    assert find_mixup(np.zeros((4, 4)), np.zeros((4, 4)) + 1e-3) is None
    assert find_mixup(np.array(1.0), np.array(2.0)) is None
