"""`parity reduce` and `parity rebuild`."""

from typing import Annotated, Any

import typer

from parity.cli.shared import console, with_case_options

_MOST_TACTICS = 12
_HELPS = {
    "deployed": "The ONNX file to build. Default: Parity's own export.",
    "precision": "One precision. Default: that of the file.",
}


@with_case_options(
    "onnx",
    "calibration",
    "calibrator",
    backend="The runtime that is wrong. Default: onnxruntime.",
    limit="How many inputs to try until one fails. Default: 4.",
    out="Gets reduced/. Default: reports/<case>.",
    **_HELPS,
)
def reduce(**options: Any) -> None:
    """Write the smallest graph that a runtime gets wrong, for a bug report."""
    from parity import api
    from parity.report.terminal import plain, showing_progress

    with showing_progress(console(stderr=True)):
        reduced = api.reduce(**options)
    console().print(plain(reduced.summary), soft_wrap=True)
    if reduced.folder:
        files = ", ".join(sorted(path.name for path in reduced.folder.iterdir()))
        console().print(plain(f"Wrote {reduced.folder}: {files}"), soft_wrap=True)
    raise typer.Exit(int(bool(reduced.nodes)))


@with_case_options(
    "onnx",
    "calibration",
    "calibrator",
    limit="How many inputs to run. Default: 8.",
    out="Gets builds.json. Default: reports/<case>.",
    **_HELPS,
)
def rebuild(
    times: Annotated[int, typer.Option(min=2, metavar="N", help="How many builds.")] = 3, **options: Any
) -> None:
    """Build one TensorRT engine several times, and compare the results."""
    from parity import api
    from parity.report.terminal import plain, showing_progress

    with showing_progress(console(stderr=True)):
        found = api.rebuild(times=times, **options)
    lines = [
        f"  {node}: {best} in the best build, {worst} in the worst" for node, (best, worst) in found.differing.items()
    ]
    more = [f"  and {len(lines) - _MOST_TACTICS} more in builds.json"] * (len(lines) > _MOST_TACTICS)
    console().print(plain("\n".join([found.summary, *lines[:_MOST_TACTICS], *more])), soft_wrap=True)
    raise typer.Exit(int(found.unstable))
