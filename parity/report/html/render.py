"""Filling a template. Every value is escaped unless it is one of Parity's own files."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined
from jinja2.bccache import Bucket

from parity.core.cache import root

_HERE = Path(__file__).parent


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def source(*names: str) -> str:
    """These styles or scripts, joined."""
    return "\n".join((_HERE / name).read_text("utf-8") for name in names)


class _Compiled(FileSystemBytecodeCache):
    """Compiling the templates takes half a second. A cache that cannot be used costs that, and not the report."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(Exception):
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            Path(self.directory).mkdir(parents=True, exist_ok=True)
            super().dump_bytecode(bucket)


@cache
def _environment() -> Environment:
    loader = FileSystemLoader(_HERE / "templates")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.bytecode_cache = _Compiled(str(root().with_name("templates")), f"{jinja2.__version__}-%s")
    environment.globals["source"] = source
    return environment
