"""The gate's rules, on made-up detections."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from parity.accuracy.boxes import BoxMetric
from parity.accuracy.metric import Predictions
from parity.core.case import Case
from parity.core.errors import InputError
from parity.io.labels import Labels, Objects
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead
from parity.verdict import baseline
from parity.verdict.gate import assess
from parity.verdict.threshold import score_problems

NAMES = ("person", "cat", "dog", "yak")


def metric_of(**settings):
    case = Case(family="any", names=NAMES, **settings)
    return BoxMetric(DetectionPipeline(case, (640, 640), DecodedHead(((1, 8, 100),))), case)


def detections(images):
    """Three people and three animals in each image, side by side."""
    random, left = np.random.default_rng(0), 100.0 * np.arange(6)
    boxes = np.column_stack([left, 0 * left, left + 80, 0 * left + 80])
    return [np.column_stack([boxes, random.uniform(0.15, 0.95, 6), [0, 0, 0, 1, 2, 3]]) for _ in range(images)]


def side(tables, change=lambda scores, classes: scores, noise=0.0, cut=0.025):
    random, kept = np.random.default_rng(1), {}
    for number, rows in enumerate(tables):
        rows = rows.copy()
        odds = rows[:, 4] / (1 - rows[:, 4]) * np.exp(noise * random.normal(-0.5, 1, len(rows)))
        rows[:, 4] = change(odds / (1 + odds), rows[:, 5])
        kept[str(number)] = Predictions.of((640, 640), rows[rows[:, 4] > cut])
    return kept


def labels_of(tables, order=(0, 1, 2, 3)):
    def objects(rows):
        classes = np.array(order)[rows[:, 5].astype(int)]
        return Objects(np.column_stack([rows[:, :2], np.tile([80, 80, 6400], (6, 1)), classes, 0 * classes]), [])

    return Labels("labels", {str(number): objects(rows) for number, rows in enumerate(tables)})


FAULTS = {
    "quartered": (lambda scores, classes: scores / 4, None, "too low"),
    "second sigmoid": (lambda scores, classes: 1 / (1 + np.exp(-scores)), None, "too high"),
    "person quartered": (lambda scores, classes: np.where(classes == 0, scores / 4, scores), "person", "too low"),
}


def with_background(tables):
    """As after a second sigmoid, which also lifts what was no detection at all."""
    faint = np.array([[10 * n, 200, 10 * n + 8, 208, 1e-4, n % 4] for n in range(40)])
    return [np.vstack([rows, faint]) for rows in tables]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("noise", [0, 0.3])
def test_wrong_scores_are_found_with_or_without_noise(fault, noise):
    (change, class_name, words), tables = FAULTS[fault], with_background(detections(8))
    (problem,) = score_problems(metric_of(), side(tables), side(tables, change, noise))
    assert problem.class_name == class_name
    assert words in problem.message
    assert f"it has {problem.actual} detections where the reference has {problem.expected}" in problem.message


@pytest.mark.parametrize("images", [1, 4, 200])
@pytest.mark.parametrize("cut", [0.025, 0.25])
def test_noisy_scores_are_no_problem(images, cut):
    metric, tables = metric_of(dumps="dumps" if cut == 0.25 else None), detections(images)
    assert score_problems(metric, side(tables, cut=cut), side(tables, noise=0.3, cut=cut)) == []


def test_the_gate_fails_wrong_scores_that_map_cannot_see():
    metric, tables = metric_of(), detections(40)
    accuracy = assess(metric, metric.case, labels_of(tables), side(tables), side(tables, FAULTS["person quartered"][0]))
    assert (accuracy.drop, accuracy.decision, accuracy.below_reference) == (0, "fail", True)
    assert {one.name: one.decision for one in accuracy.classes} == dict.fromkeys(NAMES, "pass") | {"person": "fail"}
    assert "scores for class person are too low" in accuracy.classes[0].reason
    assert accuracy.suspects


def test_labels_with_some_classes_in_another_order_are_refused():
    metric, tables = metric_of(), detections(40)
    with pytest.raises(InputError, match=r"another order.*finds dog where they say yak"):
        assess(metric, metric.case, labels_of(tables, (0, 1, 3, 2)), side(tables), side(tables))


def test_a_rare_class_that_the_model_takes_for_a_common_one_is_not_blamed_on_the_labels():
    metric, tables = metric_of(), detections(40)
    labels = labels_of(tables)
    for name in "0123":
        labels.truths[name].rows[0, 5] = 3
    labels.truths = {name: replace(truth, rows=truth.rows[:5]) for name, truth in labels.truths.items()}
    assert assess(metric, metric.case, labels, side(tables), side(tables)).decision == "pass"


def test_a_baseline_without_labels_fails_new_weights_whose_classes_are_dead():
    metric, tables = metric_of(), detections(12)

    def gated(weights, **changes):
        accuracy = assess(metric, metric.case, None, side(tables, **changes), side(tables, **changes))
        accuracy.hashes = {"weights": weights}
        return accuracy

    entry, dead = baseline.Entry.of(gated("old")), gated("new", change=lambda scores, classes: scores * (classes == 0))
    assert dead.decision == "pass"
    comparison = baseline.compare(Path("b.json"), entry, dead)
    assert comparison.status == "fail"
    assert "is found 0 times, and 2 more classes" in comparison.summary
    assert baseline.compare(Path("b.json"), entry, gated("retrained", noise=0.2)).status == "pass"

    older = msgspec.structs.replace(entry, found=None)
    assert baseline.compare(Path("b.json"), older, gated("old")).status == "pass"
    with pytest.raises(InputError, match="written for other weights"):
        baseline.compare(Path("b.json"), older, dead)


def test_a_dead_level_of_the_head_is_found_by_the_size_that_it_loses_but_moved_boxes_are_not():
    tables = detections(4)
    for number, rows in enumerate(tables):
        rows[number : number + 2, 2:4] -= 60
    large = [rows[rows[:, 3] > 20] for rows in tables]
    (problem,) = score_problems(metric_of(), side(tables), side(large, noise=0.3))
    assert problem.message.startswith("its scores for small objects are too low")
    assert (
        score_problems(metric_of(), side(tables), side([np.add(rows, (15, 0, 15, 0, 0, 0)) for rows in tables])) == []
    )


def test_faint_second_boxes_on_the_same_objects_are_no_problem():
    tables = [
        np.vstack([rows, *(rows * (1, 1, 1, 0.6, 0, 1) + (0, 0, 0, 0, s, 0) for s in (0.11, 0.12))])
        for rows in detections(4)
    ]
    assert score_problems(metric_of(), side(tables), side(tables)) == []


def test_one_object_that_is_lost_among_many_inputs_is_no_problem():
    tables = [rows[: 6 if number == 0 else 5] for number, rows in enumerate(detections(32))]
    tables[0][5, 4] = 0.9
    assert score_problems(metric_of(), side(tables), side([rows[:5] for rows in tables])) == []
