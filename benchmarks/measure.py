"""Timing a whole process."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")

PARITY = (sys.executable, "-m", "parity")


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    """The most that the process and its children held at once."""
    status: int
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s {self.gigabytes:5.2f} GB"


def data(*parts: str) -> Path:
    return Path(os.environ["PARITY_TEST_DATA"], *parts).resolve()


def measure(*command: object, expect: tuple[int, ...] = (0,), cwd: Path | None = None, **environment: object) -> Cost:
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=variables, cwd=cwd)
        family, polls = [process], 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = family if (polls := polls + 1) % 20 else [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        log.seek(0)
        cost = Cost(seconds, peak / 1e9, process.returncode, log.read())
    if cost.status not in expect:
        raise SystemExit(f"{' '.join(map(str, command))} ended with status {cost.status}:\n{cost.output[-3000:]}")
    return cost
