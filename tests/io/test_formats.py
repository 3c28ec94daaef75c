import io
import json
import pickle
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save as safetensors_bytes

from parity.core.errors import InputError
from parity.core.tensors import TensorSpec
from parity.io.formats import read_tensors

X = np.random.default_rng(0).standard_normal((2, 30, 40)).astype(np.float32)
SPEC = [TensorSpec("x", "float32", X.shape)]
ROWS = [TensorSpec("rows", "float32", (None, 6))]


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def cnpy(descriptor, shape, data=b""):
    header = f"{{'descr': '{descriptor}', 'fortran_order': False, 'shape': {shape}, }}"
    header += " " * (-(len(header) + 11) % 16) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def archive(*members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as zipped:
        for name, content in members:
            zipped.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()


def trtexec(values, dimensions="1x3"):
    return f'[\n {{ "name" : "inference nan", "dimensions" : "{dimensions}", "values" : [ {values} ] }}\n]'.encode()


@pytest.fixture
def read(tmp_path):
    def read(name, content, expected=None):
        (tmp_path / name).write_bytes(content)
        return read_tensors(tmp_path / name, expected)

    return read


@pytest.mark.parametrize("seed", range(25))
def test_random_tensors_survive_each_container(read, seed):
    random = np.random.default_rng(seed)
    dtype = random.choice(["<f2", "<f4", ">f4", "<f8", "i1", "u1", "<u2", "<i4", "<i8", "?"])
    x = np.asarray(random.random(random.integers(0, 5, random.integers(0, 5))) * 100, dtype, order="CF"[seed % 2])
    plain = np.array(x, x.dtype.newbyteorder("<"), order="C")
    for name, content in {
        "x.NPY": npy(x),
        "a.npz": archive(("x.npy", npy(x))),
        "b.npz": archive(("x.npy", npy(x)), compression=zipfile.ZIP_DEFLATED),
        "c.safetensors": safetensors_bytes({"x": plain}),
        f"x.output.{'.'.join(map(str, x.shape))}.{x.dtype.name}.raw": plain.tobytes(),
    }.items():
        found = read(name, content)["x"]
        assert (found.shape, found.dtype.name) == (x.shape, x.dtype.name)
        assert_array_equal(found, x)


def test_stored_tensors_are_mapped_not_copied(read):
    files = {"x.npy": npy(X), "a.npz": archive(("x.npy", npy(X))), "a.safetensors": safetensors_bytes({"x": X})}
    for name, content in {**files, "x.bin": X.tobytes()}.items():
        assert type(read(name, content, SPEC)["x"].base.base.obj).__name__ == "mmap"


def test_real_cnpy_and_numpy_files(data):
    for file in (data / "dumps").iterdir():
        theirs = np.load(file)
        for name, tensor in read_tensors(file).items():
            assert_array_equal(tensor, theirs if file.suffix == ".npy" else theirs[name])


def test_cnpy_half_and_safetensors_bfloat16(read):
    assert read("x.npy", cnpy("<?2", (2,), np.float16([1, -2.5]).tobytes()))["x"].tolist() == [1, -2.5]
    brain = X.astype(ml_dtypes.bfloat16)
    assert read("a.safetensors", safetensors_bytes({"x": brain}))["x"].tobytes() == brain.tobytes()
    with pytest.raises(InputError, match="4 bytes follow its last tensor"):
        read("b.safetensors", safetensors_bytes({"x": brain}) + b"more")


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("x.bin", "f4", SPEC),
        ("x.bin", "f2", SPEC),
        ("x.fp16.RAW", "f2", SPEC),
        ("x_fp16.bin", "f4", SPEC),
        ("x_30x40.bin", "f4", SPEC),
        ("x.2x30x40.bin", "f4", None),
        ("x_2X30X40_half.bin", "f2", None),
        ("x-int8-2x30x40.raw", "i1", None),
        ("x.output.2.30.40.fp16.raw", "f2", ROWS),
    ],
)
def test_headerless_files_take_a_stated_or_expected_shape(read, name, dtype, expected):
    assert_array_equal(read(name, X.astype(dtype).tobytes(), expected)["x"], X.astype(dtype), strict=True)


def test_headerless_rows_and_several_outputs(read):
    assert read("nms.bin", X.tobytes(), ROWS)["nms"].shape == (400, 6)
    assert read("none.bin", b"", ROWS)["none"].shape == (0, 6)
    both = read("engine.bin", X.tobytes() + b"\7", [*SPEC, TensorSpec("y", "uint8", (1,))])
    assert both["y"] == 7
    assert_array_equal(both["x"], X)


@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"])
def test_trtexec_json_with_bare_words(read, bom):
    found = read("out.json", bom + trtexec("1.5e-07, -nan, -inf").replace(b"\n", b"\r\n"))
    assert_array_equal(found["inference nan"], np.float32([[1.5e-7, np.nan, -np.inf]]), strict=True)
    assert read("big.json", trtexec("16777217, 1, 2"))["inference nan"][0, 0].item() == 16777217


def test_trtexec_debug_tensors_get_their_own_names(read, tmp_path):
    (tmp_path / "0000__a_b.npy").write_bytes(npy(X))
    (tmp_path / "0001_c.raw").write_bytes(np.float16([1, 2]).tobytes())
    entries = [
        {"name": "/a/b", "shape": X.shape, "type": "fp32", "files": {"numpy": "0000__a_b.npy"}},
        {"name": "c", "shape": [1, 2], "type": "fp16", "files": {"raw": "0001_c.raw"}},
    ]
    found = read("tensor_summary.json", json.dumps({"tensors": entries}).encode())
    assert_array_equal(found["/a/b"], X)
    assert found["c"].tolist() == [[1, 2]]
    (tmp_path / "0001_c.raw").unlink()
    with pytest.raises(InputError, match=r"'c', which has no \.npy or \.raw"):
        read_tensors(tmp_path / "tensor_summary.json")


