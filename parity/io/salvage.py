"""What can still be read from a case file that does not parse."""

import codecs
import contextlib
import re
from pathlib import Path

import msgspec


def salvaged(path: Path) -> dict[str, str]:
    """Its top-level keys whose values are text, line by line. A value whose quotes are wrong is taken as written."""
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
    return found
