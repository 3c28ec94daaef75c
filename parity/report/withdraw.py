"""Taking back the last run's results when a command line does not parse, as any other bad input does."""

from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from parity.core.errors import ParityError
from parity.core.results import Results
from parity.io.out import OutFolder
from parity.report.diff_html import withdraw_diff
from parity.report.publish import publish, publishing
from parity.report.publish_gate import summarising


def withdraw(command: str, words: Sequence[str]) -> None:
    """Only from a folder that `--out` names: with a mistyped `--model` or `--out`, the default is another run's."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", nargs="?")  # With `?`, nothing can fail to parse.
    if not (named := parser.parse_known_args(words)[0].out) or {"-h", "--help"} & set(words):
        return
    folder = Path(named).expanduser()
    with suppress(ParityError, OSError):  # The error in the command line is the one to tell.
        out = OutFolder(folder)
        if not out.holds("results.json", folder):
            return
        if command == "diff":
            withdraw_diff(folder)
            return
        results = Results(verdict="error", reason="the command line did not parse")
        with publishing(folder, ""):
            if command == "gate" and out.holds("junit.xml", folder):
                with summarising(folder) as summarise:
                    summarise(results)
            publish(results, folder)
