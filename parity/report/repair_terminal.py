"""A repair and a calibration study on the terminal."""

from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from parity.core.repair import Repair, Study, Verification
from parity.core.words import plural, some
from parity.report.drops import rounded
from parity.report.terminal import plain

_CULPRITS, _LAYERS = 3, 6


def show_study(console: Console, study: Study) -> None:
    counts = sorted({row.images for row in study.rows})
    title = f"Calibration: estimated drop in {study.precision.upper()}, emulated on {study.judged_images} images"
    console.print("", plain(title, "bold"), sep="\n")
    table = _table("calibrator", *(plural(count, "image") for count in counts), "range kept")
    for calibrator in dict.fromkeys(row.calibrator for row in study.rows):
        rows = [row for row in study.rows if row.calibrator == calibrator]
        table.add_row(plain(calibrator), *(f"{row.drop:.4f}" for row in rows), f"{rows[-1].coverage:.0%}")
    console.print(table)
    console.print(_indented(study.advice))


def show_repair(console: Console, repair: Repair, study: Study | None, out: Path) -> None:
    name = repair.precision.upper()
    if repair.before:
        broken = repair.before.drop > repair.max_drop
        console.print("", plain(f"Before: {_figures(repair.before)}", "bold red" if broken else "bold"), sep="\n")
    for number, culprit in enumerate(repair.culprits[:_CULPRITS], 1):
        place = " ".join(filter(None, [culprit.layer, culprit.module and f"({culprit.module})", f"[{culprit.cause}]"]))
        console.print(plain(f"{number}. {place} emulated", "red"), soft_wrap=True)
        console.print(_indented(culprit.message))
    if len(repair.culprits) > _CULPRITS:
        console.print(f"... and {len(repair.culprits) - _CULPRITS} more in the report")
    if study:
        show_study(console, study)
    timed = any(trial.latency_ms for trial in repair.curve)
    title = f"Repair: {f'run on {repair.runtime}' if timed else 'emulated'}, on {repair.search_images} images"
    console.print("", plain(title, "bold"), sep="\n")
    for change in repair.changes:
        console.print(_indented(change))
    table = _table("layers", f"{name} share", "estimated drop", *["ms"] * timed, "")
    for trial in repair.curve:
        cells = f"{trial.share:.1%}", f"{trial.drop:.4f}", *[rounded(trial.latency_ms)] * timed, "chosen" * trial.chosen
        table.add_row(plain(trial.label), *cells, style="bold" if trial.chosen else None)
    console.print(table)
    if layers := [layer.name for layer in repair.float_layers]:
        console.print(_indented(f"In float: {some(layers, _LAYERS)}"))
    if repair.after:
        style = "bold green" if repair.met else "bold red"
        console.print("", plain(f"After: {_figures(repair.after)}", style), sep="\n")
        table = _table("model", "drop", "ms", "MB")
        table.add_row("float", "", rounded(repair.float_latency_ms), rounded(repair.float_megabytes))
        for title, check in (("before", repair.before), ("after", repair.after)):
            if check:
                table.add_row(title, f"{check.drop:.4f}", rounded(check.latency_ms), rounded(check.megabytes))
        console.print(table)
        console.print(plain(repair.summary, style), soft_wrap=True)
    advice = "Deploy" if repair.met else "The nearest model found is"
    console.print(plain(f"{advice} {out / 'repaired.onnx'}; keep_float.* are for other tools"), soft_wrap=True)
    if repair.build_command:
        console.print(
            plain(f"To keep its precisions in TensorRT 10, build it with: {repair.build_command}"), soft_wrap=True
        )


def _figures(check: Verification) -> str:
    if check.metric:
        figure = f"{check.metric} {check.accuracy:.4f} against the reference's {check.reference_accuracy:.4f}"
    else:
        figure = f"estimated drop {check.estimated_drop:.4f}, without labels"
    return f"{figure} ({check.runtime})"


def _table(*headers: str) -> Table:
    table = Table(*headers, box=None, padding=(0, 0, 0, 3), header_style="dim")
    for column in table.columns[1:]:
        column.justify = "right"
    return table


def _indented(text: str) -> Padding:
    return Padding(plain(text), (0, 0, 0, 3), expand=False)
