import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from parity.core.errors import InputError
from parity.core.tensors import TensorSpec
from parity.io.dumps import DumpFolder, write_npy, write_raw, write_stage

X = np.arange(24, dtype=np.float32).reshape(1, 4, 6)
OUTPUTS = [TensorSpec("/head/z", "float32", X.shape), TensorSpec("a", "float32", (4, 6))]


def test_written_files_suit_cnpy_and_trtexec(tmp_path):
    turned = X.T.astype(">f4")
    stored = np.load(write_stage(tmp_path, "a", "nms", {"nms": turned}))
    assert stored.flags.c_contiguous
    assert stored.dtype.str == "<f4"
    assert_array_equal(stored, turned)
    path = write_stage(tmp_path, "a", "engine", {"z": X, "file": X.astype(ml_dtypes.bfloat16)})
    assert_array_equal(np.load(path)["file"], X, strict=True)
    for member in zipfile.ZipFile(path).infolist():  # Stored, and with no extra field in the local header.
        assert member.compress_type == 0
        assert path.read_bytes()[member.header_offset + 28 :][:2] == b"\0\0"
    write_raw(tmp_path / "x.bin", turned)
    assert np.fromfile(tmp_path / "x.bin", "<f4").tolist() == turned.ravel().tolist()


def test_both_layouts_any_format_and_case(tmp_path):
    write_stage(tmp_path, "one", "engine", {"z": X, "a": X[0]})
    write_npy(tmp_path / "one" / "NMS.NPY", X[0])
    write_raw(tmp_path / "one" / "Preprocess.1x4x6.fp16.bin", X.astype(np.float16))
    (tmp_path / "one" / "notes.txt").write_text("")
    (tmp_path / "one" / ".DS_Store").write_text("")
    np.savez(tmp_path / "Two.v2.npz", **{"Restore": X[0], "engine/z": X, "engine/a": X[0], "boxes": X})
    (tmp_path / "三").mkdir()
    exported = [{"name": "z", "dimensions": "2", "values": [1, 2]}]
    (tmp_path / "三" / "engine.json").write_text(json.dumps(exported))
    folder = DumpFolder(tmp_path)
    assert folder.stems == ["Two.v2", "one", "三"]
    assert folder.stages() == ["preprocess", "engine", "nms", "restore"]
    assert folder.stages("two.V2") == ["engine", "restore"]
    assert folder.stages("four") == []
    assert folder.unrecognised == ["Two.v2.npz: boxes", "one/notes.txt"]
    assert list(folder.read("one", "engine")) == list(folder.read("Two.v2", "engine")) == ["z", "a"]
    assert folder.read("one", "preprocess")["preprocess"].dtype == np.float16
    assert folder.read("one", "nms")["nms"].flags.writeable
    assert_array_equal(folder.read("two.v2", "restore")["restore"], X[0])
    assert folder.read("三", "engine")["z"].tolist() == [1, 2]
    with pytest.raises(InputError, match="no decode dump for the image 'one'"):
        folder.read("one", "decode")


@pytest.mark.parametrize(
    "names",
    [
        ("engine._head_z.bin", "engine.a.bin"),
        ("_head_z.output.1.4.6.fp32.raw", "a.output.4.6.fp32.raw"),
        ("engine/0001__head_z.raw", "engine/0000_a.raw"),
    ],
)
def test_one_file_for_each_output(tmp_path, names):
    write_raw(tmp_path / "a" / names[0], X)
    write_raw(tmp_path / "a" / names[1], -X)
    write_raw(tmp_path / "a" / "images.input.1.24.fp32.raw", X)
    folder = DumpFolder(tmp_path)
    found = folder.read("a", "engine", OUTPUTS)
    assert list(found) == ["/head/z", "a"]
    assert_array_equal(found["a"], -X[0], strict=True)
    assert folder.read("a", "preprocess")["preprocess"].shape == (1, 24)


def test_two_dumps_of_a_stage_must_agree(tmp_path):
    write_stage(tmp_path, "a", "engine", {"engine": X})
    write_raw(tmp_path / "a" / "engine.bin", X)
    assert_array_equal(DumpFolder(tmp_path).read("a", "engine", OUTPUTS[:1])["engine"], X)
    write_raw(tmp_path / "a" / "engine.bin", X + 1)
    with pytest.raises(InputError, match=r"engine\.bin: is a second, different dump"):
        DumpFolder(tmp_path).read("a", "engine", OUTPUTS[:1])
    (tmp_path / "a" / "engine.bin").unlink()
    write_stage(tmp_path, "a", "engine", {"z": X, "a": X})
    with pytest.raises(InputError, match="remove the stale one"):
        DumpFolder(tmp_path).read("a", "engine")


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="gone: No such file"):
        DumpFolder(tmp_path / "gone")
