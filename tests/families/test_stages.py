"""Judging masks, pixel classes and top classes: what is a fault, and what is not."""

from functools import cache

import numpy as np
import pytest
import torch

from parity.backends.programs import program_graph
from parity.backends.tensorrt import BACKEND, library
from parity.core.tensors import TensorSpec, first
from parity.graph.session import Session
from parity.models.job import Job
from parity.models.reference import Reference
from parity.stages.classes import TopFive
from parity.stages.pixels import PixelClasses


@cache
def example(family, raw=False):
    reference = Reference(Job.of(family, limit=1, decode={"raw": raw}))
    return reference.pipeline, reference.samples[0], reference.trace(reference.samples[0])


def problem(stage, trace, actual, sample=None):
    return stage.compare(stage.reference(sample, trace), {stage.name: actual}, sample, trace).problem


def in_onnx_runtime(stage, trace):
    graph = program_graph(stage)
    session, names = Session(graph), [spec.name for spec in graph.inputs]
    return first(
        stage.run(lambda *arrays: list(session.run(dict(zip(names, arrays, strict=True))).values()), None, trace)
    )


def test_masks_may_come_in_any_order_and_type():
    pipeline, _, trace = example("yolov8-seg")
    masks = first(trace["masks"])
    assert len(masks) > 2 and masks.any((1, 2)).all()
    for same in (masks[::-1], masks * 255, masks.astype(bool), masks * np.float32(0.9)):
        assert problem(pipeline.masks, trace, same) is None


def test_masks_from_half_precision_inputs_pass():
    pipeline, sample, trace = example("yolov8-seg")
    halved = {stage: {name: x.astype(np.float16) for name, x in trace[stage].items()} for stage in ("engine", "nms")}
    rounded = first(pipeline.masks.reference(sample, halved))
    assert problem(pipeline.masks, trace, rounded) is None


@pytest.mark.parametrize(
    "spoil",
    [lambda m: np.roll(m, 1, 1), lambda m: m[1:], lambda m: m[[0, 0, *range(2, len(m))]], lambda m: m[:, ::4, ::4]],
    ids=["shifted", "one missing", "one twice", "not upsampled"],
)
def test_wrong_masks_fail(spoil):
    pipeline, _, trace = example("yolov8-seg")
    assert problem(pipeline.masks, trace, spoil(first(trace["masks"])))


def test_rows_of_six_columns_find_their_coefficients():
    pipeline, _, trace = example("yolov8-seg")
    bare = {"engine": trace["engine"], "nms": {"nms": first(trace["nms"])[:, :6].astype(np.float16)}}
    np.testing.assert_array_equal(pipeline.masks.operands(bare)[0][:, 6:], first(trace["nms"])[:, 6:])


def test_box_and_mask_loss_are_apart():
    pipeline, sample, trace = example("yolov8-seg")
    boxes, prototypes = trace["engine"].values()
    outputs = {"output0": boxes, "output1": -prototypes}
    target = pipeline.finish(sample, {"preprocess": trace["preprocess"], "engine": outputs})
    agreement = pipeline.agreement(trace, target)
    assert agreement.parts["boxes"].loss == 0 and agreement.parts["masks"].loss == 1 and agreement.loss == 1
    assert "boxes 0.0%; masks 100.0%" in pipeline.describe(agreement)


@pytest.mark.parametrize("axis", [1, 3])
def test_a_tied_pixel_may_take_either_class(axis):
    scores = np.array([[[2, 2, 0], [0, 1, 3]]], np.float32)[None]
    trace = {"engine": {"scores": np.moveaxis(scores, 3, axis)}}
    stage = PixelClasses(first(trace["engine"]).shape, axis)
    assert problem(stage, trace, in_onnx_runtime(stage, trace)) is None
    assert problem(stage, trace, np.array([[1, 2]])) is None
    for wrong in ([[2, 2]], [[0, 7]], [[0, 2, 0]]):
        assert problem(stage, trace, np.array(wrong))


@pytest.mark.parametrize(("probabilities", "expected"), [(False, [[1, 1, 0]]), (True, [[0, 1, 0]])])
def test_one_channel_is_foreground_against_background(probabilities, expected):
    trace = {"engine": {"scores": np.array([[[[0.2, 0.9, 0.0]]]], np.float32)}}
    stage = PixelClasses((1, 1, 1, 3), 1, probabilities)
    assert first(stage.reference(None, trace)).tolist() == in_onnx_runtime(stage, trace).tolist() == expected


