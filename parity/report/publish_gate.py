"""The files for CI, junit.xml and summary.md. The gate writes them, and every later run in its folder corrects them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from parity.core.errors import InputError, ParityError, one_line
from parity.core.paths import write_atomically
from parity.core.results import Results
from parity.io.out import OutFolder
from parity.report.gate import junit
from parity.report.markdown import markdown
from parity.report.statuses import is_gate

JUNIT, SUMMARY = "junit.xml", "summary.md"
_SIGNATURES = {JUNIT: b'<testsuite name="parity gate"', SUMMARY: b"## Parity gate: "}


def _content(name: str, results: Results) -> bytes:
    return junit(results) if name == JUNIT else markdown(results).encode(errors="replace")


def _copy(given: str | Path | None) -> Path | None:
    """The file is replaced, which would destroy a link or a device such as /dev/stdout."""
    path = Path(given).expanduser() if given else None
    if path and (path.is_symlink() or (path.exists() and not path.is_file())):
        raise InputError(f"{path}: is a link, folder or device; name a plain file")
    return path


@contextmanager
def summarising(
    folder: Path, junit_copy: str | Path | None = None, markdown_copy: str | Path | None = None
) -> Iterator[Callable[[Results], Results]]:
    """Yields the function that writes them. Until then they report an error, so a killed run leaves no old pass."""
    out = OutFolder(folder)
    files = {JUNIT: (out.claim(JUNIT), _copy(junit_copy)), SUMMARY: (out.claim(SUMMARY), _copy(markdown_copy))}

    def summarise(results: Results) -> Results:
        for name, paths in files.items():
            for path in filter(None, paths):
                write_atomically(path, _content(name, results))
        return results

    for path in filter(None, chain(*files.values())):  # Removed first, which works on a full disk too.
        with suppress(OSError):
            path.unlink()
    summarise(Results(verdict="error", reason="the run did not finish"))
    try:
        yield summarise
    except ParityError as error:
        summarise(Results(verdict="error", reason=one_line(error)))
        raise


def correct_summaries(folder: Path, results: Results | None) -> None:
    """Make those that an earlier gate left in `folder` tell of this run. With no results, they are removed."""
    for name in (JUNIT, SUMMARY):
        correct(folder / name, name, results)


def correct(path: Path, name: str, results: Results | None) -> None:
    """Only a file that Parity wrote. A pass that is not a gate's removes it, since it may not turn a gate green."""
    if path.is_symlink() or not path.is_file():
        return
    with path.open("rb") as file:
        if _SIGNATURES[name] not in file.read(100):
            return
    path.unlink()  # First, which works on a full disk too.
    if results and (results.verdict != "pass" or is_gate(results)):
        write_atomically(path, _content(name, results))
