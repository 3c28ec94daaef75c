"""PyCUDA callables as candidates."""

import pytest

from parity.core.errors import InputError
from tests.backends.test_cuda_candidate import EXAMPLES, judge, scene

pytestmark = pytest.mark.gpu
pytest.importorskip("pycuda")

EXAMPLE = EXAMPLES / "restore_pycuda.py"


def test_the_example_is_clean():
    assert judge(f"pycuda:{EXAMPLE}:restore", "restore", *scene()) == (None, {})


def test_a_missing_bounds_check_is_caught(tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace("if (row >= count) return;", ""))
    assert set(judge(f"pycuda:{tmp_path / 'mine.py'}:restore", "restore", *scene())[1]) == {"out-of-bounds"}


def test_a_context_of_its_own_is_refused(tmp_path):
    own = "import pycuda.driver\ncontext = pycuda.driver.Device(0).make_context()\n"
    (tmp_path / "mine.py").write_text(own + EXAMPLE.read_text())
    with pytest.raises(InputError, match="context of its own"):
        judge(f"pycuda:{tmp_path / 'mine.py'}:restore", "restore", *scene())
