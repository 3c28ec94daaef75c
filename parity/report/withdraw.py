"""Taking back the last run's results when a command line does not parse, as any other bad input does."""

from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress

from parity.core.errors import ParityError
from parity.core.results import Results
from parity.io.out import OutFolder
from parity.report.diff_html import withdraw_diff
from parity.report.publish import publish, publishing
from parity.report.publish_gate import summarising
from parity.run.job import Job


def withdraw(command: str, words: Sequence[str]) -> None:
    """Touches only a folder in which Parity wrote the results, and which no run holds."""
    if {"-h", "--help"} & set(words):
        return
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--model", "--images", "--out"):  # What decides the folder. With `?`, nothing can fail to parse.
        parser.add_argument(flag, nargs="?")
    job = Job.of(**vars(parser.parse_known_args(words)[0]))
    with suppress(ParityError, OSError):  # The error in the command line is the one to tell.
        out = OutFolder(job.out)
        if not out.holds("results.json", job.out):
            return
        if command == "diff":
            if job.options.get("out"):  # It has no default folder.
                withdraw_diff(job.out)
            return
        results = Results(verdict="error", case=job.name, reason="the command line did not parse")
        with publishing(job.out, job.name):
            if command == "gate" and out.holds("junit.xml", job.out):
                with summarising(job.out) as summarise:
                    summarise(results)
            publish(results, job.out)
