"""Taking back the last run's results when a command ends before its run has started."""

import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from parity.core.errors import ParityError
from parity.core.options import GATE_OPTIONS, OPTIONS
from parity.core.results import Results
from parity.io.out import OutFolder
from parity.io.results import read_results
from parity.report.diff_html import withdraw_diff
from parity.report.publish import publish, publishing
from parity.report.publish_gate import JUNIT, SUMMARY, correct

if TYPE_CHECKING:
    from parity.models.job import Job

UNPARSED = "the command line did not parse"

_COPIES = {"--junit": JUNIT, "--markdown": SUMMARY}
_CHOOSING = ("model", "weights", "images", "inputs", "out")
"""The options that the output folder depends on."""


def withdraw(command: str, words: Sequence[str], reason: str = UNPARSED, switches: Collection[str] = ()) -> None:
    """From the folder that the line means, once its slips are corrected. `switches` are its flags with no value."""
    if {"-h", "--help"} & set(words):
        return
    options, arguments = _read(words, switches)
    results = Results(verdict="error", reason=reason)
    for flag in options.keys() & _COPIES.keys():
        with suppress(ParityError, OSError):  # Here and below, the first error is the one to tell.
            correct(Path(options[flag]).expanduser(), _COPIES[flag], results)
    with suppress(ParityError, OSError):
        if "--out" in options:
            folder = Path(options["--out"]).expanduser()
        elif command == "diff":  # It has no default folder.
            return
        else:
            job = _job(options, arguments)
            withdraw_elsewhere(job, reason)
            folder = job.out
        if not OutFolder(folder).holds("results.json", folder):
            return
        if command == "diff":
            withdraw_diff(folder)
        else:
            _replace(folder, results)


def withdraw_elsewhere(job: "Job", reason: str) -> None:
    """The default folder is named after the family that is read from the weights.

    Once they are missing or damaged, it is another folder, so their last pass is found by its command.
    """
    weights = job.options.get("weights")
    if job.model or "out" in job.options or not weights:
        return
    for file in Path("reports").glob("*/results.json"):
        with suppress(ParityError, OSError, ValueError):
            if file.parent == job.out or (last := read_results(file)).verdict != "pass":
                continue
            words = {part for word in shlex.split(last.provenance.command) for part in word.split("=", 1)}
            if weights in words and not words & {"--model", "--out"}:
                _replace(file.parent, Results(verdict="error", reason=reason))


def _replace(folder: Path, results: Results) -> None:
    with publishing(folder, ""):
        publish(results, folder)


def _read(words: Sequence[str], switches: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Each option's value by its flag, or by the known flag that is nearest, and the words that belong to none."""
    known = {option.flag: option.kind is not bool for option in (*OPTIONS, *GATE_OPTIONS)}
    known |= dict.fromkeys(_COPIES, True) | dict.fromkeys(switches, False)
    exact: dict[str, str] = {}
    guessed: dict[str, str] = {}
    arguments, left = [], list(words)
    while left:
        if not (word := left.pop(0)).startswith("-"):
            arguments.append(word)
            continue
        typed, equals, value = word.partition("=")
        flag = next(iter(get_close_matches("--" + typed.lstrip("-"), known, 1, 0.75)), typed)
        if not equals and known.get(flag, True) and left and not left[0].startswith("-"):
            value = left.pop(0)
        if value:
            (exact if flag == typed else guessed)[flag] = value
    return guessed | exact, arguments


def _job(options: dict[str, str], arguments: list[str]) -> "Job":
    from parity.models.job import Job

    given = {name: options[f"--{name}"] for name in _CHOOSING if f"--{name}" in options}
    given = dict(zip(["weights"], arguments, strict=False)) | given
    if "images" in given:
        given.pop("inputs", None)
    return Job.of(**given)
