"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import typer

from parity.cli.diff import diff
from parity.cli.gate import gate
from parity.cli.handouts import inputs, probes
from parity.cli.init import init
from parity.cli.pipes import outlive_readers
from parity.cli.reduce import rebuild, reduce
from parity.cli.repair import repair, study
from parity.cli.shared import STAGE_OPTIONS, TARGET_OPTIONS, conclude, console, with_case_options, work
from parity.core.errors import ParityError, one_line

_PUBLISHING = ("run", "layers", "repair", "study", "gate", "diff")

app = typer.Typer(
    help="Tells you why a model is worse in production than in PyTorch.\n\n"
    "To see it work offline: parity repair --ort-defaults\n\n"
    "Exit status: 0 pass, 1 a parity failure, 2 no verdict (bad input, or too few inputs to decide).",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.command()
@with_case_options(*TARGET_OPTIONS, *STAGE_OPTIONS, "max_drop", "cluster")
def run(**options: Any) -> None:
    """Check every stage of every target against the reference."""
    from parity import api

    conclude(work(api.run, **options), options)


@app.command()
@with_case_options(
    *TARGET_OPTIONS, backend="The backends, with commas between them. Default: onnxruntime, or that of DEPLOYED."
)
def layers(
    no_isolate: Annotated[
        bool, typer.Option("--no-isolate", help="Do not measure each layer's own error. This is faster.")
    ] = False,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="Layers to print; 0 for all.")] = 12,
    **options: Any,
) -> None:
    """Compare the network layer by layer, and nothing else."""
    from parity import api
    from parity.report.terminal import show_layers

    results = work(api.layers, isolate=not no_isolate, **options)
    conclude(results, options, lambda screen: show_layers(screen, results, top))


for command in (repair, study, gate, diff, reduce, rebuild, inputs, probes, init):
    app.command()(command)


@app.command()
def report(
    results: Annotated[Path, typer.Argument(help="A results.json, or the folder that holds it.")],
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Default: beside the results.")] = None,
) -> None:
    """Draw index.html from saved results."""
    from parity import api

    typer.echo(api.report(results, out))


@app.command()
def doctor() -> None:
    """Say what can run on this machine."""
    from rich.table import Table

    from parity import api
    from parity.report.terminal import plain

    table = Table(box=None, show_header=False, pad_edge=False)
    for name, ready, detail in api.doctor():
        table.add_row(plain(name), plain("yes", "green") if ready else plain("no", "yellow"), plain(detail))
    console().print(table)


def main() -> None:
    outlive_readers()
    try:
        app()
    except SystemExit as ended:
        if not isinstance(ended.__context__, typer.Exit) and ended.code == 2:
            _withdraw()
        elif ended.code == 130:
            _withdraw("the run was interrupted")
        elif ended.code != 2 and _command() not in (None, "diff") and "--help" not in sys.argv:
            _warn_of_clashes()
        raise
    except Exception as error:  # Status 1 means a parity failure, so nothing else may end with it.
        with suppress(Exception):  # The first error is the one to tell.
            _withdraw(one_line(error))
        if os.environ.get("PARITY_DEBUG"):
            raise
        from parity.report.terminal import plain

        hint = "" if isinstance(error, ParityError | OSError) else " (set PARITY_DEBUG=1 for the traceback)"
        console(stderr=True).print(plain(f"error: {one_line(error)}{hint}"), soft_wrap=True)
        if isinstance(error, ImportError | AttributeError) or "ImportError" in str(error):
            _warn_of_clashes()
        sys.exit(2)


def _command() -> str | None:
    """The command that was meant, if it publishes results."""
    names = [command.callback.__name__ for command in app.registered_commands if command.callback]
    return next((name for name in get_close_matches("".join(sys.argv[1:2]), names, 1) if name in _PUBLISHING), None)


def _withdraw(reason: str = "") -> None:
    """The run may never have started, and the last run's pass would stay."""
    if command := _command():
        from parity.report.withdraw import UNPARSED, withdraw

        parameters = typer.main.get_group(app).commands[command].params
        switches = [flag for one in parameters if getattr(one, "is_flag", False) for flag in one.opts]
        withdraw(command, sys.argv[2:], reason or UNPARSED, switches)


def _warn_of_clashes() -> None:
    from parity.core.libraries import clashes

    for clash in clashes():
        typer.echo(f"warning: {clash}", err=True)
