import numpy as np
import pytest

from parity.compare.expected_ap import drop_terms, expected_drop

BOXES = np.array([[i * 200, 0, i * 200 + 100, 100, 0.95 - i / 25, i % 3] for i in range(20)], np.float32)


def drop(actual):
    return expected_drop(drop_terms(BOXES, actual))


def test_the_same_boxes_in_the_same_order_cost_nothing():
    assert drop(BOXES) == 0
    assert drop(BOXES * [1, 1, 1, 1, 0.5, 1]) == 0


def test_the_cost_grows_with_the_shift_until_all_is_lost():
    drops = [drop(BOXES + np.array([pixels, 0, pixels, 0, 0, 0])) for pixels in (1, 3, 10, 60)]
    assert 0 < drops[0] < 0.01 < drops[1] < drops[2] < drops[3]
    assert drops[3] == pytest.approx(drop(BOXES[:0])) == pytest.approx(drop(BOXES * np.nan))


def test_a_confident_mistake_costs_more_than_a_faint_one():
    assert drop(BOXES[1:]) > 10 * drop(BOXES[:-1]) > 0
    strong, faint = (np.vstack([BOXES, [0, 500, 50, 550, score, 0]]) for score in (0.99, 0.05))
    assert drop(strong) > 0.02 and drop(faint) == 0
    assert drop(BOXES + np.array([0, 0, 0, 0, 0, 1])) == drop(BOXES[:0])
