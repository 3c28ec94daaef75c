"""The statistics kernel against a plain read of both arrays: `python -m benchmarks.kernel`.

The plain read is NumPy's vectorised integer maximum over the same bytes, the fastest pass that NumPy has.
"""

import timeit
from collections.abc import Callable

import numpy as np

from parity.compare.stats import CpuMeter

SHAPES = [(1, 4, 2, 2), (1, 256, 20, 20), (1, 64, 80, 80), (1, 84, 8400), (1, 16, 320, 320), (1, 64, 1024, 1024)]


def best(work: Callable[[], object], size: int) -> float:
    number = max(1, min(200, 20_000_000 // size))
    return min(timeit.repeat(work, number=number, repeat=9)) / number


def row(shape: tuple[int, ...]) -> str:
    reference = np.random.default_rng(0).random(shape, np.float32)
    actual = reference * np.float32(1.001)
    meter = CpuMeter()
    kernel = best(lambda: meter.add("tensor", reference, actual), reference.size)
    read = best(lambda: (reference.view(np.int32).max(), actual.view(np.int32).max()), reference.size)
    speed = 2 * reference.nbytes / kernel / 1e9
    actual.flat[::7] = np.nan
    spoilt = best(lambda: meter.add("tensor", reference, actual), reference.size)
    cells = f"{kernel * 1e6:,.0f} | {read * 1e6:,.0f} | {kernel / read:.2f} | {speed:.1f} | {spoilt * 1e6:,.0f}"
    return f"| {list(shape)} | {cells} |"


if __name__ == "__main__":
    print("| float32 shape | kernel, µs | plain read, µs | ratio | GB/s | with NaN, µs |\n|---|---|---|---|---|---|")
    for shape in SHAPES:
        print(row(shape))
