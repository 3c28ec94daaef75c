"""Fetching a file."""

import http.client
import urllib.request
from pathlib import Path

from parity.core.errors import InputError
from parity.core.paths import atomic
from parity.core.progress import announce


def download(url: str, path: Path) -> None:
    """`path` appears only when it is complete."""
    announce(f"downloading {path.name}")
    try:
        with urllib.request.urlopen(url, timeout=30) as response, atomic(path) as scratch:
            scratch.write_bytes(response.read())
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"{path}: no such file, and downloading {url} failed ({error})") from error
