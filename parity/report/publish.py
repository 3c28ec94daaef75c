"""Writing results.json and index.html."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from parity.core.errors import InputError, ParityError, one_line
from parity.core.paths import writing
from parity.core.results import Results
from parity.io.out import OutFolder
from parity.io.results import write_results
from parity.report.html import write_html
from parity.report.publish_gate import correct_summaries


def publish(results: Results, folder: Path) -> None:
    out = OutFolder(folder)
    page, data = out.claim("index.html"), out.claim("results.json")
    write_html(results, page)
    try:
        write_results(results, data)
    except ParityError:
        page.unlink()  # The command ends in an error, so its page may not say otherwise.
        raise
    correct_summaries(folder, results)


@contextmanager
def publishing(folder: Path, case: str) -> Iterator[None]:
    """Hold `folder` for one run. Until that run publishes, what lies there says that it did not finish."""
    out = OutFolder(folder)
    lock = FileLock(folder / ".parity-lock", timeout=0)
    with writing(folder, "; choose another --out"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is writing to {folder}; wait for it, or choose another --out") from None
    try:
        data = out.claim("results.json")
        for path in (data, out.claim("index.html")):  # Removed first, which works on a full disk too.
            path.unlink(missing_ok=True)
        unfinished = Results(verdict="error", case=case, reason="the run did not finish")
        correct_summaries(folder, unfinished)
        write_results(unfinished, data)
        try:
            yield
        except ParityError as error:
            with suppress(ParityError):  # On a full disk, the first error is the one to tell.
                publish(Results(verdict="error", case=case, reason=one_line(error)), folder)
            raise
    finally:
        lock.release()
