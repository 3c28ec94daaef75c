"""Fetching a file."""

import http.client
import urllib.request
from pathlib import Path

from parity.core.errors import InputError
from parity.core.paths import write_atomically
from parity.core.progress import announce


def download(url: str, path: Path) -> None:
    """`path` appears only when it is complete."""
    announce(f"downloading {path.name}")
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"{path}: no such file, and downloading {url} failed ({error})") from error
    write_atomically(path, content)
