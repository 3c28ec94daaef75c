"""A repair and a calibration study on the terminal."""

from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from parity.core.repair import Repair, Study, Verification
from parity.core.words import plural, some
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
    console.print("", plain(f"Repair: emulated on {repair.search_images} images", "bold"), sep="\n")
    for change in repair.changes:
        console.print(_indented(change))
    table = _table("layers", f"{name} share", "estimated drop", "")
    for trial in repair.curve:
        mark = "chosen" if trial.label == f"{len(repair.float_layers)} in float" else ""
        table.add_row(
            plain(trial.label), f"{trial.share:.1%}", f"{trial.drop:.4f}", mark, style="bold" if mark else None
        )
    console.print(table)
    if layers := [layer.name for layer in repair.float_layers]:
        console.print(_indented(f"In float: {some(layers, _LAYERS)}"))
    if repair.after:
        style = "bold green" if repair.met else "bold red"
        console.print("", plain(f"After: {_figures(repair.after)}", style), plain(repair.summary, style), sep="\n")
    console.print(plain(f"Wrote {out / 'repaired.onnx'}, and keep_float.* for other tools"), soft_wrap=True)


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
