"""`parity diff` as one self-contained page."""

import math
from collections.abc import Callable
from pathlib import Path

import msgspec

from parity.compare.diff_results import Diff
from parity.core.paths import write_atomically
from parity.io.out import OutFolder
from parity.report.diff_terminal import FIGURES, figures, label
from parity.report.html.render import render
from parity.report.publish_gate import correct_summaries

_BARS = 128


def withdraw_diff(folder: Path) -> tuple[Path, Path]:
    """Remove the last page and results, and return their paths."""
    out = OutFolder(folder)
    page, data = out.claim("index.html"), out.claim("results.json")
    for path in (page, data):
        path.unlink(missing_ok=True)
    correct_summaries(folder, None)
    return page, data


def publish_diff(compare: Callable[[], Diff], folder: Path) -> Diff:
    """Compare, and write index.html and results.json. If that fails, no earlier result is left behind."""
    page, data = withdraw_diff(folder)
    diff = compare()
    write_atomically(page, diff_page(diff).encode())
    write_atomically(data, msgspec.json.encode(diff))
    return diff


def diff_page(diff: Diff) -> str:
    return render("diff.html", diff=diff, headings=FIGURES, figures=figures, label=label, bars=_bars)


def _bars(errors: list[float]) -> list[tuple[int, float, float]]:
    """The worst channel of each group of neighbours: its index, its error, and its height from 0 to 1."""
    step, peak = math.ceil(len(errors) / _BARS), max(errors) or 1
    worst = (max(range(i, min(i + step, len(errors))), key=errors.__getitem__) for i in range(0, len(errors), step))
    return [(channel, errors[channel], errors[channel] / peak) for channel in worst]
