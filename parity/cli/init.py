"""`parity init`."""

from pathlib import Path
from typing import Annotated

import typer

from parity.core.options import OPTIONS

_HELP = {option.name: option.help for option in OPTIONS}


def init(
    weights: Annotated[str, typer.Argument(help="A checkpoint, float .onnx, .pt2 or module:function.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the weights' name, as .toml.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the family that fits.")] = None,
    images: Annotated[str | None, typer.Option(metavar="PATH", help=_HELP["images"])] = None,
    labels: Annotated[str | None, typer.Option(metavar="PATH", help=_HELP["labels"])] = None,
    imgsz: Annotated[str | None, typer.Option(metavar="SIZE", help=_HELP["imgsz"])] = None,
    trust: Annotated[bool, typer.Option("--trust", help=_HELP["trust"])] = False,
) -> None:
    """Write a case file, with what a model tells of itself."""
    from parity import api

    typer.echo(api.init(weights, out, model=model, images=images, labels=labels, imgsz=imgsz, trust=trust))
