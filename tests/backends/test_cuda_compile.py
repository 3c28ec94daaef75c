"""NVRTC compiles every kernel, with no GPU."""

from pathlib import Path

import pytest

from parity.backends.cuda import runtime
from parity.core.errors import InputError

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples" / "cuda"


@pytest.mark.parametrize(
    "path",
    [*sorted(runtime.KERNELS.glob("*.cu")), *sorted(EXAMPLES.glob("*.cu"))],
    ids=lambda p: f"{p.parent.name}/{p.name}",
)
def test_it_compiles_for_the_oldest_supported_card(path):
    assert runtime.compile_file(path, "sm_75").startswith(b"\x7fELF")


def test_an_error_names_its_line(tmp_path):
    path = tmp_path / "broken.cu"
    path.write_text("\n__global__ void preprocess() { nowhere = 1; }\n")
    with pytest.raises(InputError, match=r'broken.cu\(2\).*"nowhere" is undefined'):
        runtime.compile_file(path, "sm_75")
