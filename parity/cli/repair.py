"""`parity repair` and `parity study`."""

from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from parity.cli.shared import conclude, with_case_options, work

if TYPE_CHECKING:
    from rich.console import Console

    from parity.core.results import Results


@with_case_options
def repair(
    ort_defaults: Annotated[
        bool, typer.Option("--ort-defaults", help="Start from the INT8 that ONNX Runtime's quantiser makes by default.")
    ] = False,
    **options: Any,
) -> None:
    """Write repaired.onnx: the cheapest INT8, FP8 or half-precision model within --max-drop."""
    from parity import api

    _conclude(work(api.repair, ort_defaults=ort_defaults, **options), options)


@with_case_options
def study(**options: Any) -> None:
    """Compare min-max, entropy and percentile calibration, at several numbers of images."""
    from parity import api

    _conclude(work(api.study, **options), options)


def _conclude(results: "Results", options: dict[str, Any]) -> NoReturn:
    from parity.report.repair_terminal import show_repair, show_study
    from parity.run.job import Job

    def details(screen: "Console") -> None:
        if results.repair:
            show_repair(screen, results.repair, results.study, Job.of(**options).out)
        elif results.study:
            show_study(screen, results.study)

    conclude(results, options, details)
