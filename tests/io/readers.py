"""A small sound file for each reader, and ways to damage it.

To fuzz the readers: `python -m tests.io.readers SECONDS [NAME ...]`.
"""

import base64
import io
import json
import re
import struct
import sys
import tempfile
import time
import traceback
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx
from PIL import Image
from safetensors.numpy import save as safetensors

from parity.backends import BACKENDS
from parity.backends.tensorrt.files import EngineFile
from parity.core.errors import InputError
from parity.graph.model import Graph
from parity.io.calibration_cache import read_cache
from parity.io.formats import read_tensors
from parity.io.images import exif_turn, read_image
from parity.io.labels_coco import read_coco
from parity.io.labels_masks import read_mask
from parity.io.labels_voc import read_voc
from parity.io.labels_yolo import read_yolo
from parity.io.listed_labels import read_label_list
from parity.io.results import read_results
from parity.io.salvage import salvaged
from parity.io.samples import find_samples
from parity.io.tensor_inputs import find_tensors
from parity.io.videos import frames
from parity.models.job import Job
from parity.verdict.baseline import read_baseline
from tests.backends.native_files import TfliteWriter, tagged, write_ncnn

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
NAMES = ("cat", "dog")
ODD_WORDS = [
    b"",
    b"-1",
    b"0",
    b"0.5",
    b"1e999",
    b"nan",
    b"99999999999999999999",
    b"null",
    b"[]",
    b"{}",
    b'""',
    b"~x",
    b"\xc2\xb2",
]


class Format(NamedTuple):
    """The first of `files` is the one to read and to damage."""

    files: dict[str, bytes]
    read: Callable[[Path], Any]


def saved(write, *values, **options):
    write(file := io.BytesIO(), *values, **options)
    return file.getvalue()


def text(value):
    return json.dumps(value).encode()


def picture(kind, mode="RGB"):
    image, exif = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8) % 2).convert(mode), Image.Exif()
    exif[0x0112] = 6
    return saved(image.save, kind, exif=exif)


def native(backend):
    kind = BACKENDS.load(backend)
    return lambda path: kind.reads(path) and (kind.file_precision(path), kind.file_settings(path), kind.files(path))


