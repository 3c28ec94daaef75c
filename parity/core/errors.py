"""Errors that reach the user as one line."""

from collections.abc import Iterable
from difflib import get_close_matches


class ParityError(Exception):
    """Parity could not make a comparison. Commands exit with status 2."""


class InputError(ParityError):
    """A file, option or setting is unusable. The message names it and the cause."""


class UnsupportedError(ParityError):
    """A backend has no way to run this stage, precision or graph."""


def unknown(what: str, given: str, valid: Iterable[str]) -> InputError:
    """The error for a name that is not among `valid`, with the nearest one that is."""
    choices = sorted(valid)
    nearest = get_close_matches(given.lower(), choices, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return InputError(f"unknown {what} {given!r}; {hint}")


def one_line(error: BaseException) -> str:
    """An error's text, fit for a line of a report. Foreign errors keep their type's name."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    text = " ".join(str(error).split())
    return text if isinstance(error, ParityError) else f"{type(error).__name__}: {text[:400]}"
