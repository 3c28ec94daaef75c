import json
import tracemalloc

import numpy as np
import pytest

from parity.api import diff
from parity.core.errors import InputError
from parity.io.dumps import write_raw, write_stage

RANDOM = np.random.default_rng(0)
HEAD = np.concatenate([RANDOM.uniform(0, 640, (1, 4, 500)), RANDOM.random((1, 8, 500)) ** 8], 1).astype("f4")
ROWS = np.float32([[10, 10, 50, 60, 0.9, 1], [100, 80, 160, 200, 0.6, 2], [300, 300, 340, 330, 0.3, 1]])


@pytest.fixture
def compare(tmp_path):
    """Diff two arrays as .npy files, or two dicts as .npz files."""

    def save(name, value):
        path = tmp_path / f"{name}.{'npz' if isinstance(value, dict) else 'npy'}"
        np.savez(path, **value) if isinstance(value, dict) else np.save(path, value)
        return path

    return lambda a, b, **options: diff(save("a", a), save("b", b), **options)


def scaled(index, factor):
    head = HEAD.copy()
    head[index] *= factor
    return head


@pytest.mark.parametrize(
    "actual", [HEAD, HEAD[0], HEAD * np.float32(1.00005) + 1e-6, HEAD.astype("f2"), HEAD.astype(">f8")]
)
def test_rounding_passes(compare, actual):
    assert compare(HEAD, actual).exit_status == 0


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: x.transpose(0, 2, 1), np.ravel])
def test_boxes_cannot_hide_scores(compare, arrange, dtype):
    (found,) = compare(arrange(HEAD), arrange(scaled(np.s_[:, 4:], 0.98)).astype(dtype)).tensors
    assert found.stats.snr_db > 60
    assert found.status == "fail"


def test_the_element_furthest_past_its_limit_is_shown(compare):
    actual = scaled(np.s_[:, :4], 1.001)
    actual[0, 7, 9] += 0.1
    assert "; [0, 7, 9] is" in compare(HEAD, actual).tensors[0].summary


def test_tolerances_can_be_set(compare):
    assert compare(HEAD, HEAD.astype("f2").astype("f4")).verdict == "fail"
    assert compare(HEAD, HEAD * 1.02, rtol=0.03).verdict == "pass"
    assert compare(HEAD, HEAD + 0.5, atol=0.6).verdict == "pass"
    assert compare(HEAD, np.nextafter(HEAD, 1e9), rtol=0).verdict == "fail"


@pytest.mark.parametrize(
    ("reference", "actual", "status"),
    [
        (HEAD, scaled((0, 0, 0), np.nan), 1),
        (scaled((0, 0, 0), np.inf), scaled((0, 0, 0), np.inf), 1),
        (np.ones((3, 6)), np.ones((1, 6)), 1),
        (np.ones((6, 1)), np.ones((1, 6)), 1),
        (np.int64([2**60]), np.int64([2**60 + 1]), 1),
        (np.zeros(9, "f4"), np.full(9, 1e-9, "f4"), 1),
        (np.float32(1), np.float32(2), 1),
        (ROWS, ROWS[:0], 1),
        (ROWS[:0], ROWS[:0], 2),
        ({"conv1": HEAD}, {"conv10": HEAD}, 2),
        ({"x": HEAD, "y": HEAD}, {"x": HEAD}, 1),
        ({"x": HEAD}, {"x": HEAD, "y": HEAD}, 1),
    ],
)
def test_never_a_false_pass(compare, reference, actual, status):
    assert compare(reference, actual).exit_status == status


@pytest.mark.parametrize(
    ("reference", "actual", "cause", "words"),
    [
        (HEAD, HEAD.transpose(0, 2, 1), "memory-layout", "axes [0, 2, 1]; with that undone, the values match"),
        (HEAD, scaled(np.s_[:, 4:], 0).transpose(0, 2, 1), "memory-layout", "out of tolerance"),
        (HEAD, HEAD.astype("f2").view("u2"), "buffer-dtype", "float16 saved as uint16; with that undone, the values"),
        (HEAD.astype("f2").view("u2"), HEAD, "buffer-dtype", "in the reference, float16 saved as uint16"),
    ],
)
def test_mixups_are_named_and_still_fail(compare, reference, actual, cause, words):
    (found,) = compare(reference, actual).tensors
    assert (found.status, found.cause) == ("fail", cause)
    assert words in found.summary


def test_names_pair_exactly_or_by_the_map(compare):
    sides = {"conv1": HEAD, "conv2": -HEAD, "out": ROWS}, {"conv1": -HEAD, "conv10": HEAD, "out": ROWS}
    plain = compare(*sides)
    assert (plain.only_in_reference, plain.only_in_actual) == (["conv2"], ["conv10"])
    assert compare(*sides, map={"conv1": "conv10", "conv2": "conv1"}).summary == "3 matching"
    assert compare(*sides, only=["o*"]).summary == "1 matching"
    assert compare(*sides, only=["typo"]).exit_status == 2
    with pytest.raises(InputError, match="did you mean 'conv10'"):
        compare(*sides, map={"conv1": "conv100"})
    with pytest.raises(InputError, match="two tensors to 'out'"):
        compare(*sides, map={"conv1": "out", "conv2": "out"})


