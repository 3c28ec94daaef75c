"""What every backend owes every stage, and the network. A new backend is added to these by registering it."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from parity.backends import BACKENDS
from parity.backends.native import FileBackend
from parity.core.case import Case, DecodeSettings, NmsSettings, PreprocessSettings
from parity.core.tensors import Sample, to_numpy
from parity.graph.session import Session
from parity.graph.units import as_consumed
from parity.models.job import Job
from parity.models.reference import Reference
from parity.models.source import ModelSource
from parity.stages.decode import Decode
from parity.stages.heads import DecodedHead
from parity.stages.nms import Nms, greedy
from parity.stages.preprocess import Preprocess
from parity.stages.restore import Restore
from tests.backends.native_files import distance, opened

NEED_A_GPU = ("tensorrt", "cuda")
OWN_FILES = {
    "openvino": ("yolov8n_int8_openvino", (1, 3, 640, 640)),
    "litert": ("yolov8n_192_int8.tflite", (1, 3, 192, 192)),
    "ncnn": ("rfb320.param", (1, 3, 240, 320)),
}
BUILDING = [name for name in BACKENDS.names() if not issubclass(BACKENDS.load(name), FileBackend)]
RESIZES = [
    PreprocessSettings(),
    PreprocessSettings(sampling="cubic", pad_value=127, centered=False, channels="bgr"),
    PreprocessSettings(fit="stretch", sampling="nearest", layout="nhwc"),
    PreprocessSettings(fit="crop", crop_fraction=0.875, antialias=True, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25)),
]


def marked(name, *values):
    return pytest.param(*values or (name,), marks=pytest.mark.gpu if name in NEED_A_GPU else ())


@pytest.fixture(params=map(marked, BUILDING))
def backend(request):
    return request.param


@cache
def function(backend, stage):
    return BACKENDS.load(backend)(Case(family="yolov8")).stage(stage)


def noise(height, width):
    return Sample("noise", Path(), np.random.default_rng(1).integers(256, size=(height, width, 3), dtype=np.uint8))


def check(backend, stage, trace, sample=None):
    sample = sample or noise(30, 50)
    expected, actual = stage.reference(sample, trace), function(backend, stage)(sample, trace)
    assert stage.compare(expected, actual, sample, trace).problem is None
    return expected[stage.name], actual[stage.name]


def crowd(seed, count):
    rng = np.random.default_rng(seed)
    corner = rng.integers(0, 200, (count, 2))
    scores, classes = rng.permutation(count) / max(count, 1), rng.integers(3, size=count)
    return np.column_stack([corner, corner + rng.integers(20, 90, (count, 2)), scores, classes]).astype(np.float32)


@pytest.mark.parametrize("settings", RESIZES, ids=lambda settings: f"{settings.fit}-{settings.sampling}")
def test_preprocess(backend, settings):
    for size in [(1, 1), (96, 96), (37, 211), (333, 100), (97, 96)]:
        check(backend, Preprocess(settings, (96, 96)), {}, noise(*size))


@pytest.mark.parametrize("multi_label", [False, True])
def test_decode(backend, multi_label):
    head = np.random.default_rng(2).uniform(0, 0.4, (1, 9, 200)).astype(np.float32)
    head[:, :4] *= 500
    stage = Decode(DecodeSettings(multi_label=multi_label), DecodedHead((head.shape,)))
    assert len(check(backend, stage, {"engine": {"output0": head}})[1]) > 50
    assert len(check(backend, stage, {"engine": {"output0": head * 0}})[1]) == 0


@pytest.mark.parametrize("count", [0, 1, 70, 1500])
def test_nms_is_exactly_greedy(backend, count):
    np.testing.assert_array_equal(*check(backend, Nms(NmsSettings(0.5)), {"decode": {"decode": crowd(count, count)}}))


def test_nms_follows_a_long_chain_of_suppression(backend):
    chain = np.array([[2 * i, 0, 2 * i + 10, 10, 1 - i / 100, 0] for i in range(41)], np.float32)
    np.testing.assert_array_equal(check(backend, Nms(NmsSettings(0.5)), {"decode": {"decode": chain}})[1], chain[::2])


def test_nms_keeps_an_overlap_exactly_at_the_threshold(backend):
    pair = np.array([[0, 0, 10, 10, 0.9, 0], [0, 0, 10, 5, 0.8, 0]], np.float32)
    assert len(check(backend, Nms(NmsSettings(0.5)), {"decode": {"decode": pair}})[1]) == 2


@pytest.mark.parametrize("count", [0, 40])
def test_restore(backend, count):
    stage = Restore(Preprocess(PreprocessSettings(), (256, 256)))
    np.testing.assert_allclose(*check(backend, stage, {"nms": {"nms": crowd(0, count)}}), atol=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_the_reference_nms_is_torchvisions(seed):
    rows = crowd(seed, 400)
    boxes = torch.tensor(rows)
    kept = batched_nms(boxes[:, :4], boxes[:, 4], boxes[:, 5], 0.45)[:100]
    np.testing.assert_array_equal(greedy(rows, NmsSettings(0.45, max_detections=100)), rows[kept])


@pytest.fixture(
    scope="module",
    params=[*(marked(name, (name, "built")) for name in BUILDING), *(marked(x, (x, "file")) for x in OWN_FILES)],
    ids=lambda param: "-".join(param),
)
def engine(request):
    """Built from the bundled classifier, or opened from a file as another project shipped it."""
    name, origin = request.param
    if origin == "file":
        file, shape = OWN_FILES[name]
        return opened(request.getfixturevalue("data") / "field" / file, shape)
    reference = Reference(Job.of("classifier", limit=1))
    return BACKENDS.load(name)(reference.case).engine(ModelSource(reference), "fp32")


def feeds_of(engine, seed=0):
    return {spec.name: np.random.default_rng(seed).random(spec.sizes, np.float32) for spec in engine.inputs}


def tolerance(engine):
    """In INT8, roundings that fall the other way grow from layer to layer."""
    return {"fp32": 1e-4, "tf32": 1e-2, "int8": 0.3}[engine.loosest_precision]


def test_an_engine_gives_its_graphs_outputs_as_fresh_arrays(engine):
    outputs = engine.run(feeds_of(engine))
    kept = {name: array.copy() for name, array in outputs.items()}
    other = engine.run(feeds_of(engine, seed=1))
    written = Session(engine.graph, literal=True).run(feeds_of(engine))
    assert list(outputs) == list(written)
    for name, array in outputs.items():
        assert (
            array.dtype == np.float32 and np.array_equal(array, kept[name]) and not np.array_equal(array, other[name])
        )
        assert distance(array, written[name]) < tolerance(engine) / 4


def test_a_probe_shows_every_convolution_under_the_graphs_name(engine):
    graph, feeds = engine.graph, feeds_of(engine)
    wanted = [as_consumed(graph, node.output[0]) for node in graph.nodes if node.op_type == "Conv"]
    before = engine.run(feeds)
    probed = {name: to_numpy(tensor).copy() for name, tensor in engine.probe(wanted)(feeds).items()}
    assert probed.keys() >= {*wanted, *before}
    written = Session(graph.exposing(wanted), literal=True).run(feeds)
    assert max(distance(probed[name], array) for name, array in written.items()) < tolerance(engine)
    assert {name for some in engine.stream(wanted)(feeds) for name in some} == probed.keys()
    assert all(np.array_equal(array, before[name]) for name, array in engine.run(feeds).items())


def test_a_probe_leaves_out_what_it_cannot_show(engine):
    assert list(engine.probe(["no such tensor"])(feeds_of(engine))) == [spec.name for spec in engine.graph.outputs]


def test_layer_info_is_by_node_and_tells_integer_kernels(engine):
    info = engine.layer_info()
    assert info.keys() <= engine.graph.by_name.keys()
    ran = {info[node.name].precision for node in engine.graph.nodes if node.op_type == "Conv" and node.name in info}
    assert ran == {"int8"} if engine.precision == "int8" else ran <= {"fp32", "tf32"}
