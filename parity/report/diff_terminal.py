"""`parity diff` on one screen."""

from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from parity.compare.diff_results import Diff, TensorDiff
from parity.core.stats import Stats
from parity.core.words import some
from parity.report.terminal import plain

FIGURES = ("max error", "SNR dB", "cosine")

_STYLES = {"pass": "green", "fail": "red", "error": "red", "skip": "yellow"}
_ROWS = 12
_DETAILS = 6
_NAMES = 8


def show_diff(diff: Diff, console: Console) -> None:
    for part in _parts(diff):
        console.print(part)


def figures(stats: Stats | None) -> list[str]:
    """The cells under `FIGURES`."""
    values = (stats.max_error, stats.snr_db, stats.cosine) if stats else [None] * len(FIGURES)
    forms = (".3g", ".1f", ".6f")
    return ["-" if value is None else format(value, form) for value, form in zip(values, forms, strict=True)]


def label(tensor: TensorDiff) -> str:
    return f"{tensor.name} → {tensor.actual_name}" if tensor.actual_name else tensor.name


def _parts(diff: Diff) -> Iterator[RenderableType]:
    yield plain(f"reference  {diff.reference}", "dim")
    yield plain(f"actual     {diff.actual}", "dim")
    if diff.tensors:
        names = Column("tensor", overflow="fold"), Column("reference", overflow="fold")
        table = Table("", *names, *(Column(name, justify="right") for name in FIGURES), box=None, pad_edge=False)
        for tensor in diff.tensors[:_ROWS]:
            status = Text(tensor.status, _STYLES[tensor.status])
            table.add_row(status, plain(label(tensor)), plain(tensor.reference_type), *figures(tensor.stats))
        yield from ("", table, "")
    if len(diff.tensors) > _ROWS:
        yield Text(f"and {len(diff.tensors) - _ROWS:,} more; --out writes a page with all of them", "dim")
    for tensor in [tensor for tensor in diff.tensors if tensor.status == "fail"][:_DETAILS]:
        limit = f" ({tensor.tolerance})" if tensor.tolerance and not tensor.cause else ""
        yield plain(tensor.name, "bold") + plain(f": {tensor.summary}{limit}", "not bold")
    yield from _listed("only in the reference", diff.only_in_reference, "red")
    yield from _listed("only in the actual", diff.only_in_actual, "red")
    yield from _listed("not dumps, ignored", diff.ignored, "dim")
    yield plain(f"{diff.verdict.upper()}  {diff.summary}", f"bold {_STYLES[diff.verdict]}")


def _listed(title: str, names: Sequence[str], style: str) -> Iterator[Text]:
    if names:
        yield plain(f"{title}: {some(names, _NAMES)}", style)
