"""Filling a template. Every value is escaped unless it is one of Parity's own files."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

_HERE = Path(__file__).parent


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def source(*names: str) -> str:
    """These styles or scripts, joined."""
    return "\n".join((_HERE / name).read_text("utf-8") for name in names)


@cache
def _environment() -> Environment:
    loader = FileSystemLoader(_HERE / "templates")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["source"] = source
    return environment