def test_all_background_shares_nothing_with_the_reference():
    pipeline, sample, trace = example("unet")
    scores = np.zeros_like(first(trace["engine"]))
    scores[:, 0] = 1
    agreement = pipeline.agreement(trace, pipeline.finish(sample, {"engine": {"output0": scores}}))
    assert agreement.loss > 0.9 and agreement.parts["pixels"].loss == (first(trace["decode"]) != 0).mean() < 0.7


def test_tied_classes_may_come_in_either_order():
    trace = {"engine": {"scores": np.log(np.array([[0.1, 0.4, 0.4, 0.06, 0.03, 0.01]], np.float32))}}
    stage = TopFive((1, 6))
    rows = in_onnx_runtime(stage, trace)
    np.testing.assert_allclose(rows[:, 1], [0.4, 0.4, 0.1, 0.06, 0.03], rtol=1e-5)
    assert problem(stage, trace, rows[[1, 0, 2, 3, 4]]) is None and problem(stage, trace, rows[:1]) is None
    assert "classes" in problem(stage, trace, rows[[0, 1, 3, 2, 4]])
    assert "classes" in problem(stage, trace, rows[[0, 0, 2, 3, 4]])
    assert "probabilities" in problem(stage, trace, rows * [1, 0.9])


def test_a_lone_logit_is_two_classes():
    trace, stage = {"engine": {"scores": np.log(np.full((1, 1), 3, np.float32))}}, TopFive((1, 1))
    for rows in (first(stage.reference(None, trace)), in_onnx_runtime(stage, trace)):
        np.testing.assert_allclose(rows, [[1, 0.75], [0, 0.25]], rtol=1e-5)


def test_a_classifiers_figures():
    job, shares = Job.of("classifier"), np.array([[0.5, 0.2, 0.1, 0.1, 0.06, 0.04], [0.2, 0.5, 0.1, 0.1, 0.04, 0.06]])
    pipeline = job.family.pipeline(job.case, (TensorSpec("scores", "float32", (1, 6)),))
    agreement = pipeline.agreement(*(pipeline.finish(None, {"engine": {"scores": np.log([row])}}) for row in shares))
    figures = {name: part.loss for name, part in agreement.parts.items()}
    divergence = (shares[0] * np.log(shares[0] / shares[1])).sum()
    assert figures == pytest.approx({"top-1": 1, "top-5": 0.2, "KL": divergence}, rel=1e-4)
    assert agreement.loss == pytest.approx(0.32, rel=1e-4) and agreement.counts == {"reclassified": 1}


def test_a_coarse_error_in_the_probabilities_is_no_infinite_divergence():
    pipeline, _, trace = example("classifier")
    rounded = trace | {"decode": {"decode": first(trace["decode"]).round(3)}}
    assert pipeline.agreement(trace, rounded).parts["KL"].loss < 1e-6


NEW_STAGES = [
    ("yolov5", False, "decode"),
    ("yolov3", False, "decode"),
    ("yolov8", True, "decode"),
    ("yolov8-seg", False, "masks"),
    ("unet", False, "decode"),
    ("classifier", False, "decode"),
]


@pytest.mark.parametrize(("family", "raw"), [entry[:2] for entry in NEW_STAGES])
def test_distortion_is_zero_for_equal_outputs_and_has_a_gradient(family, raw):
    pipeline, _, trace = example(family, raw)
    exact = [torch.tensor(array) for array in trace["engine"].values()]
    assert pipeline.distortion(exact, exact) == 0
    moved = [(tensor * 0.9).requires_grad_() for tensor in exact]
    gradients = torch.autograd.grad(pipeline.distortion(exact, moved), moved)
    assert all(gradient.isfinite().all() for gradient in gradients) and gradients[-1].any() | gradients[0].any()


@pytest.mark.parametrize(("family", "raw", "name"), NEW_STAGES)
def test_the_programs_build_in_tensorrt(family, raw, name):
    if library.installed() is None:
        pytest.skip("needs TensorRT or TensorRT-RTX")
    stage = example(family, raw)[0].stages[name]
    assert BACKEND(Job.of(family).case).stage_recipe(stage).plan()[1:4] == b"trt"
