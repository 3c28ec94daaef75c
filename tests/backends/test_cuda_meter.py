"""The GPU meter against the CPU's."""

import msgspec
import numpy as np
import pytest
import torch

from parity.backends.cuda import meter, runtime
from parity.backends.cuda.meter import GpuMeter
from parity.compare.stats import CpuMeter
from parity.core.errors import InputError
from tests.backends.cuda_emulator import machine  # noqa: F401

SHAPES = [(), (1,), (0, 3, 2), (7, 5), (1, 3, 5, 7), (2, 3, 20, 20), (1, 600, 3), (2, 2, 2100), (20_000,)]


def pair(shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    reference = torch.randn(shape, generator=generator)
    return reference, reference + torch.randn(shape, generator=generator) / 100


def assert_meters_agree(images):
    ours, theirs = GpuMeter(), CpuMeter()
    for name, pairs in images.items():
        for key, reference, actual in pairs:
            theirs.add(key, reference, actual)
            ours.add(key, *(t.to(runtime.DEVICE) if torch.is_tensor(t) else t for t in (reference, actual)))
        ours.finish_image(name)
        theirs.finish_image(name)
    got, wanted = ours.totals(), theirs.totals()
    assert list(got) == list(wanted)
    for key in wanted:
        for field, value in msgspec.structs.asdict(wanted[key]).items():
            if field == "worst_image" and not wanted[key].worst_index and not wanted[key].max_error:
                continue  # There is no worst element.
            near = (
                pytest.approx(value, rel=1e-5, abs=1e-5 * (field in ("snr_db", "cosine")))
                if isinstance(value, float | list)
                else value
            )
            assert getattr(got[key], field) == near, (key, field)


@pytest.mark.parametrize("piece", [128, meter.PIECE])
def test_many_pairs_over_several_images(piece, monkeypatch):
    monkeypatch.setattr(meter, "PIECE", piece)
    assert_meters_agree({f"image{i}": [(str(shape), *pair(shape, i)) for shape in SHAPES] for i in range(3)})


def test_narrow_wide_and_integer_types():
    a, b = (side * 20 for side in pair((1, 4, 8, 8)))
    types = [torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int64, torch.bool]
    pairs = [(f"{t}", a, b.to(t)) for t in types] + [(f"both {t}", a.to(t), b.to(t)) for t in types]
    assert_meters_agree({"image": pairs})


def test_nan_infinity_extremes_and_equal_tensors():
    a, b = pair((1, 4, 8, 8))
    holes, nothing = b.clone(), torch.full_like(a, torch.nan)
    holes[0, 0, 0, :2], holes[0, 2, 3, 3] = torch.inf, torch.nan
    pairs = [("holes", a, holes), ("turned", holes, a), ("nothing", a, nothing), ("equal", a, a)]
    assert_meters_agree({"image": [*pairs, ("huge", a * 5e37, b * -5e37), ("tiny", a * 1e-30, b * 1e-30)]})


def test_views_arrays_repeated_keys_and_changing_shapes(monkeypatch):
    monkeypatch.setattr(meter, "_HELD_ELEMENTS", 100)
    a, b = pair((1, 4, 8, 8))
    first = [("turned", a.mT, b.mT), ("array", a.numpy(), b), ("twice", a, b), ("twice", *pair(a.shape, 1))]
    first += [("size", a, b), ("channels", a, b)]
    assert_meters_agree({"one": first, "two": [("size", *pair((1, 4, 9, 9), 2)), ("channels", *pair((1, 5, 2), 3))]})


def test_a_tensor_off_the_alignment_of_wide_loads():
    a, b = (side.to(runtime.DEVICE)[1:] for side in pair((65,)))
    ours = GpuMeter()
    ours.add("x", a, b)
    assert ours.totals()["x"].worst_index == (int((a - b).abs().argmax()),)


def test_unequal_shapes_are_refused():
    with pytest.raises(InputError, match=r"\[3, 6\]"):
        GpuMeter().add("x", np.zeros((1, 6)), np.zeros((3, 6)))
