"""Decode and NMS on crowded made-up outputs, with no network, and for every kind of head."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from parity.core.case import Case
from parity.core.tensors import Sample
from parity.diagnose.causes.base import Cause, Observation
from parity.diagnose.causes.odds import Rule, likeliest
from parity.diagnose.causes.pool import COARSE, EXACT
from parity.diagnose.checks.rows import RowsCheck
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import AnchorHead, DecodedHead, ObjectnessHead
from tests.faults.deployment import Deployment, sigmoid
from tests.faults.suite import FAULTS, merged

SIZE, CASE = 128, Case(family="test")
SAMPLE = Sample("a", Path("a.png"), np.zeros((150, 256, 3), np.uint8))
ANCHORS, STRIDES = (((10, 13), (16, 30)), ((30, 61), (62, 45))), (8, 16)
LATER = [fault for fault in FAULTS if fault[0] in ("decode", "nms", "restore") and fault[1] != "output-layout"]


def causes(head, span, traces, case=CASE, slack=EXACT):
    """Each of `traces` is a deployment's dumps, from the engine on."""
    pipeline = DetectionPipeline(case, (SIZE, SIZE), head)
    check = RowsCheck(pipeline, span, slack)
    for dumps in traces:
        known = {"engine": dict(enumerate(dumps["engine"]))}
        known |= {name: {name: dumps[name]} for name in pipeline.order[2 : pipeline.order.index(span[0])]}
        check.watch(Observation(SAMPLE, pipeline, pipeline.finish(SAMPLE, known), {span[-1]: dumps[span[-1]]}))
    return check.findings("test")


def crowd(rng, **switches):
    """Clusters of boxes in three classes."""
    objects = np.column_stack([rng.uniform(35, 95, (25, 2)), rng.uniform(5, 30, (25, 2))]).repeat(8, 0)
    output = np.hstack([objects + rng.normal(0, 1, objects.shape), rng.random((200, 3)) ** 3]).T[None]
    deployment = Deployment(None, SIZE, **switches)
    deployment.preprocess(SAMPLE.image)
    dumps = {"engine": [np.float32(output)], "decode": deployment.decode(output)}
    dumps["nms"] = deployment.nms(dumps["decode"])
    return dumps | {"restore": deployment.restore(dumps["nms"])}


def crowd_causes(rng, span, switches):
    findings = causes(DecodedHead(((1, 7, 200),)), span, [crowd(rng, **switches) for _ in range(3)])
    return {(finding.stage, finding.cause) for finding in findings}


@pytest.mark.parametrize("fault", LATER, ids="-".join)
@pytest.mark.parametrize("alone", [True, False], ids=["its own dump", "final boxes"])
def test_each_fault(fault, alone):
    rng = np.random.default_rng([LATER.index(fault), alone])
    for _ in range(2):
        span = fault[:1] if alone else ("decode", "nms", "restore")
        assert crowd_causes(rng, span, FAULTS[fault](rng)) == {fault}


@pytest.mark.parametrize(
    "pair",
    [
        (("nms", "class-agnostic"), ("nms", "iou-threshold")),
        (("nms", "iou-formula"), ("decode", "score-threshold")),
        (("decode", "double-sigmoid"), ("decode", "box-format")),
        (("nms", "max-detections"), ("restore", "pad-offset")),
    ],
    ids=str,
)
def test_two_faults_behind_final_boxes(pair):
    rng = np.random.default_rng(1)
    assert crowd_causes(rng, ("decode", "nms", "restore"), merged(FAULTS[f](rng) for f in pair)) == set(pair)


def test_the_threshold_is_fitted_and_an_unknown_rule_is_not_named():
    rng, head = np.random.default_rng(0), DecodedHead(((1, 7, 200),))
    (finding,) = causes(head, ["nms"], [crowd(rng, iou=0.37) for _ in range(3)])
    assert finding.evidence["range"] == pytest.approx([0.37, 0.37], abs=0.02)
    dumps = crowd(rng)
    assert [f.cause for f in causes(head, ["nms"], [dumps | {"nms": dumps["nms"][::2]}])] == ["unknown"]
    assert causes(head, ["decode", "nms", "restore"], [crowd(rng, reverse_ties=True, whole=np.trunc)]) == []


