"""What holds for every file reader, on seeded random files."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from parity.core.errors import InputError
from parity.io.formats import read_tensors
from parity.io.native.ncnn_param import FP16_TAG, INT8_TAG, NcnnFile, WeightReader
from parity.io.native.tflite import TfliteFile
from tests.backends.native_files import TfliteWriter, tagged, write_ncnn
from tests.io.readers import formats, laid_out, read_damaged

pytest.importorskip("openvino")
pytest.importorskip("ai_edge_litert")

FORMATS = formats()
FOUND_BY_FUZZING = {
    "onnx": [220, 1293],
    "array of labels": [302, 797, 2602, 2843],
    "stacked inputs": [1603, 2581],
    "test data set": [1577],
    "mask": [7391],
    "coco labels": [430],
    "data set": [273],
    "list of images": [977],
}
WITH_A_LENGTH = [
    *("npy", "npz", "compressed npz", "safetensors", "raw", "polygraphy", "trtexec", "trtexec summary", "engine"),
    *("coco labels", "results", "baseline"),
]


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_file_is_read_or_refused_in_one_line(name, tmp_path):
    one = FORMATS[name]
    path = laid_out(one, tmp_path)
    assert one.read(path) is not False
    outcomes = [read_damaged(one, path, seed) for seed in (*range(150), *FOUND_BY_FUZZING.get(name, ()))]
    assert all(outcomes) == (name == "metadata")  # A model can be checked without its metadata.


@pytest.mark.parametrize("name", WITH_A_LENGTH)
def test_a_file_that_is_cut_short_is_never_read(name, tmp_path):
    one = FORMATS[name]
    path = laid_out(one, tmp_path)
    content = one.files[path.name].rstrip(b"\n")
    for length in np.random.default_rng(0).integers(len(content), size=40):
        path.unlink()
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=path.name):
            one.read(path)


def random_array(rng, dtypes):
    shape = rng.integers(1, 5, rng.integers(5))
    return np.asarray(rng.uniform(0, 100, shape)).astype(rng.choice(dtypes))


@pytest.mark.parametrize("seed", range(10))
def test_tensors_come_back_as_numpy_and_safetensors_saved_them(seed, tmp_path):
    rng = np.random.default_rng(seed)
    tensors = {f"t{i}": random_array(rng, ["f2", "f4", "f8", "i1", "u1", "i4", "i8", "?"]) for i in range(6)}
    np.savez(tmp_path / "a.npz", **{name: array.T.copy().T for name, array in tensors.items()})
    np.savez_compressed(tmp_path / "b.npz", **tensors)
    save_file(tensors, tmp_path / "c.safetensors")
    for path in tmp_path.iterdir():
        read = read_tensors(path)
        assert read.keys() == tensors.keys()
        for name, array in tensors.items():
            np.testing.assert_array_equal(read[name], array, strict=True)


@pytest.mark.parametrize("seed", range(10))
def test_ncnn_parameters_and_weights_come_back(seed, tmp_path):
    rng = np.random.default_rng(seed)
    params = {0: int(rng.integers(-300, 300)), 1: rng.normal(), 2: rng.normal(size=3).tolist(), 3: [-233, seed]}
    line = f"Any one 1 1 x y 0={params[0]} 1={params[1]:.17e} -23302=3,{','.join(map(str, params[2]))} 3=-233,{seed}"
    blocks = [random_array(rng, ["f4", "f2", "i1"]).ravel() for _ in range(5)]
    tags = {4: 0, 2: FP16_TAG, 1: INT8_TAG}
    path = write_ncnn(tmp_path / "a.param", ["Input in 0 1 x", line], *(tagged(x, tags[x.itemsize]) for x in blocks))
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n" if seed % 2 else b"\n\n"))
    file = NcnnFile.read(path)
    assert file.layers[1].params == params
    assert file.precision == ("fp16" if any(block.itemsize == 2 for block in blocks) else "fp32")
    reader = WeightReader(file.content)
    for block in blocks:
        np.testing.assert_array_equal(reader.tagged(block.size), block, strict=True)


@pytest.mark.parametrize("seed", range(10))
def test_tflite_constants_come_back_with_their_scales(seed, tmp_path):
    rng, file = np.random.default_rng(seed), TfliteWriter()
    x, constants = file.tensor((1,)), [random_array(rng, ["f4", "f2", "i1", "u1", "i2", "i4"]) for _ in range(6)]
    scales = [None if array.dtype.kind == "f" else np.float32(rng.uniform()) for array in constants]
    given = [file.constant(array, scale=scale, zero=seed) for array, scale in zip(constants, scales, strict=True)]
    file.add("ADD_N", [x, *given], (1,))
    (operator,) = TfliteFile.read(file.save(tmp_path / "a.tflite")).operators
    for tensor, array, scale in zip(operator.inputs[1:], constants, scales, strict=True):
        np.testing.assert_array_equal(tensor.data, array, strict=True)
        assert (tensor.scale, tensor.zero) == ((None, None) if scale is None else (scale, seed))
