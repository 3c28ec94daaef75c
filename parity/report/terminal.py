"""One screen of results. Everything is printed as `Text`, so names are never read as markup."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from parity.core.progress import listening
from parity.core.results import Finding, Results, Target
from parity.core.stats import Stats
from parity.report import drops
from parity.report.statuses import UNDECIDED, run_status, stage_status, target_status

_STYLES = {"pass": "green", "fail": "bold red", "error": "bold yellow", UNDECIDED: "bold yellow", "skip": "dim"}
_FINDINGS_SHOWN = 6
_LAYER_LEGEND = (
    "SNR is in dB, and higher is better. It includes the error of all earlier layers. 'alone' is the SNR of this "
    "layer's own error. 'max' and 'mean' are sizes of the error. 'ch' is the worst channel."
)


def plain(text: object, style: str = "") -> Text:
    """Text with control characters, which could steer the terminal, made visible."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text)), style)


@contextmanager
def showing_progress(console: Console) -> Iterator[None]:
    if not console.is_terminal:
        yield
        return
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        line = bar.add_task("starting", total=None)

        def show(task: str, done: int, total: int) -> None:
            bar.tasks[0].total = total or None
            bar.update(line, description=plain(task).plain, completed=done)

        with listening(show):
            yield


def show_results(
    console: Console, results: Results, out: Path | None = None, details: Callable[[Console], object] | None = None
) -> None:
    console.print(plain(results.headline, "bold"), soft_wrap=True)
    if results.deployed and results.deployed not in results.headline:
        console.print(plain(f"deployed: {results.deployed}", "bold"), soft_wrap=True)
    ran = [target for target in results.targets if target.status != "skip" and target.device]
    if ran and not results.repair:
        _show_drops(console, results, ran)
    if details:
        details(console)
    if ran and not results.repair:
        _show_matrix(console, results, ran)
    absent: dict[tuple[str, str], list[str]] = {}
    for target in results.targets:
        if target.reason and not results.reason.endswith(target.reason):  # The last lines have that one.
            absent.setdefault((target_status(target), target.reason), []).append(target.name)
    for (status, why), names in absent.items():
        word = {"skip": "skipped", UNDECIDED: UNDECIDED}.get(status, "error")
        console.print(plain(f"{', '.join(names)} {word}: {why}", _STYLES[status]), soft_wrap=True)
    for note in (*results.notes, *_notes(ran)):
        console.print(plain(note, "dim"), soft_wrap=True)
    for number, finding in enumerate(results.findings[:_FINDINGS_SHOWN], 1):
        _show_finding(console, number, finding)
    if len(results.findings) > _FINDINGS_SHOWN:
        console.print(f"... and {len(results.findings) - _FINDINGS_SHOWN} more in the report")
    status = run_status(results)
    verdict = plain(status.upper(), f"bold {_STYLES[status]}")
    verdict += plain(
        f" in {results.provenance.seconds:.1f} s" + (f"; see {out / 'index.html'}" if out else ""), "not bold default"
    )
    reason = [plain(f"{status}: {results.reason}", _STYLES["error"])] if results.reason else []
    console.print("", *reason, verdict, sep="\n", soft_wrap=True)


def ruled_table(*headers: str) -> Table:
    """With one space between columns, so that a pipeline's stages or a layer's name fit in 80."""
    return Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, padding=0)


def _show_drops(console: Console, results: Results, targets: list[Target]) -> None:
    if not (columns := drops.columns(results)):
        return
    table = ruled_table("target", "result", *columns)
    for column in table.columns:
        column.overflow = "fold"
    for target in targets:
        status, cells = target_status(target), drops.cells(target)
        figures = (plain(cells[name] or "-", "bold" if name == "drop" else "") for name in columns)
        table.add_row(_name(target), plain(status, _STYLES[status]), *figures)
    console.print("", table, sep="\n")
    console.print(plain(drops.legend(results), "dim"), soft_wrap=True)
    for target in targets:
        for text in drops.outputs_text(results, target):
            console.print(plain(f"{target.name}: {text}"), soft_wrap=True)


