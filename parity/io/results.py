"""results.json."""

from pathlib import Path

import msgspec

from parity.core.errors import InputError
from parity.core.paths import write_atomically
from parity.core.results import FORMAT, Results
from parity.io.text import read_text


class _Header(msgspec.Struct):
    format: int


def write_results(results: Results, path: Path) -> None:
    write_atomically(path, msgspec.json.encode(results))


def read_results(path: Path) -> Results:
    text = read_text(path)
    try:
        if (found := msgspec.json.decode(text, type=_Header).format) != FORMAT:
            raise InputError(f"{path}: results format {found}, but this Parity reads format {FORMAT}; upgrade it")
        return msgspec.json.decode(text, type=Results)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: not a Parity results file ({error})") from error