def test_what_polygraphy_saves(read):
    comparator, saving = pytest.importorskip("polygraphy.comparator"), pytest.importorskip("polygraphy.json")

    def saved(runners, iterations):
        results = comparator.RunResults()
        for runner in runners:
            results.append((runner, [comparator.IterationResult({"y": X + i}, 1.0, runner) for i in range(iterations)]))
        return results.to_json().encode()

    assert_array_equal(read("one.json", saved(["trt"], 1))["y"], X)
    assert_array_equal(read("no_suffix", saved(["trt"], 2))["1/y"], X + 1)
    assert list(read("both.json", saved(["trt", "ort"], 1))) == ["trt/y", "ort/y"]
    assert_array_equal(read("inputs.json", saving.to_json([{"images": X}]).encode())["images"], X)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


def declaring(size):
    content = bytearray(archive(("x.npy", npy(X)), compression=zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, size)
    return bytes(content)


def headed(header):
    return struct.pack("<Q", len(header)) + header


TWICE = archive(("x.npy", npy(X)), ("y.npy", npy(X))).replace(b"y.npy", b"x.npy")
ENTRY = b'"x":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}'
BAD = [
    *((f"empty.{suffix}", b"", "is empty") for suffix in ("npy", "npz", "bin", "json", "safetensors")),
    ("none.npz", archive(), "is empty"),
    ("cut.npy", npy(X)[:-4], "truncated"),
    ("header.npy", npy(X)[:30], "truncated"),
    ("appended.npy", cnpy("<f4", (10, 4), bytes(144)), "cnpy"),
    ("long.npy", npy(X) * 2, "too long"),
    ("text.npy", npy(np.array(["a"])), "not real numbers"),
    ("negative.npy", cnpy("<f4", (-1,), bytes(4)), "invalid shape"),
    ("huge.npy", cnpy("<f4", (1 << 20, 1 << 20)), "limit of 16 GiB"),
    ("objects.npy", npy(np.array([Trap()]), allow_pickle=True), "pickled"),
    ("pickle.npy", pickle.dumps(Trap()), "pickled"),
    ("objects.npz", archive(("x.npy", npy(np.array([Trap()]), allow_pickle=True))), "'x.npy' is pickled"),
    ("torch.pt", archive(("archive/data.pkl", pickle.dumps(Trap()))), "pickled"),
    ("torch.json", b'[{"x": {"tensor": "", "polygraphy_class": "Tensor"}}]', "pickled"),
    ("cut.npz", archive(("x.npy", npy(X)))[:-30], "truncated"),
    ("flipped.npz", archive(("x.npy", npy(X))).replace(X.tobytes()[:8], bytes(8)), "checksum"),
    ("twice.npz", TWICE, "duplicate key 'x'"),
    ("bomb.npz", declaring(3 << 30), "limit of 2 GiB"),
    ("liar.npz", declaring(200), "corrupt"),
    ("half.bin", X.tobytes()[: X.nbytes // 2], "truncated"),
    ("double.bin", X.tobytes() * 2, "too long"),
    ("cut.safetensors", safetensors_bytes({"x": X})[:-4], "truncated"),
    ("twice.safetensors", headed(b"{" + ENTRY + b"," + ENTRY + b"}"), "duplicate key"),
    ("cut.json", trtexec("1, 2, 3")[:-9], "truncated"),
    ("short.json", trtexec("1, 2"), "has 2 values"),
    ("twice.json", json.dumps([{"name": "x", "dimensions": "1", "values": [1]}] * 2).encode(), "duplicate key"),
    ("deep.json", b"[" * 100_000, "corrupt"),
    ("other.json", b'{"verdict": "pass"}', "neither"),
    ("photo.jpg", b"\xff\xd8", "no format"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD, ids=[name for name, *_ in BAD])
def test_a_bad_file_is_named_with_its_cause(read, tmp_path, name, content, cause):
    with pytest.raises(InputError) as caught:
        read(name, content, SPEC)
    file, message = str(caught.value).split(": ", 1)
    assert file == str(tmp_path / name)
    assert cause in message
    assert "\n" not in message


def test_missing_files_and_unstated_shapes(read, tmp_path):
    with pytest.raises(InputError, match=r"gone\.npy: No such file"):
        read_tensors(tmp_path / "gone.npy")
    with pytest.raises(InputError, match="shape must be stated"):
        read("x.bin", X.tobytes())
    with pytest.raises(InputError, match="no whole number of rows"):
        read("nms.bin", bytes(28), ROWS)


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "json"])
def test_random_damage_is_read_or_refused_and_cuts_are_always_refused(read, suffix):
    small = X[0, 0, :3]
    whole = {
        "npy": npy(small),
        "npz": archive(("x.npy", npy(small)), compression=zipfile.ZIP_DEFLATED),
        "safetensors": safetensors_bytes({"x": small}),
        "json": trtexec("1, 2, 3"),
    }[suffix]
    random, refused = np.random.default_rng(1), 0
    for place in range(len(whole)):
        with pytest.raises(InputError):
            read(f"cut{place}.{suffix}", whole[:place])
        try:
            read(f"{place}.{suffix}", whole[:place] + random.bytes(1) + whole[place + 1 :])
        except InputError:
            refused += 1
    assert refused > len(whole) // 3
