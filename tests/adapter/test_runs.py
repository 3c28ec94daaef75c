"""Whole runs on files and dumps of other layouts."""

import shutil
from unittest import mock

import numpy as np
import onnx
import pytest
import torch

from parity import api
from parity.core.tensors import first
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.models.job import Job
from parity.models.reference import Reference
from tests.edits import change_weights, convolutions, saved
from tests.layouts import (
    best_rows,
    ending_in,
    last_layers,
    padded,
    starting_with,
    suppressed,
    with_efficient_nms,
    with_sums,
)

cat, IMAGES = torch.cat, 4


@pytest.fixture(scope="module")
def reference():
    return Reference(Job.of(limit=IMAGES))


def checked(folder, model=None, command=api.run, **options):
    deployed = saved(model, folder) if model else None
    family = options.pop("family", "yolov8")
    options.setdefault("images", Reference(Job.of(family, limit=1)).samples[0].path.parent)
    results = command(family, deployed=deployed, out=folder / "out", **{"limit": IMAGES} | options)
    assert results.verdict != "error", results.reason
    return results


def causes(results):
    return [(finding.stage, finding.cause) for finding in results.findings]


def table(output, *more, shift=0, **settings):
    boxes, scores, classes, extras = suppressed(output, **{"score": 0.3, "overlap": 0.5} | settings)
    return padded(cat([boxes + shift, scores[:, None], classes[:, None], extras], 1)), *more


FILES = {
    "nine maps": lambda reference, model: ending_in(reference, with_sums, last_layers(reference), model),
    "best class": lambda reference, model: ending_in(reference, best_rows, model=model),
    "nms": lambda reference, model: ending_in(reference, table, model=model),
    "pixels": lambda reference, model: starting_with(reference, lambda x: x.flip(1) / 255, model),
}


@pytest.mark.parametrize("name", FILES)
def test_a_sound_file_passes_and_a_wrong_layer_is_named_through_it(reference, name, tmp_path):
    model = reference.graph.copy_model()
    layer = convolutions(model)[0 if name == "pixels" else -2]
    wrong = change_weights(model, layer, lambda weights: weights * 1.03)
    sound = checked(tmp_path, FILES[name](reference, model))
    assert sound.verdict == "pass"
    assert sound.targets[0].coverage.compared > 0.8 * len(reference.graph.nodes)
    assert [finding.layer for finding in checked(tmp_path, FILES[name](reference, wrong)).findings] == [layer.name]


@pytest.mark.parametrize("name", ["best class", "nms"])
def test_half_precision_passes(reference, name, tmp_path):
    halved = to_float_type(reference.graph, "fp16").copy_model()
    assert checked(tmp_path, FILES[name](reference, halved)).verdict == "pass"


def test_a_ruined_int8_head_is_blamed_through_a_cut(reference, tmp_path):
    graph = reference.converted("int8")
    layer = next(node for node in graph.nodes if node.op_type == "Conv" and "score.0.2" in node.name)
    quantiser = graph.producer[graph.producer[layer.input[0]].input[0]]
    model = graph.copy_model()
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == quantiser.input[1])
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) / 30, scale.name))
    results = checked(tmp_path, FILES["nine maps"](reference, model))
    assert results.verdict == "fail"
    assert "score.0" in results.findings[0].layer


def test_thresholds_that_the_case_states_bind_the_file(reference, tmp_path):
    results = checked(tmp_path, ending_in(reference, lambda y: table(y, score=0.9)), decode={"score_threshold": 0.25})
    assert causes(results) == [("decode", "score-threshold")]


def test_a_fault_after_the_network_is_not_the_network_s(reference, tmp_path):
    results = checked(tmp_path, ending_in(reference, lambda y: table(y, shift=3)))
    assert results.verdict == "fail"
    assert next(stage.status for stage in results.targets[0].stages if stage.name == "engine") == "pass"


