"""The report: one offline page, drawn from results alone.

The verdict, findings, stages and accuracy are plain HTML from templates/. Layers and images are drawn by scripts/
from the data that `payload` picks.
"""

from pathlib import Path

from parity.core.paths import write_atomically
from parity.core.results import Results


def write_html(results: Results, path: Path) -> None:
    from parity.report.html.page import report_page

    write_atomically(path, report_page(results).encode())
