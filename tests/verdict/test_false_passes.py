"""Broken deployments that a check of ranking, of one batch slot or of a few photos would pass."""

import os
import time

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from parity import api
from parity.core.errors import InputError
from parity.demo.scenes import CLASSES
from parity.graph.session import Session
from parity.io.dumps import write_stage
from parity.models.job import Job
from parity.models.reference import Reference
from tests.edits import change_weights, convolutions, saved
from tests.gating import bundled, detector, options, scenes


def ending_in(model, *nodes, **constants):
    """A copy of `model` whose output is `last`, which `nodes` make from `whole`."""
    edited = onnx.ModelProto()
    edited.CopyFrom(model)
    output = edited.graph.output[0].name
    next(node for node in edited.graph.node if output in node.output).output[0] = "whole"
    edited.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    for op, inputs, result, attributes in nodes:
        edited.graph.node.append(
            helper.make_node(op, inputs, [output if result == "last" else result], result, **attributes)
        )
    return edited


def rescored(model, fault, classes):
    is_score = np.arange(4 + classes).reshape(1, -1, 1) >= 4
    if fault == "second sigmoid":
        steps = ("Sigmoid", ["whole"], "again", {}), ("Where", ["is_score", "again", "whole"], "last", {})
        return ending_in(model, *steps, is_score=is_score)
    chosen = is_score if fault == "all quartered" else np.arange(4 + classes).reshape(1, -1, 1) == 4
    return ending_in(model, ("Mul", ["whole", "gain"], "last", {}), gain=np.where(chosen, 0.25, 1).astype(np.float32))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("fault", ["all quartered", "one class quartered", "second sigmoid"])
def test_the_gate_fails_scores_that_keep_their_order(tmp_path, fault, precision):
    model = rescored(bundled().converted(precision).model, fault, len(CLASSES))
    results = api.gate(**options(tmp_path) | {"onnx": saved(model, tmp_path)}, no_layers=True)
    assert results.exit_status == 1
    assert "its scores" in results.targets[0].accuracy.summary


def test_the_gate_fails_real_scores_that_keep_their_order(data, tmp_path):
    given = {"weights": data / "models/yolov8n.pt", "images": data / "coco_val158/images", "imgsz": 320, "limit": 12}
    model = rescored(Reference(Job.of(**given)).graph.model, "one class quartered", 80)
    labels = data / "coco_val158/annotations/instances_val2017.json"
    results = api.gate(**given, labels=labels, deployed=saved(model, tmp_path), out=tmp_path / "out")
    assert (results.exit_status, results.findings[0].layer) == (1, "last")
    assert "class person" in results.targets[0].accuracy.summary


def test_the_gate_fails_a_wrong_layer_that_costs_no_accuracy(tmp_path):
    model = bundled().graph.model
    node = convolutions(model)[6]
    wrong = saved(change_weights(model, node, lambda weights: weights * 1.005), tmp_path)
    results = api.gate(**options(tmp_path) | {"onnx": wrong})
    assert (results.exit_status, results.targets[0].accuracy.decision, results.findings[0].layer) == (
        1,
        "pass",
        node.name,
    )


@pytest.fixture(scope="module")
def dynamic():
    return Reference(Job.of(limit=1, shapes={"min": [1, 256, 256], "opt": [2, 256, 256], "max": [4, 256, 256]})).graph


def batched(graph, batch, order=None):
    """With `order`, slot `i` gets the results of slot `order[i]`."""
    model = graph.copy_model()
    if order is not None:
        steps = [("Shape", ["whole"], "shape", {"end": 1}), ("Slice", ["order", "start", "shape"], "taken", {})]
        steps.append(("Gather", ["whole", "taken"], "last", {}))
        model = ending_in(model, *steps, order=np.int64(order), start=np.int64([0]))
    for value in (*model.graph.input, *model.graph.output) if batch else ():
        value.type.tensor_type.shape.dim[0].dim_value = batch
    return model


@pytest.mark.parametrize(("command", "limit"), [(api.run, 1), (api.run, 5), (api.gate, 9)])
@pytest.mark.parametrize("batch", [4, None])
def test_each_slot_of_a_batch_gets_its_own_input(dynamic, tmp_path, batch, command, limit):
    given = options(tmp_path) | {"limit": limit} | ({} if command is api.gate else {"labels": None})
    assert command(**given | {"onnx": saved(batched(dynamic, batch), tmp_path)}).verdict == "pass"
    for order in ([0, 0, 0, 0], [0, 2, 1, 3]):
        results = command(**given | {"onnx": saved(batched(dynamic, batch, order), tmp_path)})
        assert (results.exit_status, results.findings[0].cause) == (1, "batch-slot")
        assert results.findings[0].layer == "last" or order[1]