def test_detections_match_in_any_order(compare):
    assert compare({"nms": ROWS}, {"nms": ROWS[None, ::-1]}).tensors[0].summary == "3 kept"
    assert compare({"nms": ROWS}, {"nms": ROWS[1:]}).tensors[0].summary == "2 kept, 1 lost"
    assert compare({"nms": ROWS}, {"nms": ROWS.T}).tensors[0].cause == "memory-layout"
    assert compare({"nms": ROWS}, {"nms": ROWS.ravel()}).verdict == "fail"
    assert compare({"nms": ROWS[:0]}, {"nms": np.float32([])}).verdict == "error"
    assert compare(ROWS, ROWS[::-1]).verdict == "fail"
    moved = ROWS[::-1] + np.float32([2, 0, 2, 0, 0.01, 0])
    assert compare(ROWS, moved, detections=True, score=0.02).tensors[0].summary == "3 moved"
    assert compare(ROWS, moved, detections=True, score=0.02, pixels=3).verdict == "pass"


@pytest.mark.parametrize(("gain", "bias"), [(1, 0), (1 / 255, 0), (1 / 255 / 0.225, -2)])
def test_a_preprocessed_image_may_differ_by_a_grey_level(compare, gain, bias):
    image = RANDOM.integers(0, 256, (3, 16, 16)).astype("f4")
    for levels, verdict in ((1, "pass"), (2, "fail")):
        sides = ({"preprocess": x * gain + bias} for x in (image, image + levels))
        assert compare(*sides).verdict == verdict


def test_folders_pair_across_layouts_and_formats(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    for stem in ("one", "two", "three"):
        write_stage(a, stem, "engine", {"/z": HEAD, "y": -HEAD} if stem == "three" else {"output0": HEAD})
        write_stage(a, stem, "nms", {"nms": ROWS})
        write_raw(a / stem / "nms.bin", ROWS)
    write_raw(b / "one" / "NMS.bin", ROWS[::-1])
    exported = [{"name": "output0", "dimensions": "1x12x500", "values": [float(f"{v:g}") for v in HEAD.flat]}]
    (b / "one" / "engine.json").write_text(json.dumps(exported))
    np.savez(b / "two.npz", Engine=HEAD, nms=ROWS)
    write_raw(b / "three" / "_z.output.1.12.500.fp32.raw", HEAD)
    write_raw(b / "three" / "engine.y.bin", -HEAD.astype("f2"))
    (b / "notes.json").write_text("{}")
    (b / "loop").symlink_to(b)
    found = diff(a, b)
    assert (found.summary, found.only_in_reference) == ("6 matching, 1 unmatched", ["three/nms"])
    assert found.ignored == [str(b / "notes.json")]
    assert diff(a, b, only=["engine"]).summary == "4 matching"
    write_raw(a / "one" / "nms.bin", ROWS[1:])
    with pytest.raises(InputError, match="second, different dump of 'one/nms'"):
        diff(a, b)


def test_trtexec_debug_files_pair_with_the_tensors_they_are_named_after(tmp_path):
    np.savez(tmp_path / "a.npz", **{"/m/conv": HEAD, "/m/act": -HEAD, "x/1": HEAD, "x:1": HEAD})
    (tmp_path / "b").mkdir()
    np.save(tmp_path / "b/0000__m_conv.npy", HEAD)
    np.save(tmp_path / "b/0001__m_act_to_float.npy", -HEAD)
    np.save(tmp_path / "b/0002_x_1.npy", HEAD)
    found = diff(tmp_path / "a.npz", tmp_path / "b")
    assert (found.summary, found.only_in_reference) == ("2 matching, 3 unmatched", ["x/1", "x:1"])


def test_headerless_files(tmp_path):
    a, b = tmp_path / "a.bin", tmp_path / "b.raw"
    write_raw(a, HEAD)
    write_raw(b, scaled((0, 1, 2), 2))
    with pytest.raises(InputError, match="shape must be stated"):
        diff(a, b)
    assert "[0, 1, 2] is" in diff(a, b, shape=HEAD.shape).tensors[0].summary
    assert "[502] is" in diff(a, b, dtype="fp32").tensors[0].summary
    np.save(tmp_path / "c.npy", HEAD)
    assert diff(a, tmp_path / "c.npy").verdict == "pass"
    write_raw(a, HEAD[..., 1:])
    with pytest.raises(InputError, match=r"a\.bin: is truncated"):
        diff(a, tmp_path / "c.npy")


def test_large_files_are_streamed_and_one_bad_element_is_found(tmp_path):
    large = np.tile(HEAD, (1, 100, 20))
    np.save(tmp_path / "a.npy", large)
    large[0, -1, -3] += 0.01
    np.save(tmp_path / "b.npy", large)
    diff(tmp_path / "a.npy", tmp_path / "a.npy")
    tracemalloc.start()
    found, peak = diff(tmp_path / "a.npy", tmp_path / "b.npy"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "1 of 12,000,000 values are out of tolerance; [0, 1199, 9997]" in found.tensors[0].summary
    assert peak < large.nbytes / 10


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
def test_a_class_map_is_not_matched_as_rows_of_boxes(compare, dtype):
    classes = np.random.default_rng(0).integers(9, size=(16, 16)).astype(dtype)
    assert compare({"decode": classes}, {"decode": classes}).verdict == "pass"
    assert compare({"decode": classes}, {"decode": classes[::-1]}).verdict == "fail"


@pytest.mark.parametrize(("dtype", "verdict"), [("i8", "fail"), ("i4", "fail"), ("u1", "pass"), ("f4", "pass")])
def test_token_ids_have_no_grey_levels(compare, dtype, verdict):
    ids = np.arange(200, dtype=dtype)[None]
    assert compare({"preprocess": ids}, {"preprocess": ids + 1}).verdict == verdict


def test_a_misspelt_pattern_does_not_hide_behind_another(compare):
    sides = {"engine": HEAD, "nms": ROWS}, {"engine": HEAD, "nms": ROWS[:1]}
    assert compare(*sides, only=["engine", "decode"]).verdict == "pass"
    with pytest.raises(InputError, match="'nsm' matches no"):
        compare(*sides, only=["engine", "nsm"])
