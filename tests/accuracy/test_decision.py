import numpy as np
import pytest

from parity.accuracy.bootstrap import draw_weights, margin, student
from parity.accuracy.boxes import BoxMetric
from parity.accuracy.metric import Predictions, Score, Scores
from parity.core.case import Case, GateSettings
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead
from parity.verdict.gate import dead_classes, decide

NOISE = np.random.default_rng(0).normal(size=2000)


def judge(drop, error, images=200, alike=False, one_class=(0, 0, 10), **gate):
    class_drop, class_error, class_images = one_class
    right = Scores({"mAP": Score(0.5, 0 * NOISE)}, classes={"cat": Score(0.8, 0 * NOISE, 9, class_images)})
    cat = Score(0.8 - class_drop, class_error * NOISE, 9, class_images)
    scores = Scores({"mAP": Score(0.5 - drop, error * NOISE)}, classes={"cat": cat})
    return decide(Case(family="any", gate=GateSettings(**gate)), right, scores, images, [], alike, True)


@pytest.mark.parametrize(
    ("drop", "error", "images", "alike", "expected"),
    [
        (0.003, 0.002, 200, False, "pass"),
        (0.003, 0.006, 200, False, "undecided"),
        (-0.002, 0.02, 200, False, "undecided"),
        (0.012, 0.002, 200, False, "fail"),
        (0.012, 0.02, 200, False, "undecided"),
        (0.0, 0.0, 12, False, "undecided"),
        (0.0, 0.0, 12, True, "pass"),
        (0.0, 0.0, 3, True, "undecided"),
        (0.0, 0.0, 1, True, "undecided"),
        (0.5, 0.05, 4, False, "fail"),
    ],
)
def test_the_drop_and_its_interval_decide(drop, error, images, alike, expected):
    accuracy = judge(drop, error, images, alike)
    assert accuracy.decision == expected
    assert (accuracy.images_needed is not None) == (expected == "undecided")
    if more := accuracy.images_needed:
        assert f"Give about {more:,} images" in accuracy.summary
        assert judge(drop, error * (images / more) ** 0.5, more, alike).decision != "undecided"


def test_no_number_of_images_is_promised_for_a_drop_at_the_limit():
    assert "or more" in judge(0.0099, 0.001).summary


def test_floors_and_the_class_limit():
    assert judge(0, 0, floors={"mAP": 0.49}).decision == "pass"
    assert "under its floor" in judge(0, 0, floors={"mAP": 0.51}).summary
    assert "class cat drops" in judge(0, 0, one_class=(0.3, 0.03, 10)).summary
    assert judge(0, 0, one_class=(0.3, 0.03, 10), max_class_drop=0.4).decision == "pass"
    assert judge(0, 0, one_class=(0.3, 0.2, 10)).decision == "pass"
    assert judge(0, 0, one_class=(0.3, 0.0, 1)).decision == "pass"


def test_a_class_is_dead_if_it_is_lost_or_swapped_but_not_if_it_wavers():
    case = Case(family="any", names=("cat", "dog", "yak"))
    metric = BoxMetric(DetectionPipeline(case, (64, 64), DecodedHead(((1, 7, 100),))), case)

    def dead(target, right=((0.9, 0), (0.8, 1), (0.03, 2)), classes=None):
        sides = (
            {str(n): Predictions.of((9, 9), np.array([0, 0, 5, 5, *row])) for n, row in enumerate(s)}
            for s in (right, target)
        )
        return [one.name for one in dead_classes(metric, *sides, Scores({}, classes=classes or {}))]

    assert dead([(0.9, 0), (0.2, 1), (0.001, 0)]) == []
    assert dead([(0.9, 0), (0.001, 0), (0.03, 2)]) == ["dog"]
    assert dead([(0.9, 1), (0.8, 0), (0.03, 2)]) == ["cat", "dog"]
    assert dead([(0.9, 0), (0.8, 1), (0.001, 0)], classes={"yak": Score(0.4)}) == ["yak"]


def test_slipping_under_your_programs_threshold_is_no_death():
    case = Case(family="any", dumps="dumps")
    metric = BoxMetric(DetectionPipeline(case, (64, 64), DecodedHead(((1, 7, 100),))), case)
    right = {"a": Predictions.of((9, 9), np.array([[0, 0, 5, 5, 0.3, 0], [0, 0, 5, 5, 0.9, 1]]))}
    assert [one.name for one in dead_classes(metric, right, {"a": Predictions((9, 9), b"")}, Scores({}))] == ["class 1"]


def test_the_interval_covers_the_truth_as_often_as_it_says():
    random, weights = np.random.default_rng(1), draw_weights(30)
    samples = random.normal(size=(1000, 30))
    covered = np.mean([abs(one.mean()) <= margin(one @ weights / 30, 30, 0.05) for one in samples])
    assert 0.87 < covered < 0.93
    assert [student(0.95, n) for n in (1, 3, 29)] == pytest.approx([6.314, 2.353, 1.699], rel=0.005)


def test_a_gain_is_not_called_a_negative_drop():
    assert judge(-0.0222, 0.001).summary == "mAP rises by 0.0222, within the limit of 0.01"
    assert "mAP rises by 0.0020 (it may drop by up to 0.03" in judge(-0.002, 0.02).summary


def test_a_class_shows_the_interval_that_decides_and_its_reason():
    for error, decision, words in ((0.03, "fail", "whole interval"), (0.2, "pass", "chance")):
        (cat,) = judge(0, 0, one_class=(0.3, error, 10)).classes
        assert (cat.decision, cat.interval[0] > cat.limit) == (decision, decision == "fail")
        assert words in cat.reason
