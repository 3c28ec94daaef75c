import numpy as np
import pytest
from onnx import helper, numpy_helper

from parity.graph.constants import stored
from parity.graph.model import Graph

EXACT = np.float32([1.0003, -0.02, 1e5, -np.inf])


def held(array):
    graph = helper.make_graph([], "g", [], [], [numpy_helper.from_array(array, "w")])
    return stored(Graph(helper.make_model(graph)), "w")


@pytest.mark.parametrize("ends", [[np.inf, -np.inf], [65504, -65504]], ids=["overflowed", "saturated"])
def test_rounding_explains_a_half_copy(ends):
    assert held(np.float16([*EXACT[:2], *ends])).holds(held(EXACT))


@pytest.mark.parametrize(
    "values", [[3, -0.02, np.inf, -np.inf], [1, -0.02, -np.inf, -np.inf], [1, np.nan, np.inf, -np.inf]]
)
def test_an_infinity_excuses_no_other_value(values):
    assert not held(np.float16(values)).holds(held(EXACT))


def test_integers_must_be_equal():
    assert held(np.int64([1, 2**40])).holds(held(np.int64([1, 2**40])))
    assert not held(np.int64([1, 2**40])).holds(held(np.int64([1, 2**40 + 1])))
