import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import msgspec
import numpy as np
import pytest
from pytest import approx

from parity.compare import kernel, stats
from parity.compare.stats import CpuMeter, measure, piece_sums
from parity.compare.stats_sums import Sums
from parity.core.errors import InputError
from parity.core.stats import Stats


def check(found, a, b):
    """Against the definitions, in the widest float."""
    with np.errstate(invalid="ignore"):
        x, y = a.astype(np.float64).astype(np.longdouble), b.astype(np.float64).astype(np.longdouble)
    good = np.isfinite(x) & np.isfinite(y)
    assert (found.reference_nonfinite, found.actual_nonfinite) == ((~np.isfinite(x)).sum(), (~np.isfinite(y)).sum())
    x, y = np.where(good, x, 0), np.where(good, y, 0)
    error, n = np.abs(y - x), max(good.sum(), 1)
    dd, xx, yy = (error**2).sum(), (x**2).sum(), (y**2).sum()
    assert found.count == a.size
    figures = [found.max_error, found.mean_error, found.rms_error, found.reference_rms, found.reference_peak]
    wanted = [error.max(), error.sum() / n, np.sqrt(dd / n), np.sqrt(xx / n), np.abs(x).max()]
    assert figures == approx([float(value) for value in wanted], rel=5e-6, abs=0)
    assert found.snr_db == (approx(float(10 * np.log10(xx / dd)), abs=1e-4) if xx and dd else None)
    assert found.cosine == (approx(float((x * y).sum() / np.sqrt(xx * yy)), abs=2e-6) if xx and yy else None)
    if good.any():
        at = found.worst_index
        assert float(error[at]) == approx(found.max_error, rel=1e-6, abs=0)
        assert (found.worst_reference, found.worst_actual) == (x[at], y[at])
    if a.ndim >= 3:
        channels = np.sqrt((error**2).mean(tuple(set(range(a.ndim)) - {1}))).astype(np.float64)
        assert found.channel_errors == approx(channels, rel=5e-6, abs=1e-6 * channels.max())
        assert channels[found.worst_channel] == approx(channels.max(), rel=5e-6, abs=0)
    else:
        assert found.worst_channel is None
    assert msgspec.json.decode(msgspec.json.encode(found), type=Stats) == found


def pair(random, shape, scale=1.0, noise=1e-3):
    a = random.standard_normal(shape)
    return np.asarray(a * scale), np.asarray((a + noise * random.standard_normal(shape)) * scale)


@pytest.mark.parametrize("seed", range(120))
def test_random_tensors_agree_with_the_definitions(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(stats, "_IN_PLACE", int(random.integers(200, 5000)))
    monkeypatch.setattr(stats, "_COPIED", int(random.integers(20, 500)))
    monkeypatch.setattr(stats, "_WIDENED", int(random.integers(20, 200)))
    monkeypatch.setattr(stats, "_THREADS_FROM", 3000)
    shape = tuple(random.integers(1, 14, random.integers(0, 5)))
    types = [np.float32] * 4 + [np.float64, np.float16, ml_dtypes.bfloat16, ">f4", np.int16]
    a, b = (x.astype(types[random.integers(len(types))]) for x in pair(random, shape, 50, 10 ** random.uniform(-6, 1)))
    for x in (a, b):
        if x.dtype != np.int16 and random.random() < 0.25:
            x.flat[random.integers(x.size, size=3)] = [np.nan, np.inf, -np.inf]
    if seed % 3 == 0 and shape:
        a, b = np.asfortranarray(a)[..., ::2], b[..., ::2]
    check(measure(a, b), a, b)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f4", 10.0**power) for power in (-42, -30, -20, -15, -11, 0, 15, 19, 30, 37)] + [("f8", 1e-250), ("f8", 1e250)],
)
def test_huge_and_tiny_magnitudes(dtype, scale):
    a, b = (x.astype(dtype) for x in pair(np.random.default_rng(0), (1, 3, 3000), scale))
    for other in (b, -b, b * 0, np.ones_like(b), np.full_like(b, 1e-30)):
        check(measure(a, other), a, other)


def test_error_does_not_grow_with_size():
    a = np.full(5_000_000, 0.1, np.float32)
    found = measure(a, a * 3)
    assert (found.mean_error, found.reference_rms) == approx((0.2, 0.1), rel=5e-6)


def test_cosine_resolves_small_angles():
    a, b = (x.astype("f4") for x in pair(np.random.default_rng(0), 10_000, noise=1e-5))
    assert 1 - measure(a, b).cosine == approx(5e-11, rel=0.1)