def test_the_gate_scores_both_sides_at_the_file_s_thresholds(reference, tmp_path):
    results = checked(tmp_path, ending_in(reference, lambda y: table(y, score=0.6, across=True)), api.gate, limit=12)
    assert results.verdict == "pass"
    assert abs(results.targets[0].drop.value) < 1e-3


def test_masks_behind_an_nms_inside(tmp_path):
    reference = Reference(Job.of("yolov8-seg", limit=IMAGES))
    assert checked(tmp_path, ending_in(reference, table), family="yolov8-seg").verdict == "pass"
    wrong = ending_in(reference, lambda y, prototypes: table(y, prototypes.roll(6, 3)))
    assert checked(tmp_path, wrong, family="yolov8-seg").verdict == "fail"


def test_a_plugin_that_the_runtime_lacks_is_skipped(reference, tmp_path):
    stages = checked(tmp_path, with_efficient_nms(reference)).targets[0].stages
    assert [(stage.name, stage.status) for stage in stages] == [("engine", "pass"), ("nms", "skip")]


def test_a_size_that_is_frozen_into_a_convention_is_found(tmp_path):
    shapes = {"min": [1, 128, 128], "opt": [1, 256, 256], "max": [1, 320, 320]}
    dynamic = Reference(Job.of(limit=1, shapes=shapes))
    results = checked(tmp_path, ending_in(dynamic, lambda y: cat([y[:, :4] / 256, y[:, 4:]], 1)))
    assert results.verdict == "fail"
    assert "at 1x192x192" in results.findings[0].message


def dumped(reference, folder, engine, decode=None, preprocess=None):
    """`engine` and `decode` get the reference's output; the later stages follow from what they give."""
    for sample in reference.samples:
        trace, place = reference.trace(sample), folder / "dumps" / sample.name
        output = torch.tensor(first(trace["engine"]))
        place.mkdir(parents=True)
        np.save(place / "preprocess.npy", (preprocess or np.asarray)(first(trace["preprocess"])))
        np.savez(place / "engine.npz", **{f"out{i}": x.numpy() for i, x in enumerate(engine(output))})
        if decode:
            trace = reference.pipeline.trace(sample, trace["preprocess"], {"output0": decode(output).numpy()})
            np.save(place / "decode.npy", first(trace["decode"]))
    return folder / "dumps"


def unit(output):
    return cat([output[:, :4] / 256, output[:, 4:]], 1)


def four_outputs(output):
    boxes, scores, classes, _ = suppressed(output, 0.6, 0.45)
    return torch.tensor([[len(boxes)]]).int(), padded(boxes), padded(scores), padded(classes.int())


@pytest.mark.parametrize("engine", [lambda y: [unit(y)], lambda y: [best_rows(y)], lambda y: [y[:, 4:], y[:, :4]]])
def test_dumps_of_other_layouts_pass(reference, engine, tmp_path):
    assert checked(tmp_path, dumps=dumped(reference, tmp_path, engine, decode=lambda y: y)).verdict == "pass"


def test_a_program_that_takes_unit_boxes_for_pixels_is_at_fault(reference, tmp_path):
    results = checked(tmp_path, dumps=dumped(reference, tmp_path, lambda y: [unit(y)], decode=unit))
    assert causes(results) == [("decode", "box-format")]
    assert "0 to 1" in results.findings[0].message


def test_dumps_of_an_engine_with_nms_inside(reference, tmp_path):
    assert checked(tmp_path, dumps=dumped(reference, tmp_path, four_outputs)).verdict == "pass"
    shifted = dumped(reference, tmp_path / "shifted", lambda y: four_outputs(cat([y[:, :2] + 5, y[:, 2:]], 1)))
    assert checked(tmp_path, dumps=shifted).verdict == "fail"