def decode_maps(maps, anchors=ANCHORS, strides=STRIDES, v3=False, objectness=True):
    rows = []
    for level, boxes, stride in zip(maps, anchors, strides, strict=True):
        for values, (aw, ah) in zip(level.reshape(2, 8, *level.shape[2:]), boxes, strict=True):
            for y, x in np.ndindex(values.shape[1:]):
                t = values[:, y, x]
                s = sigmoid(t)
                cx, cy = ((s[:2] if v3 else 2 * s[:2] - 0.5) + np.array([x, y])) * stride
                w, h = (np.exp(t[2:4]) if v3 else (2 * s[2:4]) ** 2) * [aw, ah]
                if (score := s[5:].max() * (s[4] if objectness else 1)) > 0.25:
                    rows.append([cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2, score, s[5:].argmax()])
    return np.float32(rows)


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        ({}, []),
        ({"anchors": ANCHORS[::-1]}, ["anchors"]),
        ({"anchors": (((12, 16), (19, 36)), ((36, 75), (76, 55)))}, ["anchors"]),
        ({"strides": (16, 32)}, ["anchors"]),
        ({"anchors": ANCHORS[::-1], "strides": STRIDES[::-1]}, ["output-layout"]),
        ({"v3": True}, ["decode-formula"]),
        ({"objectness": False}, ["decode-formula"]),
        ({"v3": True, "anchors": (((12, 16), (19, 36)), ANCHORS[1])}, ["decode-formula", "anchors"]),
    ],
)
def test_raw_heads(switches, expected):
    maps = [np.float32(np.random.default_rng(n).normal(-0.7, 1, (1, 16, n, n))) for n in (16, 8)]
    head = AnchorHead(tuple(level.shape for level in maps), STRIDES, ANCHORS, "square")
    findings = causes(head, ["decode"], [{"engine": maps, "decode": decode_maps(maps, **switches)}])
    assert [finding.cause for finding in findings] == expected
    if expected[-1:] == ["anchors"] and "anchors" in switches:
        assert np.allclose(findings[-1].evidence["anchors"], switches["anchors"], atol=0.01)


def test_objectness_dropped_from_decoded_rows_with_another_default_threshold():
    output = np.float32(np.random.default_rng(0).random((1, 100, 8)) * [90, 90, 30, 30, 1, 1, 1, 1])
    rows = Deployment(None, SIZE, threshold=0.5).decode(np.delete(output, 4, 2).transpose(0, 2, 1))
    case = replace(CASE, decode=replace(CASE.decode, score_threshold=0.5))
    (finding,) = causes(ObjectnessHead((output.shape,)), ["decode"], [{"engine": [output], "decode": rows}], case)
    assert "objectness is dropped" in finding.message


def test_two_rules_that_fit_equally_are_not_told_apart():
    """One box is lost from each image: to a cap of 2, or to a threshold of 0.5."""
    rows = np.float32([[30 * i, 0, 30 * i + 9, 9, score, 0] for i, score in enumerate((0.9, 0.56, 0.44))])
    (finding,) = causes(DecodedHead(((1, 7, 200),)), ["nms"], [{"engine": [], "decode": rows, "nms": rows[:2]}])
    assert finding.cause == "unknown"
    assert set(finding.evidence["rivals"]) == {"max-detections", "score-threshold"}


@pytest.mark.parametrize(("odd", "expected"), [(2, []), (12, ["iou-threshold"])])
def test_under_int8_a_few_odd_choices_among_many_images_are_chance(odd, expected):
    output = np.float32(
        [[60, 60, 40, 40, 0.9], [60, 60, 40, 39.5, 0.8], [20, 60, 20, 20, 0.9], [20, 60, 20, 19.9, 0.89]]
    ).T
    traces = []
    for index in range(32):
        deployment = Deployment(None, SIZE, iou=0.99 if index < odd else 0.7)
        deployment.preprocess(SAMPLE.image)
        mine = output[None] if index < odd else output[None, :, 2:]
        rows = deployment.restore(deployment.nms(deployment.decode(mine))) * np.float32([1, 1, 1, 1, 0.99, 1])
        traces.append({"engine": [mine], "restore": rows})
    findings = causes(DecodedHead(((1, 5, 4),)), ("decode", "nms", "restore"), traces, slack=COARSE)
    assert [finding.cause for finding in findings] == expected


def test_a_rare_rule_never_overrules_two_common_ones_that_fit():
    rare = Rule((Cause("nms", "box-format", ""),), 0.001, rare=True)
    common = Rule((Cause("nms", "max-detections", ""), Cause("nms", "iou-threshold", "")), 2e-5)
    assert [cause.name for cause in likeliest([rare], "nms", 30)] == ["box-format"]
    assert [cause.name for cause in likeliest([rare, common], "nms", 30)] == ["unknown"]
    assert likeliest([rare, common], "nms", 8) is None
