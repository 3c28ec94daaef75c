"""The gate from end to end, on the bundled models and generated scenes."""

import io
import json
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image
from rich.console import Console

from parity import api
from parity.backends.onnxruntime import OnnxRuntime
from parity.commands.gate_check import Gate
from parity.core.errors import InputError
from parity.core.results import Target
from parity.demo.scenes import CLASSES
from parity.execute.network import EngineStage
from parity.execute.plan import plan_targets
from parity.execute.subject import RuntimeSubject
from parity.io.dumps import write_stage
from parity.measure.dataset import DataSet
from parity.models.job import Job
from parity.models.reference import Reference
from parity.report.terminal import show_results
from parity.verdict.policy import Policy
from tests.edits import change_weights, convolutions, saved
from tests.gating import detector, options, scenes

NO_RINGS = [float(name != "ring") for name in CLASSES]


def gated(**given):
    results = api.gate(**given)
    return results, results.targets[0].accuracy


def test_a_healthy_export_passes_with_each_kind_of_labels(tmp_path):
    given, data = options(tmp_path), scenes(32)
    results, coco = gated(**given)
    assert (results.exit_status, results.findings, coco.drop, coco.images) == (0, [], 0, 32)
    assert 0.8 < coco.map < 0.95
    assert {figure.name for figure in coco.classes} == set(CLASSES)

    _, yolo = gated(**given | {"labels": data / "labels"})
    assert yolo.map == pytest.approx(coco.map, abs=0.002)
    (tmp_path / "data.yaml").write_text(f"path: {data}\nval: images\n")
    _, implied = gated(**given | {"labels": None, "images": tmp_path / "data.yaml"})
    assert implied.map == yolo.map
    _, fewer = gated(**given, limit=10)
    assert fewer.images == 10
    assert fewer.map > 0.8


@pytest.mark.parametrize("labelled", [True, False])
def test_a_dead_class_fails_within_any_limit(tmp_path, labelled):
    given = options(tmp_path) | {"onnx": detector(tmp_path, "dead.onnx", NO_RINGS), "max_drop": 0.5}
    results, accuracy = gated(**given if labelled else given | {"labels": None})
    assert results.exit_status == 1
    assert accuracy.summary.startswith("class ring is dead")
    assert accuracy.metric == ("mAP50-95" if labelled else "agreement")
    assert accuracy.interval[0] < accuracy.drop < accuracy.interval[1]
    assert 0.05 < accuracy.drop < 0.25
    cause, failure = results.findings
    assert (cause.layer, failure.evidence["dead"]) == ("rescore", ["ring"])
    assert "lost" in accuracy.changed[0].summary
    assert accuracy.changed[0].name in {image.name for image in results.targets[0].images if image.photo}


def test_a_failing_gate_goes_on_to_name_the_layer(tmp_path):
    given = options(tmp_path)
    model = onnx.load(given["weights"])
    node = convolutions(model)[4]
    results, _ = gated(**given | {"onnx": saved(change_weights(model, node, np.flip), tmp_path)})
    assert (results.exit_status, results.findings[0].layer) == (1, node.name)


def test_too_few_images_are_no_pass(tmp_path):
    results, accuracy = gated(**options(tmp_path), limit=3)
    assert (results.exit_status, accuracy.decision) == (2, "undecided")
    assert "too few images" in results.reason
    assert (results.verdict, results.targets[0].status) == ("error", "error")

    def shown():
        show_results(console := Console(record=True, file=io.StringIO()), results)
        return console.export_text().lower()

    assert "undecided in" in shown() and "error" not in shown()
    assert '<h1 class="undecided marked">Undecided' in (tmp_path / "out" / "index.html").read_text()
    assert (tmp_path / "out" / "summary.md").read_text().startswith("## Parity gate: undecided")
    results.targets.append(Target(name="other", status="error", reason="it crashed"))
    assert "error in" in shown()