def test_dumped_pixels_are_right_only_for_a_model_that_divides(reference, tmp_path):
    dumps = dumped(reference, tmp_path, lambda y: [y], preprocess=lambda x: x * 255)
    assert ("preprocess", "normalization") in causes(checked(tmp_path, dumps=dumps))
    assert checked(tmp_path, starting_with(reference, lambda x: x / 255), dumps=dumps).verdict == "pass"


def test_the_outputs_that_both_sides_have_are_compared(tmp_path):
    model = ending_in(Reference(Job.of("classifier", limit=1)), lambda y: (y.relu(), y.abs(), y[:, :3]))
    weights, graph = saved(model, tmp_path, "reference.onnx"), Graph(model)
    np.save(tmp_path / "input.npy", np.random.default_rng(0).random((1, 3, 128, 128), np.float32))
    names = [spec.name for spec in graph.outputs]
    results = checked(
        tmp_path, graph.computing(names[1:]).copy_model(), family=None, weights=weights, images=tmp_path / "input.npy"
    )
    assert results.verdict == "pass"
    assert any(f"only the reference has them: {names[0]}" in note for note in results.targets[0].notes)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_u_net_that_ends_in_its_arg_max(precision, tmp_path):
    reference = Reference(Job.of("unet", limit=1))
    model = reference.converted(precision).copy_model()
    assert checked(tmp_path, ending_in(reference, lambda y: y.argmax(1), model=model), family="unet").verdict == "pass"
    shifted = ending_in(reference, lambda y: y.argmax(1).roll(2, 2), model=model)
    assert checked(tmp_path, shifted, family="unet").verdict == "fail"


@pytest.mark.parametrize("options", [{"nms": True, "conf": 0.3, "iou": 0.55}, {"batch": 2}])
def test_ultralytics_own_exports(data, options, tmp_path):
    from ultralytics import YOLO

    weights = shutil.copy(data / "models/yolov8n.pt", tmp_path)
    model = onnx.load(YOLO(weights).export(format="onnx", imgsz=192, **options))
    given = {"weights": weights, "images": data / "coco_val158", "limit": 2}
    sound = checked(tmp_path, model, **given)
    assert (sound.verdict, sound.targets[0].coverage.compared >= 180) == ("pass", True)
    layer = convolutions(model)[20]
    wrong = checked(tmp_path, change_weights(model, layer, lambda weights: weights * 1.03), **given)
    assert [finding.layer for finding in wrong.findings] == [layer.name]


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (3, "fail")])
def test_an_nms_that_cannot_be_cut_off_is_judged_by_its_detections(reference, shift, verdict, tmp_path):
    with mock.patch("parity.execute.subject.RuntimeSubject.before_nms", return_value=None):
        results = checked(tmp_path, ending_in(reference, lambda y: table(y, shift=shift)))
    assert results.verdict == verdict
    assert [stage.name for stage in results.targets[0].stages] == ["engine", "decode", "nms"]


@pytest.mark.parametrize("engine", [lambda y: [unit(y)], lambda y: [best_rows(y)], four_outputs])
def test_the_engine_s_dump_alone_is_enough(reference, engine, tmp_path):
    dumps = dumped(reference, tmp_path, engine)
    for file in dumps.glob("*/preprocess.npy"):
        file.unlink()
    assert checked(tmp_path, dumps=dumps).verdict == "pass"


def test_a_fault_in_preprocess_is_found_before_an_engine_of_another_layout(reference, tmp_path):
    for sample in reference.samples:
        (place := tmp_path / "dumps" / sample.name).mkdir(parents=True)
        np.save(place / "preprocess.npy", swapped := first(reference.feeds(sample))[:, ::-1].copy())
        output = torch.tensor(first(reference.outputs({"preprocess": swapped})))
        np.save(place / "engine.npy", cat([output[:, :4] / 256, output[:, 4:].logit(1e-12)], 1))
    assert causes(checked(tmp_path, dumps=tmp_path / "dumps")) == [("preprocess", "channel-order")]
