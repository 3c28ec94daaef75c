"""The stage faults of each further task, in their own dump and behind the final rows alone."""

import numpy as np
import pytest

from parity.core.detections import Detections, centre_and_size, from_centre
from parity.core.tensors import first
from parity.diagnose.causes.base import Observation
from parity.diagnose.causes.pool import EXACT, FLOAT
from parity.diagnose.checks.rows import RowsCheck
from parity.stages.nms import greedy
from tests.families.test_tasks import reference


def edit(change):
    """From a change to a stage's right rows, in place, to a stage."""

    def stage(name, pipeline, sample, trace):
        rows = Detections(first(trace[name]).copy(), pipeline.columns)
        change(rows, pipeline.before.placement(sample.size))
        return rows.rows

    return stage


def quarter_turn(rows, _):
    centre, size = centre_and_size(rows.boxes)
    rows.boxes[:], rows.angles[:] = from_centre(centre, size[:, ::-1]), rows.angles + np.pi / 2


def hide_points(rows, _):
    rows.keypoints[rows.keypoints[..., 2] < 0.5, :2] = 0


def with_pad(rows, placement):
    rows.keypoints[..., :2] += np.divide(placement.offset, placement.gain)[::-1]


def shift_a_point(rows, _):
    rows.keypoints[:, 1, 0] += 30


def sigmoid_scores(name, pipeline, sample, trace):
    logits, boxes = (array[0] for array in trace["engine"].values())
    scores = 1 / (1 + np.exp(-logits[:, :-1]))
    rows = Detections.of(from_centre(boxes[:, :2], boxes[:, 2:]) * 160, scores.max(1), scores.argmax(1))
    return rows[rows.scores > 0.4].rows


def with_nms(name, pipeline, sample, trace):
    return greedy(first(trace["decode"]), type(pipeline.nms.settings)(iou_threshold=0.45))


def upright_nms(name, pipeline, sample, trace):
    return greedy(first(trace["decode"]), pipeline.nms.settings)


def half_cell(name, pipeline, sample, trace):
    outputs = first(trace["engine"]).copy()
    outputs[..., :2] += 0.5
    return first(pipeline.decode.reference(sample, {"engine": {"": outputs}}))


CASES = {
    "degrees": ("yolov8-obb", "decode", edit(lambda r, _: np.degrees(r.angles, out=r.angles)), "angle-convention"),
    "anticlockwise": (
        "yolov8-obb",
        "decode",
        edit(lambda r, _: np.negative(r.angles, out=r.angles)),
        "angle-convention",
    ),
    "another sound angle": ("yolov8-obb", "restore", edit(quarter_turn), None),
    "the pad left on key points": ("yolov8-pose", "restore", edit(with_pad), "pad-offset"),
    "y before x": (
        "yolov8-pose",
        "decode",
        edit(lambda r, _: np.copyto(r.keypoints, r.keypoints[..., [1, 0, 2]])),
        "output-layout",
    ),
    "one key point off": ("yolov8-pose", "restore", edit(shift_a_point), "unknown"),
    "hidden key points at 0": ("yolov8-pose", "restore", edit(hide_points), None),
    "NMS after a top-k": ("yolo26", "nms", with_nms, "iou-threshold"),
    "sigmoid for softmax": ("detr", "decode", sigmoid_scores, "decode-formula"),
    "fractions": ("rt-detr", "decode", edit(lambda r, _: np.divide(r.boxes, 160, out=r.boxes)), "decode-formula"),
    "half a cell": ("yolox", "decode", half_cell, "decode-formula"),
    "sizes for corners": (
        "detector",
        "decode",
        edit(lambda r, _: np.subtract(r.boxes[:, 2:], r.boxes[:, :2], out=r.boxes[:, 2:])),
        "box-format",
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("alone", [True, False], ids=["its own dump", "final rows"])
def test_each_fault(case, alone):
    family, name, stage, cause = CASES[case]
    pipeline = reference(family).pipeline
    span = [name] if alone else pipeline.order
    check = RowsCheck(pipeline, span, EXACT if alone else FLOAT)
    for sample in reference(family).samples:
        right = reference(family).trace(sample)
        earlier = {one: right[one] for one in pipeline.earlier(name)}
        actual = pipeline.finish(sample, earlier | {name: {name: stage(name, pipeline, sample, right)}})[span[-1]]
        check.watch(Observation(sample, pipeline, right, actual))
    assert [(found.stage, found.name) for found in check.causes()][:1] == ([(name, cause)] if cause else [])