def test_labels_that_the_reference_misses_too_are_an_error(tmp_path):
    (tmp_path / "labels").mkdir()
    for file in (scenes(32) / "labels").iterdir():
        rows = [f"{(int(line[0]) + 1) % len(CLASSES)}{line[1:]}" for line in file.read_text().splitlines()]
        (tmp_path / "labels" / file.name).write_text("\n".join(rows))
    results, _ = gated(**options(tmp_path) | {"labels": tmp_path / "labels"})
    assert results.exit_status == 2
    assert "cannot show a drop" in results.reason


def test_calibration_images_are_kept_out_under_any_name(tmp_path):
    (tmp_path / "calibration").mkdir()
    for number, image in enumerate(sorted((scenes(32) / "images").iterdir())[3:8]):
        shutil.copy(image, tmp_path / "calibration" / f"copy{number}.jpg")
    given = options(tmp_path) | {"onnx": None, "calibration": tmp_path / "calibration", "limit": 12}
    results, _ = gated(**given, backend="onnxruntime", precision="fp32,int8", max_drop=0.5, gate={"engine_only": True})
    assert [target.accuracy.images for target in results.targets] == [12, 7]
    results, _ = gated(**options(tmp_path), calibration=scenes(32) / "images")
    assert "every image is a calibration image" in results.reason


def test_the_waterfall_charges_the_faulty_stage(tmp_path, monkeypatch):
    sound = OnnxRuntime.stage

    def faulty(backend, stage):
        run = sound(backend, stage)
        shift = np.float32([4, 0, 4, 0, 0, 0])
        return (lambda *inputs: {"nms": run(*inputs)["nms"] + shift}) if stage.name == "nms" else run

    monkeypatch.setattr(OnnxRuntime, "stage", faulty)
    results, accuracy = gated(**options(tmp_path) | {"onnx": None}, backend="onnxruntime", precision="fp32", limit=12)
    steps = {step.stage: step.drop for step in accuracy.waterfall}
    assert list(steps) == ["preprocess", "engine", "decode", "nms", "restore"]
    assert sum(steps.values()) == pytest.approx(accuracy.drop)
    assert steps.pop("nms") > 0.2
    assert max(map(abs, steps.values())) < 0.01
    assert {finding.stage for finding in results.findings} == {"nms"}


def test_your_own_program_is_gated_by_its_dumps_or_its_code(tmp_path):
    given = options(tmp_path) | {"onnx": None, "limit": 10}
    reference = Reference(Job.of(**given))
    for sample in reference.samples:
        write_stage(tmp_path / "dumps", sample.name, "restore", reference.trace(sample)["restore"])
    results, accuracy = gated(**given, dumps=tmp_path / "dumps")
    assert (results.exit_status, accuracy.drop) == (0, 0)
    assert "val_00010 has none" in gated(**given | {"limit": 11}, dumps=tmp_path / "dumps")[0].reason

    results, accuracy = gated(**given, candidates={"nms": lambda rows: rows})
    assert (results.exit_status, results.findings[0].stage, accuracy.waterfall[0].stage) == (1, "nms", "nms")


def test_a_baseline_from_its_first_writing_to_a_regression(tmp_path):
    path = tmp_path / "baseline.json"
    given = options(tmp_path) | {"baseline": path}
    with pytest.raises(InputError, match=r"baseline\.json: no such baseline"):
        api.gate(**given)
    assert not path.exists()
    assert gated(**given, update_baseline=True)[1].baseline.status == "updated"
    written = path.read_text()
    assert json.loads(written)["targets"]["onnxruntime-fp32"]["hashes"].keys() >= {"images", "labels", "weights"}

    path.write_text(written.replace('"numpy": "', '"numpy": "0.'))
    results, accuracy = gated(**given)
    assert results.exit_status == 0
    assert [change.split()[0] for change in accuracy.baseline.changes] == ["numpy"]
    path.write_text(written)

    assert "other images (32 images then, 20 now)" in gated(**given, limit=20)[0].reason
    assert "other labels" in gated(**given | {"labels": scenes(32) / "labels"})[0].reason
    worse = detector(tmp_path, "worse.onnx", NO_RINGS)
    results, accuracy = gated(**given | {"weights": worse, "onnx": worse})
    assert (results.exit_status, accuracy.decision, accuracy.baseline.status) == (1, "pass", "fail")
    assert "the reference's weights" in results.findings[0].message
    assert gated(**given | {"onnx": worse}, update_baseline=True)[0].exit_status == 1
    assert path.read_text() == written

    with pytest.raises(InputError, match="not a Parity baseline"):
        api.gate(**given | {"baseline": given["labels"]}, update_baseline=True)


