"""What can still be read from a case file that does not parse."""

import codecs
import contextlib
import re
from difflib import get_close_matches
from pathlib import Path

import msgspec

from parity.core.case import Case


def salvaged(path: Path) -> dict[str, str]:
    """Its top-level keys whose values are text, line by line.

    A value whose quotes are wrong is taken as written. The keys that choose the output folder may be mistyped.
    """
    try:
        content = path.read_bytes()
    except OSError:
        return {}
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    top = re.split(r"(?m)^\s*\[", content.decode("utf-16" if wide else "utf-8-sig", "replace"))[0]
    found: dict[str, str] = {}
    for key, written in re.findall(r"(?m)^[ \t]*(\w+)[ \t]*[=:][ \t]*([^\r\n]+)", top):
        value = written.partition(" #")[0].strip(" \t\"'")
        with contextlib.suppress(msgspec.DecodeError):
            value = msgspec.toml.decode(f"value = {written}")["value"]
        if value and isinstance(value, str):
            found.setdefault(key, value)
    strange = [key for key in found if key not in Case.__struct_fields__]
    return {key: found[near] for key in ("out", "name") for near in get_close_matches(key, strange, 1, 0.65)} | found
