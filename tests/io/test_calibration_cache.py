import pytest

from parity.core.errors import InputError
from parity.io.calibration_cache import is_cache, read_cache

CLEAN = "TRT-8601-EntropyCalibration2\nimages: 3c010204\nonnx::Conv_1: 3f800000\n(Unnamed Layer* 9) [TopK]_output: 0\n"


def saved(tmp_path, text, name="model.cache"):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", " \n\n") + "\0",
        CLEAN.replace("3f8", "3F8"),
    ],
    ids=["clean", "crlf", "bom", "blank lines and a nul", "upper case"],
)
def test_a_cache_as_people_save_it(tmp_path, text):
    path = saved(tmp_path, text, "scales.txt")
    cache = read_cache(path)
    assert is_cache(str(path)) and cache.calibrator == "entropy"
    assert cache.ranges == {"images": pytest.approx(1), "onnx::Conv_1": 127, "(Unnamed Layer* 9) [TopK]_output": 0}


def test_onnx_runtimes_table_holds_ranges(tmp_path):
    assert read_cache(saved(tmp_path, "images 1.0\n/a/b 5.5\n")).ranges == {"images": 1, "/a/b": 5.5}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "no scales"),
        ("TRT-8601-MinMaxCalibration\n", "no scales"),
        (CLEAN + "x: 3c01", "line 5"),
        (CLEAN + "x: 0.5", "line 5"),
        ("images: 3e010204\n", "line 1.*header"),
        (CLEAN + "images: 3f800000", "second, different scale for 'images'"),
    ],
)
def test_a_damaged_cache_is_refused_by_name(tmp_path, text, problem):
    with pytest.raises(InputError, match=f"model.cache.*{problem}"):
        read_cache(saved(tmp_path, text))


def test_images_are_no_cache(tmp_path):
    assert (
        not is_cache(None) and not is_cache(str(tmp_path)) and not is_cache(str(saved(tmp_path, "a.jpg\n", "list.txt")))
    )


@pytest.mark.parametrize(("name", "count"), [("trt8401.cache", 266), ("trt8502.table", 459), ("trt100300.cache", 343)])
def test_real_caches(data, name, count):
    ranges = read_cache(data / "calibration" / name).ranges
    assert len(ranges) == count and next(iter(ranges.values())) == pytest.approx(1, abs=0.05)
