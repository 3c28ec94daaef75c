"""Each further task on every backend, with a planted scale and a planted stage fault."""

import pytest

from parity import api
from tests.families.tasks import LAYER, SETTINGS
from tests.families.test_tasks import badly_scaled, options, reference

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("family", SETTINGS)]

BACKENDS = ("torch", "onnxruntime", "tensorrt", "cuda")


def test_every_backend_passes(family, tmp_path):
    results = api.run(family, backend=BACKENDS, precision="fp32", out=tmp_path, **options(family))
    assert results.verdict == "pass", (results.reason, results.findings)
    assert {target.backend for target in results.targets} == set(BACKENDS)
    assert all(stage.status == "pass" for target in results.targets for stage in target.stages)


def test_a_planted_scale_is_named(family, tmp_path):
    file = badly_scaled(family, tmp_path)
    results = api.run(family, onnx=file, backend="cuda", out=tmp_path / "out", **options(family))
    assert (results.verdict, results.findings[0].cause, results.findings[0].layer) == ("fail", "clipping", LAYER)


def test_a_kernel_that_restores_wrongly_is_named(family, tmp_path):
    width = reference(family).pipeline.columns.width
    (tmp_path / "restore.cu").write_text(
        'extern "C" __global__ void restore(const float* rows, int count, int height, int width, int input_height,\n'
        "                                   int input_width, float* out) {\n"
        "  const int row = blockIdx.x * blockDim.x + threadIdx.x;\n"
        "  const float gain = fminf((float)input_height / height, (float)input_width / width);\n"
        f"  for (int c = 0; row < count && c < {width}; ++c)\n"
        f"    out[row * {width} + c] = c < 4 ? rows[row * {width} + c] / gain + 9 : rows[row * {width} + c];\n"
        "}\n"
    )
    results = api.run(
        family, candidates={"restore": str(tmp_path / "restore.cu")}, out=tmp_path / "out", **options(family)
    )
    assert (results.verdict, results.findings[0].stage) == ("fail", "restore")
