"""TensorRT on files and engines that are laid out unlike the reference."""

import pytest

from parity import api
from parity.backends.tensorrt import build, library
from parity.core.errors import UnsupportedError
from parity.graph.model import Graph
from parity.models.job import Job
from parity.models.reference import Reference
from tests.edits import change_weights, convolutions, saved
from tests.layouts import ending_in, last_layers, starting_with, with_efficient_nms, with_sums

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(library.installed() is None, reason="needs TensorRT")]


@pytest.fixture(scope="module")
def reference():
    return Reference(Job.of(limit=8))


def checked(reference, folder, **options):
    results = api.run("yolov8", images=reference.samples[0].path.parent, limit=8, out=folder / "out", **options)
    print(results.reason, results.findings, [target.notes for target in results.targets])
    return results


def engine_of(model, folder):
    (folder / "model.engine").write_bytes(build.Recipe(Graph(model), "fp32").plan())
    return folder / "model.engine"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.2, "fail")])
def test_an_engine_that_takes_pixels_and_gives_nine_maps(reference, tmp_path, factor, verdict):
    model = reference.graph.copy_model()
    model = change_weights(model, convolutions(model)[10], lambda weights: weights * factor)
    model = starting_with(reference, lambda x: x / 255, ending_in(reference, with_sums, last_layers(reference), model))
    results = checked(reference, tmp_path, engine=engine_of(model, tmp_path))
    assert results.verdict == verdict
    assert "0 to 255" in results.targets[0].notes[0]
    assert "it stops at" in results.targets[0].notes[0]


@pytest.mark.parametrize("built", [False, True])
def test_efficient_nms(reference, tmp_path, built):
    model = with_efficient_nms(reference)
    try:
        engine = engine_of(model, tmp_path)
    except UnsupportedError as error:
        if "EfficientNMS_TRT" in str(error):
            pytest.skip("this TensorRT has no EfficientNMS plugin")
        raise
    given = {"engine": engine} if built else {"onnx": saved(model, tmp_path), "backend": "tensorrt"}
    results = checked(reference, tmp_path, **given)
    assert results.verdict == "pass"
    assert [stage.name for stage in results.targets[0].stages] == ["engine", "decode", "nms"]