def _name(target: Target) -> Text:
    return plain(target.name + ("*" if target.emulated else ""))


def _show_matrix(console: Console, results: Results, targets: list[Target]) -> None:
    table = ruled_table("target", *results.stages, "layers")
    table.columns[0].no_wrap = True
    for target in targets:
        statuses = {stage.name: stage_status(target, stage) for stage in target.stages}
        cells = [plain(statuses.get(name, "-"), _STYLES[statuses.get(name, "skip")]) for name in results.stages]
        layers = f"{target.coverage.compared}/{target.coverage.tensors}" if target.coverage else "-"
        table.add_row(_name(target), *cells, layers)
    console.print("", table, sep="\n")


def _notes(targets: list[Target]) -> Iterator[str]:
    for target in targets:
        yield from (f"{target.name}{'*' if target.emulated else ''}: {note}" for note in target.notes)
        if target.coverage and target.coverage.probing_moved_output:
            yield f"{target.name}: reading its layers changed its output, so the verdict is from a separate run"


def finding_title(finding: Finding) -> str:
    place = " ".join(filter(None, [finding.layer, finding.module and f"({finding.module})"]))
    cause = f"[{finding.cause}]" + (" emulated" if finding.emulated and not finding.inferred else "")
    return " ".join(filter(None, [f"{finding.target}, {finding.stage}:", place, cause, drops.inference(finding)]))


def finding_line(finding: Finding) -> str:
    return f"{finding_title(finding)} - {finding.message.rstrip('.')}. {finding.fix}".rstrip()


def _show_finding(console: Console, number: int, finding: Finding) -> None:
    console.print("", plain(f"{number}. {finding_title(finding)}", "bold red"), sep="\n", soft_wrap=True)
    console.print(Padding(plain(finding.message), (0, 0, 0, 3), expand=False))
    if finding.fix:
        console.print(Padding(plain(f"Fix: {finding.fix}", "cyan"), (0, 0, 0, 3), expand=False))


def show_layers(console: Console, results: Results, top: int) -> None:
    """Each target's `top` layers with the most error, the wrong ones first, in the network's order. 0 shows all."""
    for target in results.targets:
        if target.layers:
            console.print("", _layer_table(target, top), sep="\n")
    if any(target.layers for target in results.targets):
        console.print(plain(_LAYER_LEGEND, "dim"))


def _layer_table(target: Target, top: int) -> Table:
    ranked = sorted(target.layers, key=lambda layer: (not layer.wrong, -layer.error))
    shown = {id(layer) for layer in ranked[: top or None]}
    which = "all" if len(shown) == len(target.layers) else f"the worst {len(shown)} of"
    table = ruled_table("layer", "SNR", "alone", "max", "mean", "cosine", "NaN/inf", "ch")
    table.title, table.title_justify = plain(f"{target.name}: {which} {len(target.layers)} layers", "bold"), "left"
    table.columns[0].overflow = "fold"
    for column in table.columns[1:]:
        column.justify, column.no_wrap = "right", True
    for layer in target.layers:
        if id(layer) in shown and (stats := layer.accumulated):
            cosine = "-" if stats.cosine is None else f"{stats.cosine:.5f}"
            figures = f"{stats.max_error:.3g}", f"{stats.mean_error:.2g}", cosine, str(stats.actual_nonfinite)
            channel = "-" if stats.worst_channel is None else str(stats.worst_channel)
            row = plain(layer.name), _snr(stats), _snr(layer.isolated), *figures, channel
            table.add_row(*row, style="bold red" if layer.wrong else None)
    return table


def _snr(stats: Stats | None) -> str:
    if stats is None:
        return "-"
    return f"{stats.snr_db:.1f}" if stats.snr_db is not None else "-" if stats.max_error else "exact"
