"""NVRTC compiles every kernel, with no GPU."""

from pathlib import Path

import pytest

from parity.backends.cuda import runtime
from parity.backends.cuda.candidate import compile_candidate
from parity.core.errors import InputError

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples" / "cuda"


@pytest.mark.parametrize(
    "path",
    [*sorted(runtime.KERNELS.glob("*.cu")), *sorted(EXAMPLES.glob("*.cu"))],
    ids=lambda p: f"{p.parent.name}/{p.name}",
)
def test_it_compiles_for_the_oldest_supported_card(path):
    assert runtime.compile_file(path, "sm_75").startswith(b"\x7fELF")


def test_a_file_as_people_write_it_compiles(tmp_path):
    headers = "cuda_runtime.h", "device_launch_parameters.h", "cuda_fp16.h", "cstdint", "cmath", "stdio.h", "own.cuh"
    lines = [
        *(f"#include <{header}>" for header in headers),
        'extern "C" {',
        "__global__ void __launch_bounds__(256) nms(std::uint8_t* __restrict__ a, const int32_t n, float* b) {",
        "  b[0] = std::min(std::floor(a[0] * SCALE), std::max(std::exp(b[1]), INFINITY)) + __half2float(__half(n));",
        "}}",
        "#ifndef __CUDACC_RTC__",
        "void launch() { nms<<<1, 1>>>(0, 0, 0); }",
        "#endif // Größe",
    ]
    (tmp_path / "own.cuh").write_text("#define SCALE 0.5f\n")
    (tmp_path / "Mine.CU").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert compile_candidate(tmp_path / "Mine.CU", "nms", "const unsigned char* a, int n, float* b", "sm_75")


def test_an_error_names_its_line(tmp_path):
    path = tmp_path / "broken.cu"
    path.write_text("\n__global__ void preprocess() { nowhere = 1; }\n")
    with pytest.raises(InputError, match=r'broken.cu\(2\).*"nowhere" is undefined'):
        runtime.compile_file(path, "sm_75")