@pytest.mark.parametrize(
    ("names", "fails", "noted"),
    [
        (CLASSES[::-1], True, False),
        ([CLASSES[1], CLASSES[0], *CLASSES[2:]], True, False),
        ([f"animal {letter}" for letter in "abcdefgh"], True, False),
        (["disc", *CLASSES[1:]], False, True),
        ([name.upper() for name in CLASSES], False, False),
        ([f"class{index}" for index in range(8)], False, False),
    ],
)
def test_the_class_names_in_the_file(tmp_path, names, fails, noted):
    model = bundled().graph.copy_model()
    helper.set_model_props(model, {"names": repr(dict(enumerate(names)))})
    results = api.run(**options(tmp_path) | {"onnx": saved(model, tmp_path), "labels": None}, limit=1, no_layers=True)
    assert [finding.cause for finding in results.findings] == ["class-names"] * fails
    assert results.exit_status == fails
    assert any("spells" in note for note in results.targets[0].notes) == noted


def test_lossy_int8_fails_on_four_photos(data, photos, tmp_path):
    given = {"weights": data / "models/yolov8n.pt", "deployed": data / "field/yolov8n_qdq_lossy.onnx"}
    results = api.run(**given, images=photos, limit=4, no_layers=True, out=tmp_path)
    drop = results.targets[0].drop
    assert (results.exit_status, drop.metric, drop.measured, drop.limit) == (1, "mAP50-95", False, 0.02)
    assert drop.low < drop.value < drop.high and drop.value > 0.02


def test_the_limit_is_the_users(tmp_path):
    given = {"backend": "onnxruntime", "precision": "int8", "no_layers": True, "out": tmp_path}
    assert api.run(**given).targets[0].drop.limit == 0.02
    assert "Fit to ship" not in (tmp_path / "index.html").read_text()
    strict, loose = api.run(**given, max_drop=0.001), api.run(**given, max_drop=0.1)
    assert (strict.verdict, loose.verdict, loose.targets[0].drop.limit) == ("fail", "pass", 0.1)
    with pytest.raises(InputError, match=r"one point is 0\.01"):
        api.run(**given, max_drop=1)


def int8_dumps(folder, change=lambda outputs: None):
    reference, session = bundled(), Session(bundled().converted("int8"))
    for sample in reference.samples[:4]:
        outputs = session.run(reference.graph_feeds(feeds := reference.feeds(sample)))
        change(outputs["output0"])
        write_stage(folder / "own", sample.name, "preprocess", feeds)
        write_stage(folder / "own", sample.name, "engine", outputs)
    return {"dumps": folder / "own", "limit": 4, "precision": "int8", "no_layers": True, "out": folder / "out"}


@pytest.mark.parametrize("anchors", [np.s_[:1024], np.s_[1024:1280]])
def test_int8_dumps_with_one_level_dead(tmp_path, anchors):
    assert api.run(**int8_dumps(tmp_path)).verdict == "pass"
    results = api.run(**int8_dumps(tmp_path, lambda output: output[0, 4:, anchors].fill(0)))
    assert (results.verdict, results.findings[0].stage) == ("fail", "engine")
    assert "scores are all 0" in results.findings[0].message


def test_dumps_left_from_an_older_run_get_a_note(tmp_path):
    given, last_week = int8_dumps(tmp_path), time.time() - 7 * 86_400

    def notes():
        return [note for note in api.run(**given).targets[0].notes if "earlier run" in note]

    assert not notes()
    os.utime(tmp_path / "own/val_00001/engine.npy", (last_week, last_week))
    assert "val_00001/engine.npy" in notes()[0]
    for file in tmp_path.glob("own/*/*"):
        os.utime(file, (last_week, last_week))
    assert notes()[0].startswith("the dumps are old")


def test_a_floor_is_not_skipped_for_want_of_labels(tmp_path):
    model = detector(tmp_path)
    with pytest.raises(InputError, match="cannot be checked without labels"):
        api.run(
            weights=model, onnx=model, images=scenes(8) / "images", gate={"floors": {"mAP50": 0.5}}, out=tmp_path / "o"
        )