def written(write, name):
    """The files that a function writes, the one of this name first."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, name))
        return {name: b""} | {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def tflite(path):
    file = TfliteWriter()
    x, y = (file.tensor((1, 4, 4, 3), "int8", 0.1, -3) for _ in range(2))
    weights = file.constant(np.ones((3, 1, 1, 3), np.int8), scale=[0.1, 0.2, 0.3])
    file.add(
        "CONV_2D",
        [x, weights, file.constant([1, 2, 3], scale=[0.01, 0.02, 0.03])],
        y,
        options="Conv2D",
        strideH=1,
        strideW=1,
    )
    with zipfile.ZipFile(file.save(path), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("metadata.json", json.dumps({"names": {"0": "cat"}, "imgsz": [4, 4]}))


def openvino_ir(path):
    import openvino
    from openvino import opset13 as ops

    x = ops.parameter([1, 3, 4, 4], np.float32)
    openvino.save_model(openvino.Model([ops.multiply(x, np.arange(16, dtype=np.float32).reshape(4, 4))], [x]), path)


def ncnn(path):
    lines = [
        "Input in 0 1 x 0=4 1=4 2=3",
        "Convolution a 1 1 x y 0=2 1=1 5=1 6=6 9=2 -23310=1,1.0e-01",
        "Slice b 1 2 y c d 0=1,1",
    ]
    write_ncnn(path, lines, tagged(X.ravel()[:6]), [1, 2])


def video(path):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 5, (16, 16))
    for level in (0, 200):
        writer.write(np.full((16, 16, 3), level, np.uint8))
    writer.release()


def formats():
    npy, photo = saved(np.save, X), {"a.jpg": picture("JPEG")}
    lazy = {"values": {"array": base64.b64encode(npy).decode(), "polygraphy_class": "ndarray"}}
    summary = {"tensors": [{"name": "x", "shape": [2, 3, 4], "type": "fp32", "files": {"raw": "0000_x.raw"}}]}
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 8, "height": 6}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": 2, "bbox": [1, 1, 4, 3], "segmentation": [[1, 1, 5, 1, 5, 4]]}],
    }
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> main (float[1,2] x) => (float[1,2] y) <float[2] w = {1, 2}> '
        "{ a = Add(x, w) b = Cast<to = 10>(a) y = Cast<to = 1>(b) }"
    )
    heavy = onnx.ModelProto.FromString(model.SerializeToString())
    heavy.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1100, np.int8), "large"))
    coco["annotations"][0] |= {"keypoints": [2, 2, 2, 3, 3, 1], "num_keypoints": 2}
    corners = "<xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>4</ymax>"
    size = "<size><width>8</width><height>6</height></size>"
    voc = f"<annotation>{size}<object><name>cat</name><bndbox>{corners}</bndbox></object></annotation>".encode()
    prefix = text({"names": {"0": "cat"}, "imgsz": [32, 32]})
    plan = struct.pack("<I", len(prefix)) + prefix + struct.pack("<4s12xQ4B", b"vtrt", 28, 1, 4, 0, 1)
    data_set = b"path: .\nval: [a.jpg]\nnames:\n  0: cat\n  1: dog\n"
    metadata = {"metadata.yaml": b"imgsz:\n- 4\n- 4\nkpt_shape: [17, 3]\nend2end: false\nnames:\n  0: cat\n"}
    boxes = b"1 0.5 0.5 0.2 0.4\n0 0.1 0.1 0.5 0.1 0.3 0.7\n"

    def labels(read):
        return lambda path: read(path, {"a": path.parent / "a.jpg"}, NAMES, 2, True).truths["a"].in_pixels((6, 8))

    def label_list(path):
        return read_label_list(path, dict.fromkeys("ab", path), NAMES, 2, False)

    def inputs(path):
        return list(find_tensors(str(path), ()))

    def samples(path):
        return find_samples(str(path), {".jpg"}, read_image)

    def graph(path):
        loaded = Graph.load(path)
        return loaded.precision, loaded.digest, loaded.activations

    return {
        "npy": Format({"x.npy": npy}, read_tensors),
        "npz": Format({"x.npz": saved(np.savez, a=X, b=X[0])}, read_tensors),
        "compressed npz": Format({"x.npz": saved(np.savez_compressed, a=X)}, read_tensors),
        "safetensors": Format({"x.safetensors": safetensors({"a": X, "b": X[0]})}, read_tensors),
        "raw": Format({"x.2x3x4.fp32.bin": X.tobytes()}, read_tensors),
        "polygraphy": Format({"x.json": text({"lst": [["runner", [{"outputs": {"x": lazy}}]]]})}, read_tensors),
        "trtexec": Format({"x.json": text([{"name": "x", "dimensions": "1x3", "values": [1, 2.5, 3]}])}, read_tensors),
        "trtexec summary": Format({"tensor_summary.json": text(summary), "0000_x.raw": X.tobytes()}, read_tensors),
        "calibration cache": Format(
            {"a.cache": b"TRT-8601-EntropyCalibration2\nx: 3c010a14\ny:0: 3d0a1f00\n"}, read_cache
        ),
        "calibration table": Format({"a.cache": b"x 1.5\ny 2e-3\n"}, read_cache),
        "engine": Format({"a.engine": plan}, lambda path: (EngineFile.read(path), native("tensorrt")(path))),
        "onnx": Format({"a.onnx": model.SerializeToString()}, graph),
        "tflite": Format(written(tflite, "a.tflite"), native("litert")),
        "openvino": Format(written(openvino_ir, "a.xml"), native("openvino")),
        "ncnn": Format(written(ncnn, "a.param"), native("ncnn")),
        "metadata": Format(metadata | written(ncnn, "a.param"), lambda path: native("ncnn")(path.parent)),
        "jpeg": Format(photo, lambda path: (read_image(path), exif_turn(path))),
        "png": Format({"a.png": picture("PNG")}, lambda path: (read_image(path), exif_turn(path))),
        "mask": Format({"a.png": picture("PNG", "P")}, lambda path: read_mask(path, (6, 8), 2, 1)),
        "coco labels": Format({"a.json": text(coco)}, labels(read_coco)),
        "yolo labels": Format({"a.txt": boxes}, labels(lambda path, *rest: read_yolo(path.parent, *rest))),
        "data set": Format(
            {"a.yaml": data_set, "a.txt": boxes} | photo, lambda path: (samples(path), labels(read_yolo)(path))
        ),
        "voc labels": Format({"a.xml": voc}, labels(lambda path, images, names, *_: read_voc(path, images, names))),
        "key points": Format(
            {"a.txt": b"0 0.5 0.5 0.2 0.4 0.5 0.5 2 0.4 0.4 1\n"},
            labels(lambda path, *rest: read_yolo(path.parent, *rest[:3], keypoints=2)),
        ),
        "coco key points": Format({"a.json": text(coco)}, labels(lambda *given: read_coco(*given[:4], keypoints=2))),
        "list of labels": Format({"a.txt": b"cat\n1\n"}, label_list),
        "array of labels": Format({"a.npz": saved(np.savez, labels=[0, 1])}, label_list),
        "stacked inputs": Format({"a.npy": npy}, inputs),
        "archived inputs": Format({"a.npz": saved(np.savez_compressed, x=X)}, inputs),
        "polygraphy inputs": Format({"a.json": text([{"x": lazy["values"]}])}, inputs),
        "test data set": Format(
            {"test_data_set_0/input_0.pb": onnx.numpy_helper.from_array(X, "x").SerializeToString()},
            lambda path: inputs(path.parent),
        ),
        "onnx outline": Format(
            {"a.onnx": heavy.SerializeToString()}, lambda path: Graph.load(path, with_weights=False)
        ),
        "video": Format(written(video, "a.avi"), frames),
        "list of images": Format({"list.txt": b'# two\n"a.jpg"\n./a.jpg\n'} | photo, samples),
        "results": Format({"results.json": (RELEASED / "gate/results.json").read_bytes()}, read_results),
        "baseline": Format({"baseline.json": (RELEASED / "baseline.json").read_bytes()}, read_baseline),
        "case file": Format(
            {"a.toml": (RELEASED / "case.toml").read_bytes()}, lambda path: (salvaged(path), Job.of(path).case)
        ),
    }


def damaged(content, rng):
    """As a bad copy, a bad disk or a bad edit would leave it."""
    at, length = int(rng.integers(len(content))), int(rng.geometric(0.2))
    words, lines = list(re.finditer(rb'"[^"]*"|[\w.+-]+', content)), content.splitlines(keepends=True)
    line = int(rng.integers(len(lines)))
    match int(rng.integers(9)):
        case 0:
            return content[:at]
        case 1:
            return content[:at] + content[at + length :]
        case 2:
            return content[:at] + rng.bytes(length) + content[at + length :]
        case 3:
            return content[:at] + bytes([rng.choice([0, 255])]) * length + content[at + length :]
        case 4:
            return b"".join(lines[:line] + lines[line : line + 1] * int(rng.choice([0, 2])) + lines[line + 1 :])
        case 5 | 6 if words:
            word = words[rng.integers(len(words))]
            return content[: word.start()] + ODD_WORDS[rng.integers(len(ODD_WORDS))] + content[word.end() :]
    return content[:at] + bytes([content[at] ^ 1 << int(rng.integers(8))]) + content[at + 1 :]


def laid_out(one, folder):
    """The path of the first file, once all are written."""
    for name, content in one.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / next(iter(one.files))


def read_damaged(one, path, seed):
    """A damaged file is read, or refused in one line. Anything else raises."""
    rng, content = np.random.default_rng(seed), next(iter(one.files.values()))
    for _ in range(rng.integers(1, 4)):
        content = content and damaged(content, rng)
    path.unlink()  # A reader may still have the old one mapped.
    path.write_bytes(content)
    try:
        one.read(path)
    except InputError as error:
        assert "\n" not in str(error), error
        return False
    return True


def fuzz(seconds, names):
    chosen = {name: one for name, one in formats().items() if name in names or not names}
    for name, one in chosen.items():
        with tempfile.TemporaryDirectory() as folder:
            path, found, seed = laid_out(one, Path(folder)), set(), 0
            end = time.process_time() + seconds / len(chosen)
            while time.process_time() < end:
                try:
                    read_damaged(one, path, seed := seed + 1)
                except Exception as error:
                    stack = traceback.extract_tb(error.__traceback__)
                    last = next((x for x in reversed(stack) if "/parity/" in x.filename), stack[-1])
                    if (place := (last.filename, last.lineno, type(error))) not in found:
                        found.add(place)
                        print(f"  seed {seed}, {Path(last.filename).name}:{last.lineno}: {error!r:.200}", flush=True)
        print(f"{name}: {seed:,} files, {len(found)} faults", flush=True)


if __name__ == "__main__":
    fuzz(float(sys.argv[1]), sys.argv[2:])
