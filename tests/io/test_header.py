"""The C++ header, and the example program that uses it."""

import os
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from parity.api import diff, run
from parity.core.case import Case
from parity.core.tensors import Sample
from parity.io.dumps import DumpFolder, write_raw, write_stage
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs/examples/cpp/yolov8.cpp"
SIZE = 320

TYPES = r"""
#include "parity_dump.hpp"
struct Dims { int nbDims; long d[8]; };
template <class Work> bool throws(Work work) {
  try { work(); } catch (const std::runtime_error&) { return true; }
  return false;
}
int main(int, char** argv) {
  parity::Dump dump(argv[1], "photos/a.b.JPG");
  const parity::Half half[] = {{0x3c00}, {0xc100}};
  const parity::BFloat16 brain[] = {{0x3f80}, {0xc020}};
  const double wide[] = {1, -2.5};
  const std::int64_t whole[] = {1, -2};
  const std::uint8_t bytes[] = {1, 255};
  const bool flags[] = {true, false};
  dump.save("engine./head/half", half, Dims{2, {1, 2}});
  dump.save("engine.brain", brain, {2});
  dump.save("engine.wide", wide, std::vector<int>{2});
  dump.save("engine.whole", whole, {std::size_t{1}, 2});
  dump.save("engine.bytes", bytes, {2});
  dump.save("engine.flags", flags, {2});
  dump.save("nms", static_cast<float*>(nullptr), {0, 6});
  return !(throws([&] { dump.save("decode", wide, {-1, 6}); }) &&
           throws([&] { dump.save("decode", static_cast<float*>(nullptr), {1, 6}); }) &&
           throws([&] { parity::save_npy(std::filesystem::path(argv[1]) / "gone" / "x.npy", wide, {2}); }));
}
"""

DEVICE = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include "parity_dump.hpp"
template <class T> __global__ void count(T* out) { out[threadIdx.x] = T(threadIdx.x / 2.f); }
template <class T> void check(const char* stage, const char* folder) {
  T* values;
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaMalloc(&values, 6 * sizeof(T));
  count<<<1, 6, 0, stream>>>(values);
  parity::Dump(folder, "a.jpg").save_device(stage, values, {2, 3}, stream);
}
int main(int, char** argv) {
  check<float>("engine.single", argv[1]);
  check<__half>("engine.half", argv[1]);
  check<__nv_bfloat16>("engine.brain", argv[1]);
}
"""


def build(folder, source, compiler="g++"):
    if not shutil.which(compiler):
        required = compiler == "g++" and os.environ.get("PARITY_REQUIRE_DATA")
        (pytest.fail if required else pytest.skip)(f"needs {compiler}")
    file = folder / ("program.cu" if compiler == "nvcc" else "program.cpp")
    file.write_text(source)
    flags = ["-Werror=all-warnings"] if compiler == "nvcc" else ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    command = [compiler, "-std=c++17", *flags, "-I", ROOT / "parity/include", file, "-o", folder / "program"]
    subprocess.run(command, check=True)
    return folder / "program"


def test_each_element_type_and_each_refusal(tmp_path):
    subprocess.run([build(tmp_path, TYPES), tmp_path / "out"], check=True)
    wanted = {
        "_head_half": np.float16([[1, -2.5]]),
        "brain": np.float32([1, -2.5]),
        "wide": np.float64([1, -2.5]),
        "whole": np.int64([[1, -2]]),
        "bytes": np.uint8([1, 255]),
        "flags": np.array([True, False]),
    }
    folder = DumpFolder(tmp_path / "out")
    assert folder.stages("a.b") == ["engine", "nms"]
    assert folder.read("a.b", "nms")["nms"].shape == (0, 6)
    for name, tensor in wanted.items():
        assert_array_equal(folder.read("a.b", "engine")[name], tensor, strict=True)
        assert_array_equal(np.load(tmp_path / "out/a.b" / f"engine.{name}.npy"), tensor, strict=True)


def test_a_failed_device_copy_leaves_no_dump(tmp_path):
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run(
        [build(tmp_path, DEVICE, "nvcc"), tmp_path / "out"], env=hidden, capture_output=True, text=True
    )
    assert "parity: copying engine.single" in ran.stderr
    assert DumpFolder(tmp_path / "out").stems == []


@pytest.mark.gpu
def test_device_pointers(tmp_path):
    subprocess.run([build(tmp_path, DEVICE, "nvcc"), tmp_path / "out"], check=True)
    found = DumpFolder(tmp_path / "out").read("a", "engine")
    assert {name: tensor.dtype.name for name, tensor in found.items()} == {
        "brain": "float32",
        "half": "float16",
        "single": "float32",
    }
    for tensor in found.values():
        assert tensor.tolist() == [[0, 0.5, 1], [1.5, 2, 2.5]]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Three scenes, one square, one wide and one tall, with the bundled detector's outputs and every stage's dump."""
    import torch

    from parity.demo import networks, scenes

    folder, network = tmp_path_factory.mktemp("reference"), networks.load("yolov8")
    with torch.inference_mode():
        head = DecodedHead((tuple(network(torch.zeros(1, 3, SIZE, SIZE)).shape),))
        pipeline = DetectionPipeline(Case(family="yolov8"), (SIZE, SIZE), head)
        for index, size in enumerate([(SIZE, SIZE), (501, 333), (170, 251)]):
            path = folder / f"scene{index}.ppm"
            image = cv2.resize(scenes.scene("val", index).image[..., ::-1], size)
            cv2.imwrite(str(path), image)
            sample = Sample(path.stem, path, image)
            trace = {"preprocess": pipeline.before.reference(sample, {})}
            trace["engine"] = {"output0": network(torch.tensor(trace["preprocess"]["preprocess"])).numpy()}
            write_raw(path.with_suffix(".bin"), trace["engine"]["output0"])
            for stage, tensors in pipeline.finish(sample, trace).items():
                write_stage(folder / "dumps", sample.name, stage, tensors)
    return folder


def run_example(reference, folder, source):
    program = build(folder, source)
    for image in reference.glob("*.ppm"):
        subprocess.run([program, image, image.with_suffix(".bin"), str(SIZE), folder / "out"], check=True)
    return folder / "out"


def check(reference, dumps):
    return run(images=reference / "*.ppm", imgsz=SIZE, dumps=dumps, out=dumps.with_name("report"))


def test_the_example_agrees_with_the_reference(reference, tmp_path):
    dumps = run_example(reference, tmp_path, EXAMPLE.read_text())
    assert diff(reference / "dumps", dumps).summary == "15 matching"
    assert [stage.status for stage in check(reference, dumps).targets[0].stages] == ["pass"] * 5


def test_faults_planted_in_the_example_are_found_at_their_stages(reference, tmp_path):
    source = EXAMPLE.read_text().replace("114 / 255.f", "0.f").replace("*y - at.top", "*y")
    found = diff(reference / "dumps", run_example(reference, tmp_path, source))
    failed = [tensor.name for tensor in found.tensors if tensor.status == "fail"]
    assert failed == ["scene1/preprocess", "scene1/restore", "scene2/preprocess"]
    assert [finding.cause for finding in check(reference, tmp_path / "out").findings] == ["pad-value", "pad-offset"]
