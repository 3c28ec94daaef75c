"""What the commands share: the case's options, and showing results."""

import inspect
import shlex
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeAlias

import typer

from parity.core.options import GATE_OPTIONS, OPTIONS, Option

if TYPE_CHECKING:
    from rich.console import Console

    from parity.core.results import Results


Command: TypeAlias = Callable[..., None]

STAGE_OPTIONS = ("dumps", "labels", "no_layers", "dump_all")
TARGET_OPTIONS = ("calibration", "backend", "precision", "calibrator", "deployed", "onnx", "engine", "dump_layers")
_ARGUMENTS = {"weights": "REFERENCE", "deployed": "DEPLOYED"}
_OF_THE_REFERENCE: tuple[str, ...] = ("model", "weights", "images", "inputs", "limit", "imgsz", "out", "trust")
_OF_THE_REFERENCE += ("input_shapes", "input_ranges", "tokenizer", "metric")


def with_case_options(*names: str, **helps: str) -> Callable[[Command], Command]:
    """Give a command the reference's options of `core.options` and these, as `**options`; `helps` rewords some.

    A command offers no option that it would ignore: `layers --dumps` would seem to have passed the dumps.
    """
    chosen = [option for option in (*OPTIONS, *GATE_OPTIONS) if option.name in (*_OF_THE_REFERENCE, *names, *helps)]
    return partial(_with_options, [option._replace(help=helps.get(option.name, option.help)) for option in chosen])


def _with_options(options: list[Option], command: Command) -> Command:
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
        for option in options
    ]
    files = [name for name in _ARGUMENTS if any(option.name == name for option in options)]
    positional = [
        inspect.Parameter(
            f"{name}_argument",
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[str | None, typer.Argument(metavar=_ARGUMENTS[name], help=f"The same as --{name}.")],
        )
        for name in files
    ]

    @wraps(command)
    def with_arguments(**given: Any) -> None:
        for name in files:
            if (path := given.pop(f"{name}_argument")) is not None:
                if given[name] is not None:
                    raise typer.BadParameter(f"{_ARGUMENTS[name]} is the same as --{name}; give one of them")
                given[name] = path
        command(**given)

    parameters = [*positional, *shared, *own]
    with_arguments.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    with_arguments.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_arguments


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def work(function: Callable[..., "Results"], **options: Any) -> "Results":
    """Call a function of the API, with progress on the screen."""
    from parity.core.processes import preload

    preload()
    from parity.report.terminal import showing_progress

    with showing_progress(console(stderr=True)):
        return function(command=shlex.join(["parity", *sys.argv[1:]]), guarded=True, **options)


def conclude(
    results: "Results", options: dict[str, Any], details: "Callable[[Console], object] | None" = None
) -> NoReturn:
    """Print the results, with the command's own `details` below the headline, and exit with their status."""
    from parity.models.job import Job
    from parity.report.terminal import show_results

    show_results(console(), results, Job.of(**options).out, details)
    raise typer.Exit(results.exit_status)
