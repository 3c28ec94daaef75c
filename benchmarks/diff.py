"""`parity diff`, whole process, on two small files and on two large ones: `python -m benchmarks.diff [GB]`.

Files are in the page cache, and Parity's kernel in its cache. The peer is `np.testing.assert_allclose` with loading.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import PARITY, measure

PEER = "import sys, numpy as np; a, b = map(np.load, sys.argv[1:]); np.testing.assert_allclose(b, a, 3e-4, 1e-4)"
IN_PROCESS = """
import sys, time, tracemalloc
from parity.api import diff
start = time.perf_counter(); diff(*sys.argv[1:]); first = time.perf_counter() - start
start = time.perf_counter(); diff(*sys.argv[1:]); again = time.perf_counter() - start
tracemalloc.start(); diff(*sys.argv[1:])
peak = tracemalloc.get_traced_memory()[1]
print(f"API: first call {first:.2f} s, second {again:.2f} s; allocated {peak / 1e6:.1f} MB")
"""
WITHIN_300_MB = ("prlimit", "--data=300000000")


def write_pair(folder: Path, shape: tuple[int, ...]) -> list[str]:
    reference = np.random.default_rng(0).random(shape, np.float32)
    np.save(folder / "a.npy", reference)
    reference *= np.float32(1.000001)
    np.save(folder / "b.npy", reference)
    return [str(folder / "a.npy"), str(folder / "b.npy")]


def best(repeat: int, *command: object) -> float:
    # Each idle BLAS thread reserves memory against the cap.
    return min(measure(*command, OPENBLAS_NUM_THREADS=1).seconds for _ in range(repeat))


if __name__ == "__main__":
    gigabytes = float(sys.argv[1]) if sys.argv[1:] else 1.0
    with tempfile.TemporaryDirectory() as scratch:
        files = write_pair(Path(scratch), (1, 84, 8400))
        print(f"two 2.8 MB files: {best(5, *PARITY, 'diff', *files):.2f} s")
        files = write_pair(Path(scratch), (1, round(256 * gigabytes), 1024, 1024))
        measure(*PARITY, "diff", *files)
        ours, peer = best(5, *WITHIN_300_MB, *PARITY, "diff", *files), best(2, sys.executable, "-c", PEER, *files)
        print(f"two {gigabytes:g} GiB files: {ours:.2f} s within 300 MB; NumPy {peer:.2f} s; {peer / ours:.1f}x")
        print(measure(sys.executable, "-c", IN_PROCESS, *files).output, end="")
