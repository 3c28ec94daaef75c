"""A reader that leaves, and a user who does."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

PARITY = [sys.executable, "-m", "parity"]


@pytest.mark.parametrize(("line", "status"), [("--help", 0), ("diff a.npy a.npy", 0), ("diff a.npy absent.npy", 2)])
def test_a_closed_pipe_does_not_change_the_status(line, status, tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3, np.float32))
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.call([*PARITY, *line.split()], stdout=writer, stderr=writer, cwd=tmp_path) == status
    os.close(writer)


def test_ctrl_c_while_the_libraries_load_prints_no_traceback(tmp_path):
    command = [*PARITY, "run", "--out", tmp_path]
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A job in the background starts with it ignored.
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=listen
    ) as process:
        while process.poll() is None and not (tmp_path / "results.json").exists():
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
