"""A CUDA letterbox as a candidate, through the whole run: emulated, and on the GPU."""

from pathlib import Path

from tests.backends.cuda_emulator import machine  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples" / "cuda"


def test_the_three_classic_faults_are_all_reported(rig):
    findings = rig.run(candidates={"preprocess": str(EXAMPLES / "letterbox_faulty.cu")}).findings
    by_kind = {finding.evidence.get("check", finding.cause): finding for finding in findings}
    assert {"resize-sampling", "pad-value", "unwritten", "out-of-bounds"} <= set(by_kind)
    assert "no half-pixel offset" in by_kind["resize-sampling"].message


def test_the_sound_kernel_passes(rig):
    assert rig.run(candidates={"preprocess": str(EXAMPLES / "letterbox.cu")}).verdict == "pass"
