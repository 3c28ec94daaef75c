"""Users' kernels: the examples pass, and each kind of fault is caught."""

from pathlib import Path

import numpy as np
import pytest

from parity import api
from parity.backends import cuda
from parity.backends.cuda.candidate import KernelCandidate, is_kernel
from parity.core.case import Case
from parity.core.errors import InputError, UnsupportedError
from parity.core.tensors import Sample
from parity.stages.classes import TopFive
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead
from parity.stages.masks import Masks
from parity.stages.pixels import PixelClasses
from tests.backends.cuda_emulator import machine  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples" / "cuda"
PIPELINE = DetectionPipeline(Case(family="yolov8"), (64, 64), DecodedHead(((1, 6, 300),)))
RESTORE = """
extern "C" __global__ void restore(const float* rows, int count, int h, int w, int ih, int iw, float* out) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < count) for (int i = row * 6; i < row * 6 + 6; ++i) { BODY; }
}"""


def scene(size=(50, 90), scores=1.0):
    rng = np.random.default_rng(0)
    sample = Sample("noise", Path("noise.png"), rng.integers(0, 256, (*size, 3), np.uint8))
    output = rng.random((1, 6, 300), np.float32) * np.float32([20, 20, 40, 40, scores, scores])[:, None]
    return sample, PIPELINE.finish(sample, {"engine": {"out": output}})


def judge(spec, name, sample, trace):
    stage = PIPELINE.stages[name]
    candidate = KernelCandidate(str(spec), stage)
    problem = stage.compare(stage.reference(sample, trace), candidate(sample, trace), sample, trace).problem
    return problem, {finding.evidence["check"]: finding.message for finding in candidate.findings("mine")}


@pytest.mark.parametrize(("file", "stage"), [("letterbox", "preprocess"), ("decode", "decode"), ("nms", "nms")])
@pytest.mark.parametrize("scores", [1.0, 0.0], ids=["boxes", "no boxes"])
def test_the_examples_are_clean(file, stage, scores):
    assert judge(EXAMPLES / f"{file}.cu", stage, *scene(scores=scores)) == (None, {})


@pytest.mark.parametrize("size", [(50, 90), (90, 50)])
def test_the_faulty_letterbox_shows_all_three_faults(size):
    problem, faults = judge(EXAMPLES / "letterbox_faulty.cu", "preprocess", *scene(size))
    assert problem
    assert set(faults) == {"out-of-bounds", "unwritten"}
    assert f"{3 * 64 * (64 - 36):,} of its" in faults["unwritten"]


def test_a_run_names_all_three(photos, tmp_path):
    candidates = {"preprocess": str(EXAMPLES / "letterbox_faulty.cu")}
    results = api.run("yolov8", candidates=candidates, images=photos, limit=2, out=tmp_path / "out")
    assert results.verdict == "fail"
    named = {finding.evidence.get("check", finding.cause) for finding in results.findings}
    assert named - {"pad-value"} == {"resize-sampling", "unwritten", "out-of-bounds"}


@pytest.mark.parametrize(
    ("body", "check"),
    [
        ("out[i] = rows[i]; out[-1] = 1", "out-of-bounds"),
        ("out[i] = rows[i + 6]", "out-of-bounds-read"),
        ("out[i] = 1; ((float*)rows)[i] = -7", "input-overwritten"),
        ("if (i % 6 < 4) out[i] = rows[i]", "unwritten"),
        ("out[i] += rows[i] * (1 + 0 * h); if (out[i] != out[i]) out[i] = -1", "stale"),
    ],
)
def test_each_misuse_of_memory_is_told_apart(body, check, tmp_path):
    (tmp_path / "mine.cu").write_text(RESTORE.replace("BODY", body))
    assert set(judge(tmp_path / "mine.cu", "restore", *scene())[1]) == {check}


OTHER_FAMILIES = {
    Masks(DecodedHead(((1, 6, 2),), 1), (1, 1, 5, 7), (5, 7)): """
        masks(const float* rows, int count, int columns, const float* bases, int, int, int* out, int h, int w) {
          for (int i = 0; i < count && X < w && Y < h; ++i, rows += columns)
            out[(i * h + Y) * w + X] = X < rows[2] && Y < rows[3] && rows[6] * bases[Y * w + X] > 0;""",
    PixelClasses((1, 2, 5, 7), 1): """
        decode(const float* scores, int classes, int h, int w, int* out) {
          if (X < w && Y < h) out[Y * w + X] = scores[(h + Y) * w + X] > scores[Y * w + X];""",
    TopFive((1, 7), probabilities=True): """
        decode(const float* scores, int classes, float* out, int count) {
          int rank = X < classes ? 0 : count;
          for (int i = 0; i < classes && rank < count; ++i) rank += scores[i] > scores[X];
          if (rank < count) out[2 * rank] = X, out[2 * rank + 1] = scores[X];""",
}


@pytest.mark.parametrize("stage", OTHER_FAMILIES, ids=lambda stage: type(stage).__name__)
def test_the_other_families_stages_take_kernels(stage, tmp_path):
    axes = "".join(f"#define {a.upper()} (blockIdx.{a} * blockDim.{a} + threadIdx.{a})\n" for a in "xy")
    (tmp_path / "mine.cu").write_text(f'{axes}extern "C" __global__ void {OTHER_FAMILIES[stage]}}}')
    shapes = [stage.head.shapes[0], stage.prototypes] if isinstance(stage, Masks) else [stage.shape]
    outputs = {i: np.random.default_rng(i).standard_normal(shape, np.float32) for i, shape in enumerate(shapes)}
    trace = {"engine": outputs, "nms": {"nms": np.float32([[0, 0, 4, 3, 1, 0, 2], [0, 0, 9, 9, 1, 0, -1]])}}
    candidate, sample = KernelCandidate(str(tmp_path / "mine.cu"), stage), scene()[0]
    np.testing.assert_array_equal(candidate(sample, trace)[stage.name], stage.reference(sample, trace)[stage.name])
    assert not candidate.findings("mine")


def test_a_race_is_caught(tmp_path):
    source = (EXAMPLES / "letterbox.cu").read_text().replace("+ x] = bgr[2 - c] / 255", "+ x] = ++out[0]")
    (tmp_path / "mine.cu").write_text(source)
    assert "race" in judge(tmp_path / "mine.cu", "preprocess", *scene())[1]


@pytest.mark.parametrize(
    ("old", "new"), [("int count", "float count"), ("int h, ", ""), ("restore", "other"), ('extern "C"', "")]
)
def test_another_signature_is_refused_before_it_runs(old, new, tmp_path):
    (tmp_path / "mine.cu").write_text(RESTORE.replace("BODY", "out[i] = 0").replace(old, new))
    with pytest.raises(InputError, match=r'must define extern "C" __global__ void restore\(const float\* rows'):
        KernelCandidate(str(tmp_path / "mine.cu"), PIPELINE.stages["restore"])


def test_unusable_files_and_machines_are_named(tmp_path, monkeypatch):
    path, stage = tmp_path / "mine.cu", PIPELINE.stages["restore"]
    with pytest.raises(InputError, match="no such file"):
        KernelCandidate(str(path), stage)
    path.write_text(RESTORE)
    with pytest.raises(InputError, match='"BODY" is undefined'):
        KernelCandidate(str(path), stage)
    monkeypatch.setattr(cuda, "missing", lambda: "no CUDA device")
    with pytest.raises(UnsupportedError, match="no CUDA device"):
        KernelCandidate(str(path), stage)
    assert [is_kernel(spec) for spec in ("a.CU", "pycuda:a.py:f", "a.py:f")] == [True, True, False]
