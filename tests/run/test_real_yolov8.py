import numpy as np
import pytest

from parity import api
from parity.core.case import ExportSettings
from parity.graph.export import export
from parity.graph.model import Graph
from parity.graph.modules import pair_modules
from parity.models.job import Job
from parity.models.reference import Reference
from tests.edits import change_weights, convolutions, saved


@pytest.fixture(scope="module")
def options(data, photos):
    return {"weights": data / "models/yolov8n.pt", "images": photos}


def test_it_passes_at_each_precision(options, tmp_path):
    results = api.run(**options, limit=8, backend="onnxruntime", out=tmp_path)
    assert (results.verdict, results.findings) == ("pass", [])
    assert [target.precision for target in results.targets] == ["fp32", "fp16", "int8"]
    assert all(target.coverage.compared >= 200 for target in results.targets)
    assert all(target.coverage.paired_calls == target.coverage.module_calls > 180 for target in results.targets)


@pytest.mark.parametrize(("exporter", "simplify"), [("torchscript", False), ("dynamo", True)])
def test_either_exporter_pairs_and_a_small_change_is_named(options, tmp_path, exporter, simplify):
    small = options | {"limit": 1, "imgsz": 224}
    reference = Reference(Job.of(**small))
    feeds = {"images": reference.example["preprocess"]}
    model = export(
        reference.module, feeds, ["output0"], ExportSettings(opset=18, exporter=exporter, simplify=simplify)
    ).model
    nodes = convolutions(model)
    pairs = pair_modules(reference.module, Graph(model), feeds)
    assert pairs.unpaired == []
    assert pairs.owners[nodes[1].output[0]] == "model.1.conv"

    rng = np.random.default_rng(0)
    for node in (nodes[0], *(nodes[index] for index in rng.choice(63, 2)), nodes[-1]):
        wrong = change_weights(model, node, lambda weights: weights * (1 + 0.02 * rng.standard_normal(weights.shape)))
        results = api.run(**small, onnx=saved(wrong, tmp_path), out=tmp_path / "out")
        assert results.verdict == "fail"
        assert [(finding.layer, finding.cause) for finding in results.findings] == [(node.name, "weights")]


def test_without_images_it_runs_on_real_photos_not_on_scenes(data):
    reference = Reference(Job.of(weights=data / "models/yolov8n.pt"))
    assert reference.samples.names == ["bus", "zidane"]
