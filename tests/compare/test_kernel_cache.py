"""A cached kernel that cannot be loaded is compiled again."""

import subprocess
import sys

import pytest

PROGRAM = """
import numpy as np
from parity.compare import kernel
from parity.core import cache

value = cache.value
cache.value = lambda *arguments: (lambda code, calls: {})(*value(*arguments))
print(kernel.as_float32(np.float16([1.5]))[0])
"""


@pytest.mark.parametrize("entry", ["(code.replace(b'entry', b'other'), calls)", "(b'', ['of_another_numba'])"])
def test_it_is_compiled_again(entry):
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(entry)], capture_output=True, text=True)
    assert done.stdout == "1.5\n", done.stderr
