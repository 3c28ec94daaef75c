"""`parity diff`, whole process, on two small files and on two large ones: `python -m benchmarks.diff [GB]`.

Files are in the page cache, and Parity's kernel in its cache. The peer is `np.testing.assert_allclose` with loading.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PARITY = [str(Path(sys.executable).with_name("parity")), "diff"]
PEER = """
import sys, time, numpy as np
start = time.perf_counter(); a, b = map(np.load, sys.argv[1:]); np.testing.assert_allclose(b, a, 3e-4, 1e-4)
print(f"NumPy, less start-up: {time.perf_counter() - start:.2f} s", file=sys.stderr)
"""
IN_PROCESS = """
import sys, time, tracemalloc
from parity.api import diff
start = time.perf_counter(); diff(*sys.argv[1:]); first = time.perf_counter() - start
start = time.perf_counter(); diff(*sys.argv[1:]); again = time.perf_counter() - start
tracemalloc.start(); diff(*sys.argv[1:])
peak = tracemalloc.get_traced_memory()[1]
print(f"API: first call {first:.2f} s, second {again:.2f} s; allocated {peak / 1e6:.1f} MB")
"""
DATA_LIMIT = 300_000_000
ENVIRONMENT = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # Each idle BLAS thread reserves memory against the cap.


def write_pair(folder: Path, shape: tuple[int, ...]) -> list[str]:
    reference = np.random.default_rng(0).random(shape, np.float32)
    np.save(folder / "a.npy", reference)
    reference *= np.float32(1.000001)
    np.save(folder / "b.npy", reference)
    return [str(folder / "a.npy"), str(folder / "b.npy")]


def seconds(command: list[str], repeat: int, capped: bool = False) -> float:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (DATA_LIMIT, DATA_LIMIT))

    times = []
    for _ in range(repeat):
        start = time.perf_counter()
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, env=ENVIRONMENT, preexec_fn=cap if capped else None
        )
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    gigabytes = float(sys.argv[1]) if sys.argv[1:] else 1.0
    with tempfile.TemporaryDirectory() as scratch:
        files = write_pair(Path(scratch), (1, 84, 8400))
        print(f"two 2.8 MB files: {seconds(PARITY + files, 5):.2f} s")
        files = write_pair(Path(scratch), (1, round(256 * gigabytes), 1024, 1024))
        seconds(PARITY + files, 1)
        ours, peer = seconds(PARITY + files, 5, capped=True), seconds([sys.executable, "-c", PEER, *files], 2)
        print(f"two {gigabytes:g} GiB files: {ours:.2f} s within 300 MB; NumPy {peer:.2f} s; {peer / ours:.1f}x")
        subprocess.run([sys.executable, "-c", IN_PROCESS, *files], check=True)
