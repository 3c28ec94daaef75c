"""Writing the gate's files for CI: junit.xml and summary.md."""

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
    files = [(out.claim("junit.xml"), _copy(junit_copy)), (out.claim("summary.md"), _copy(markdown_copy))]

    def summarise(results: Results) -> Results:
        for paths, content in zip(files, (junit(results), markdown(results).encode(errors="replace")), strict=True):
            for path in filter(None, paths):
                write_atomically(path, content)
        return results

    for path in filter(None, chain(*files)):  # Removed first, which works on a full disk too.
        with suppress(OSError):
            path.unlink()
    summarise(Results(verdict="error", reason="the run did not finish"))
    try:
        yield summarise
    except ParityError as error:
        summarise(Results(verdict="error", reason=one_line(error)))
        raise
