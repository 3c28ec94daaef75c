"""Writing results.json and index.html."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from parity.core.errors import InputError, ParityError, one_line
from parity.core.results import Results
from parity.io.out import OutFolder
from parity.io.results import write_results
from parity.report.html import write_html


def publish(results: Results, folder: Path) -> None:
    out = OutFolder(folder)
    page, data = out.claim("index.html"), out.claim("results.json")
    write_html(results, page)
    write_results(results, data)


@contextmanager
def publishing(folder: Path, case: str) -> Iterator[None]:
    """Hold `folder` for one run. Until that run publishes, what lies there says that it did not finish."""
    out = OutFolder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".parity-lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is writing to {folder}; wait for it, or choose another --out") from None
    try:
        data = out.claim("results.json")
        out.claim("index.html").unlink(missing_ok=True)
        write_results(Results(verdict="error", case=case, reason="the run did not finish"), data)
        try:
            yield
        except ParityError as error:
            publish(Results(verdict="error", case=case, reason=one_line(error)), folder)
            raise
    finally:
        lock.release()
