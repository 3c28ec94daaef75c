"""The user's own Python, named as `module:name` or `file.py:name`."""

import importlib
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from parity.core.errors import InputError, one_line


def names_code(text: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[\w.]{2,}):\w+", text))


def load_object(text: str) -> Any:
    """A module is looked for in the working folder too, and a file may import its neighbours."""
    if not names_code(text):
        raise InputError(f"{text!r} is not of the form module:function or file.py:function")
    where, _, name = text.rpartition(":")
    is_file = where.endswith(".py")
    if (folder := str(Path(where).resolve().parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        members = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    except Exception as error:  # The user's code.
        raise InputError(f"{text}: cannot be imported ({one_line(error)})") from error
    if name not in members:
        raise InputError(f"{text}: {where} has no {name!r}")
    return members[name]
