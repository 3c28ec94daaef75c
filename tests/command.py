"""The `parity` command in this process, which spares each case the seconds that importing PyTorch takes."""

import io
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from parity.cli.main import main
from parity.execute.worker import Worker


@contextmanager
def in_process():
    """Yields what is printed."""
    screen = io.StringIO()
    with mock.patch("parity.commands.session.ChildWorker", Worker), redirect_stdout(screen), redirect_stderr(screen):
        yield screen


def parity(*arguments):
    """The exit status, and all that was printed."""
    words = ["parity", *map(str, arguments)]
    with in_process() as screen, mock.patch.object(sys, "argv", words), pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code, screen.getvalue()


def pytest_front(*arguments):
    with in_process() as screen:
        status = pytest.main([*map(str, arguments), "-p", "no:cacheprovider"])
    return status, screen.getvalue()
