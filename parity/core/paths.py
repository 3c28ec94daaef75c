"""Where shipped files lie, and how files are written."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from parity.core.errors import ParityError

PACKAGE = Path(__file__).resolve().parent.parent
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_ENTRY = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)


def resource(name: str) -> Path:
    """`cases` or `fixtures`: inside the package once installed, beside it in a checkout."""
    installed = PACKAGE / name
    return installed if installed.is_dir() else PACKAGE.parent / name


@contextmanager
def writing(what: object, advice: str = "") -> Iterator[None]:
    """Name what could not be written, which the error of a full disk does not."""
    try:
        yield
    except OSError as error:
        cut_short = str(error).endswith(" written")  # How NumPy reports a full disk, with no error number.
        if not cut_short and error.errno not in (*_NO_ROOM, *_NO_ENTRY):
            raise  # Such as a library that the block could not load.
        cause = "the disk is full" if cut_short else error.strerror
        raise ParityError(f"{what}: cannot be written ({cause}){advice}") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path with `path`'s suffix, which replaces `path` only if the block completes."""
    scratch = path.with_name(f".{os.getpid()}-{uuid.uuid4().hex[:8]}{path.suffix}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)
