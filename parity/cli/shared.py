"""What the commands share: the case's options, and showing results."""

import inspect
import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from parity.core.options import OPTIONS

if TYPE_CHECKING:
    from rich.console import Console

    from parity.core.results import Results


def with_case_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `core.options`, which it takes as `**options`."""
    signature = inspect.signature(command)
    own = [p.replace(kind=p.KEYWORD_ONLY) for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    shared = [
        inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                option.kind | None, typer.Option(option.flag, metavar=option.metavar or None, help=option.help)
            ],
        )
        for option in OPTIONS
    ]
    command.__signature__ = signature.replace(parameters=[*shared, *own])  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*shared, *own)}
    return command


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def work(function: Callable[..., "Results"], **options: Any) -> "Results":
    """Call a function of the API, with progress on the screen."""
    from parity.report.terminal import showing_progress

    with showing_progress(console(stderr=True)):
        return function(command=shlex.join(["parity", *sys.argv[1:]]), guarded=True, **options)


def conclude(
    results: "Results", options: dict[str, Any], details: "Callable[[Console], object] | None" = None
) -> NoReturn:
    """Print the results, with the command's own `details` below the headline, and exit with their status."""
    from parity.report.terminal import show_results
    from parity.run.job import Job

    show_results(console(), results, Job.of(**options).out, details)
    raise typer.Exit(results.exit_status)
