"""`parity diff`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from parity.cli.shared import console
from parity.core.errors import InputError

_BY_TYPE = "by element type"


def _option(metavar: str, words: str, *names: str, default: str | bool = False) -> Any:
    return typer.Option(*names, metavar=metavar, help=words, show_default=default)


def diff(
    reference: Annotated[Path, typer.Argument(metavar="A", help="The reference: a dump file or a folder of them.")],
    actual: Annotated[Path, typer.Argument(metavar="B", help="What is checked against it.")],
    renames: Annotated[
        list[str] | None, _option("A=B", "Pair these two names; or a JSON file of such pairs. Repeatable.", "--map")
    ] = None,
    only: Annotated[
        list[str] | None, _option("GLOB", "Compare only these images, stages or tensors. Repeatable.")
    ] = None,
    rtol: Annotated[float | None, _option("X", "Relative tolerance of each element.", default=_BY_TYPE)] = None,
    atol: Annotated[float | None, _option("X", "Absolute tolerance of each element.", default=_BY_TYPE)] = None,
    detections: Annotated[bool, typer.Option("--detections", help="Match every tensor as rows of boxes.")] = False,
    pixels: Annotated[float | None, _option("X", "How far a detection's corner may move.")] = None,
    score: Annotated[float | None, _option("X", "How far a detection's score may change.")] = None,
    shape: Annotated[str | None, _option("1x84x8400", "The shape of headerless files.")] = None,
    dtype: Annotated[str | None, _option("TYPE", "The element type of headerless files, such as fp16.")] = None,
    out: Annotated[Path | None, _option("FOLDER", "Write index.html and results.json here.")] = None,
) -> None:
    """Compare two dump files or folders, with no model."""
    from parity import api
    from parity.report.diff_terminal import show_diff

    if out:  # Before an option can be refused.
        from parity.report.diff_html import withdraw_diff

        withdraw_diff(out.expanduser())
    found = api.diff(
        reference,
        actual,
        map={old: new for given in renames or () for old, new in _pairs(given).items()},
        only=[pattern for given in only or () for pattern in given.split(",")],
        out=out,
        rtol=rtol,
        atol=atol,
        detections=detections,
        pixels=pixels,
        score=score,
        shape=None if shape is None else _shape(shape),
        dtype=dtype,
    )
    show_diff(found, console())
    raise typer.Exit(found.exit_status)


def _pairs(given: str) -> dict[str, str]:
    from parity.io.formats.buffers import unique
    from parity.io.text import read_text

    if "=" in given and not Path(given).is_file():
        old, _, new = given.partition("=")
        return {old.strip(): new.strip()}
    text = read_text(Path(given).expanduser())
    try:
        pairs = json.loads(text, object_pairs_hook=unique)
    except (ValueError, InputError) as error:
        raise InputError(f"{given}: is no JSON object of names ({error})") from None
    if not isinstance(pairs, dict) or not all(isinstance(name, str) for name in pairs.values()):
        raise InputError(f'{given}: must look like {{"name in A": "name in B"}}')
    return pairs


def _shape(given: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[\[(]?\d+([xX, ]+\d+)*[\])]?", given):
        raise InputError(f"--shape {given!r} is not like 1x84x8400")
    return tuple(map(int, re.findall(r"\d+", given)))