@pytest.mark.parametrize(
    ("model", "figure", "least"),
    [("yolov5", "mAP50-95", 0.7), ("yolov8-seg", "mask mAP50-95", 0.6), ("classifier", "top-1", 0.85)],
)
def test_each_kind_of_pipeline_has_its_metric(tmp_path, model, figure, least):
    given = {"backend": "torch", "precision": "fp32", "gate": {"engine_only": True}, "limit": 10, "out": tmp_path}
    results, accuracy = gated(model=model, **given)
    assert results.exit_status == 0
    assert {one.name: one.reference for one in accuracy.figures}[figure] > least


def test_miou_equals_an_independent_count(tmp_path):
    _, accuracy = gated(
        model="unet", backend="torch", precision="fp32", gate={"engine_only": True}, limit=8, out=tmp_path
    )
    reference, confusion = Reference(Job.of("unet", limit=8)), np.zeros((9, 9))
    for sample in reference.samples:
        truth = np.asarray(Image.open(sample.path.parent.parent / "masks" / f"{sample.name}.png"))
        np.add.at(confusion, (truth, reference.pipeline.source_classes(sample, reference.trace(sample))), 1)
    common, labelled = confusion.diagonal(), confusion.sum(1)
    assert accuracy.metric == "mIoU"
    assert accuracy.reference_map == pytest.approx(
        (common / (labelled + confusion.sum(0) - common))[labelled > 0].mean()
    )


@pytest.mark.parametrize("model", ["yolov8-seg", "unet", "classifier"])
@pytest.mark.parametrize("labelled", [True, False])
def test_each_metric_fails_a_scrambled_output(tmp_path, monkeypatch, model, labelled):
    sound = EngineStage.run

    def scrambled(stage, feeds):  # The last output: the prototypes, or the scores.
        *others, (name, last) = sound(stage, feeds)[0].items()
        return [dict(others) | {name: np.roll(last, 1, 1)}]

    monkeypatch.setattr(EngineStage, "run", scrambled)
    if not labelled:
        monkeypatch.setattr(DataSet, "labels", None)
    given = {"backend": "torch", "precision": "fp32", "gate": {"engine_only": True}, "limit": 10, "out": tmp_path}
    results, accuracy = gated(model=model, no_layers=True, **given)
    assert results.exit_status == 1
    assert max(figure.drop for figure in accuracy.figures) > 0.2
    if model == "yolov8-seg" and labelled:
        assert accuracy.drop == 0
        assert accuracy.summary.startswith("mask mAP50-95 drops")


def test_real_yolov8_has_its_known_figure(data, tmp_path):
    given = {"images": data / "coco_val158/images", "labels": data / "coco_val158/annotations/instances_val2017.json"}
    broken = data / "deployed" / "yolov8n_320_qdq.onnx"

    job = Job.of(weights=data / "models" / "yolov8n.pt", onnx=broken, max_drop=0.015, **given)
    reference = Reference(job)
    accuracy = Gate(reference).measure(RuntimeSubject(reference, plan_targets(job)[0]), Policy(), False).accuracy
    assert accuracy.reference_map == pytest.approx(0.3085, abs=0.002)
    assert accuracy.decision == "fail"