@pytest.mark.parametrize(
    ("dtype", "a", "b", "error"),
    [
        ("u1", 2, 1, 1),
        ("i1", -128, 127, 255),
        ("?", True, False, 1),
        ("i4", 2**31 - 1, 2**31 - 2, 1),
        ("i8", -(2**63), 2**63 - 1, 2.0**64),
        ("i8", 2**62, 2**62 + 1, 1),
        ("u8", 2**64 - 1, 2**64 - 2, 1),
    ],
)
def test_integers_neither_wrap_nor_round(dtype, a, b, error):
    assert measure(np.array([a], dtype), np.array([b], dtype)).max_error == error


def test_nan_on_both_sides_is_no_agreement():
    nan = np.full(4, np.nan, np.float32)
    found = measure(nan, nan)
    assert (found.reference_nonfinite, found.actual_nonfinite, found.relative_error) == (4, 4, math.inf)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("spoilt", [slice(0, 1), slice(-1, None), slice(0, 5000), slice(0, None, 3), slice(None)])
@pytest.mark.parametrize("noise", [0, 1e-2])
def test_nan_and_infinity_stay_in_the_kernel(dtype, spoilt, noise, monkeypatch):
    monkeypatch.delattr(stats, "_exact")
    a, b = (x.astype(dtype) for x in pair(np.random.default_rng(0), (1, 3, 3000), noise=noise))
    b.flat[spoilt] = [np.nan, np.inf, -np.nan, -np.inf]
    a.flat[[0, 77]] = np.inf
    check(measure(a, b), a, b)


def test_empty_unequal_and_unreal_tensors():
    assert measure(np.zeros((1, 0, 6)), np.zeros((1, 0, 6))).count == 0
    with pytest.raises(InputError, match=r"\[3, 6\] with one of \[1, 6\]"):
        measure(np.zeros((1, 6)), np.zeros((3, 6)))
    with pytest.raises(InputError, match="complex"):
        measure(np.zeros(2, complex), np.zeros(2, complex))


@pytest.mark.parametrize("compiled", [True, False])
def test_both_paths_count_elements_past_the_tolerance(compiled):
    a, b = (x.astype("f4") for x in pair(np.random.default_rng(0), 9000))
    outside = Sums.of(piece_sums(a, b, rtol=1e-3, atol=5e-4, compiled=compiled)).outside
    assert outside == (~np.isclose(b, a, 1e-3, 5e-4)).sum() > 0


def test_mapped_channel_slices_are_not_copied(tmp_path):
    import tracemalloc

    np.save(tmp_path / "a.npy", np.random.default_rng(0).random((1, 84, 8400), np.float32))
    a = np.load(tmp_path / "a.npy", mmap_mode="r")[:, 4:]
    b = a + np.float32(0.5)
    measure(a, b)
    tracemalloc.start()
    found, peak = measure(a, b), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.mean_error == approx(0.5)
    assert peak < 20_000


def test_threads_do_not_share_sums():
    a = np.zeros((1, 8, 50_000), np.float32)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: measure(a, a + i).mean_error, range(16))) == list(range(16))


def test_the_meter_sums_images_and_names_the_worst():
    import torch

    a, b = (x.astype("f4") for x in pair(np.random.default_rng(0), (3, 4, 5)))
    b[1, 2, 3] += 1
    meter = CpuMeter()
    for i, name in enumerate(["first", "second", "third"]):
        meter.add("fixed", torch.tensor(a[i : i + 1], requires_grad=True), b[i : i + 1])
        meter.add("dynamic", a[:, :i], b[:, :i])
        meter.finish_image(name)
    found, whole = meter.totals(), measure(a, b)
    assert (found["fixed"].worst_image, found["fixed"].worst_index, found["fixed"].count) == ("second", (0, 2, 3), 60)
    assert found["fixed"].channel_errors == approx(whole.channel_errors)
    assert found["fixed"].snr_db == approx(whole.snr_db)
    assert (found["dynamic"].count, found["dynamic"].worst_channel) == (45, None)


def test_the_kernel_compiles_once_into_the_cache(tmp_path):
    code = (
        "import sys, numpy; from parity.compare.stats import measure; x = numpy.ones(9, 'f');"
        "print(measure(x, 3 * x).max_error, 'numba' in sys.modules)"
    )
    environment = {**os.environ, "PARITY_CACHE": str(tmp_path)}
    runs = [subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) for _ in range(2)]
    assert runs == ["2.0 True\n", "2.0 False\n"]


def test_every_half_widens_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(kernel.as_float32(halves), halves)


@pytest.mark.parametrize("name", ["scan", "scan_finite", "from_half"])
def test_the_kernel_needs_nothing_from_numba_at_run_time(name):
    from llvmlite import binding

    from parity.compare import kernel_source

    module = binding.parse_assembly(kernel_source.build(name).inspect_llvm())
    needed = [item.name for item in (*module.functions, *module.global_variables) if item.is_declaration]
    assert [symbol for symbol in needed if not symbol.startswith("llvm.")] == []
