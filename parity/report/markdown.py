"""A gate's summary in Markdown, for a pull request."""

import re
from collections.abc import Iterable, Iterator

from parity.core.accuracy import Accuracy
from parity.core.results import Results, Target
from parity.report import drops
from parity.report.gate import COLUMNS, cells, remarks, worst_classes
from parity.report.statuses import UNDECIDED, run_status, target_status
from parity.report.terminal import finding_line, plain

_TITLES = {"pass": "passed", "fail": "failed", "error": "could not decide", UNDECIDED: UNDECIDED}
_FINDINGS, _CLASSES = 6, 10


def markdown(results: Results) -> str:
    blocks = [f"## Parity gate: {_TITLES[run_status(results)]}", escaped(results.headline), escaped(results.reason)]
    if results.deployed:
        blocks.insert(1, f"Deployed: {escaped(results.deployed)}")
    if columns := drops.columns(results):
        leading = (
            [_name(target), target_status(target), *map(drops.cells(target).__getitem__, columns)]
            for target in results.targets
            if target.status != "skip"
        )
        blocks += [_table(["target", "result", *columns], leading), escaped(drops.legend(results))]
    gated = {_name(target): target.accuracy for target in results.targets if target.accuracy}
    if gated:
        rows = (
            [name if not place else "", *cells(figure), figure.decision or ""]
            for name, accuracy in gated.items()
            for place, figure in enumerate(accuracy.figures)
        )
        blocks.append(_table([*COLUMNS, "result"], rows))
    lines = [finding_line(one) for one in results.findings[:_FINDINGS]]
    blocks.append("\n".join(f"{number}. {escaped(line)}" for number, line in enumerate(lines, 1)))
    notes = [*results.notes]
    for target in results.targets:
        said = [target.reason, *(remarks(target.accuracy) if target.accuracy else ()), *target.notes]
        notes += [f"{target.name}{' skipped' if target.status == 'skip' else ''}: {note}" for note in said if note]
    blocks.append("\n".join(f"- {escaped(note)}" for note in notes))
    if details := [row for name, accuracy in gated.items() for row in _details(name, accuracy)]:
        blocks += ["<details><summary>By size, and the classes that drop most</summary>", _table(COLUMNS, details)]
        blocks.append("</details>")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _name(target: Target) -> str:
    return target.name + (" (emulated)" if target.emulated else "")


def _details(name: str, accuracy: Accuracy) -> Iterator[list[str]]:
    fallen = [one for one in worst_classes(accuracy)[:_CLASSES] if one.decision == "fail" or one.drop > accuracy.limit]
    return ([name, *cells(figure)] for figure in (*accuracy.sizes, *fallen))


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [[escaped(cell) for cell in row] for row in (header, *rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escaped(text: str) -> str:
    """Names stay text: no markup, no HTML, and no mention that would notify somebody."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", plain(text).plain.strip()).replace("@", "@&#8203;")
