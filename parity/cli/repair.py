"""`parity repair` and `parity study`."""

from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from parity.cli.shared import conclude, with_case_options, work

if TYPE_CHECKING:
    from rich.console import Console

    from parity.core.results import Results


@with_case_options(
    "labels",
    "onnx",
    "calibration",
    backend="The runtime to repair for, which also verifies: onnxruntime (the default), openvino or tensorrt.",
    precision="int8, fp8, fp16 or bf16. Default: that of --onnx, or else int8.",
    calibrator="Of the model before its repair, if Parity makes it: minmax, entropy or percentile.",
    deployed="The ONNX file to repair or, if it is float, to quantise. Default: Parity's own export.",
    max_drop="The accuracy that the repaired model may lose. Default: 0.01.",
    out="Gets repaired.onnx, index.html and results.json. Default: reports/<case>.",
)
def repair(
    ort_defaults: Annotated[
        bool, typer.Option("--ort-defaults", help="Start from the INT8 that ONNX Runtime's quantiser makes by default.")
    ] = False,
    **options: Any,
) -> None:
    """Repair an INT8, FP8 or 16-bit model, and write repaired.onnx."""
    from parity import api

    _conclude(work(api.repair, ort_defaults=ort_defaults, **options), options)


@with_case_options(
    calibration="Images to calibrate on.",
    precision="int8 (the default) or fp8.",
    onnx="Calibrate this file's graph. Default: Parity's own export.",
    out="Gets index.html and results.json. Default: reports/<case>.",
)
def study(**options: Any) -> None:
    """Compare min-max, entropy and percentile calibration."""
    from parity import api

    _conclude(work(api.study, **options), options)


def _conclude(results: "Results", options: dict[str, Any]) -> NoReturn:
    from parity.models.job import Job
    from parity.report.repair_terminal import show_repair, show_study

    def details(screen: "Console") -> None:
        if results.repair:
            show_repair(screen, results.repair, results.study, Job.of(**options).out)
        elif results.study:
            show_study(screen, results.study)

    conclude(results, options, details)
