"""The drop without labels, its interval, and how many views it takes."""

from pathlib import Path

import numpy as np
import pytest

from parity.accuracy.estimate import Estimator, estimate_drop
from parity.accuracy.expected_top1 import expected_loss, loss_from_changes
from parity.compare import expected_ap
from parity.core.results import Drop
from parity.core.tensors import Sample
from parity.graph.session import Session
from parity.io.views import view
from parity.models.job import Job
from parity.models.reference import Reference
from parity.verdict.drop import RUN_LIMIT, judge_drop, views_wanted


def estimated(reference, graph, views):
    estimator, session = Estimator(reference), Session(graph)

    def terms(sample):
        feeds = reference.feeds(sample)
        sides = reference.float_session.run(reference.graph_feeds(feeds)), session.run(reference.graph_feeds(feeds))
        return estimator.drop_terms(sample, *({"preprocess": feeds, "engine": outputs} for outputs in sides))

    return estimate_drop(estimator.metric, [[terms(view(one, i)) for i in range(views)] for one in reference.samples])


@pytest.mark.parametrize(
    ("model", "calibrator", "measured", "decision"),
    [
        ("yolov8", "minmax", 0.0079, "pass"),
        ("yolov8", "entropy", 0.0476, "fail"),
        ("unet", "entropy", 0.0041, "pass"),
        ("classifier", "minmax", 0.001, "pass"),
    ],
)
def test_eight_scenes_give_the_drop_that_hundreds_of_labelled_ones_show(model, calibrator, measured, decision):
    """`measured` is from `benchmarks.verdicts`."""
    reference = Reference(Job.of(model))
    drop = estimated(reference, reference.converted("int8", calibrator), 4)
    assert drop.low < measured < drop.high < 2 * measured + 0.015
    assert (judge_drop(drop, RUN_LIMIT), drop.inputs, drop.views) == (decision, 8, 32)


def test_a_float_export_needs_no_further_views():
    reference = Reference(Job.of("yolov8", limit=1))
    drop = estimated(reference, reference.converted("fp16"), 1)
    assert drop.high < 0.005
    assert views_wanted(drop, RUN_LIMIT) == 1


@pytest.mark.parametrize(
    ("value", "low", "high", "inputs", "views", "wanted", "decision"),
    [
        (0.004, -0.002, 0.011, 8, 8, 8, "pass"),
        (0.012, 0.001, 0.025, 8, 8, 16, "pass"),
        (0.012, 0.001, 0.025, 8, 16, 16, "pass"),
        (0.019, 0.005, 0.035, 2, 16, 16, "pass"),
        (0.022, 0.008, 0.04, 4, 4, 8, "undecided"),
        (0.022, 0.008, 0.04, 8, 64, 64, "fail"),
        (0.06, 0.005, 0.13, 8, 16, 32, "undecided"),
        (0.08, 0.04, 0.13, 8, 8, 8, "fail"),
    ],
)
def test_views_are_added_while_they_could_change_the_answer(value, low, high, inputs, views, wanted, decision):
    drop = Drop(metric="mAP50-95", value=value, low=low, high=high, inputs=inputs, views=views)
    assert (views_wanted(drop, RUN_LIMIT), judge_drop(drop, RUN_LIMIT)) == (wanted, decision)


def test_a_classifiers_lead_that_wears_away_counts_before_its_class_changes():
    def rows(lead):
        best = 1 / (1 + np.exp(-abs(lead)))
        return np.array([[lead < 0, best], [lead >= 0, 1 - best]])

    losses = [expected_loss(rows(6), rows(lead)) for lead in (6, 5.5, 2, -2, -10)]
    assert losses == sorted(losses)
    assert losses[0] == 0 < losses[1] < 0.001 < 0.01 < losses[2] < 0.5 < losses[4]
    assert expected_loss(rows(6), rows(6)[:1]) == pytest.approx(0, abs=1e-6)
    assert expected_loss(rows(6), np.array([[0, 1.0], [1, 0.0]])) == pytest.approx(0, abs=1e-6)
    assert expected_loss(rows(6), np.empty((0, 2))) > 0.99


def test_many_changed_classes_count_even_where_the_model_was_unsure():
    unsure = np.array([[0, 0.2], [1, 0.15]])
    assert expected_loss(unsure, np.array([[1, 0.2], [0, 0.15]])) < 0.005
    assert loss_from_changes(1, 8) == 0 < loss_from_changes(6, 64) < 0.01 < RUN_LIMIT < loss_from_changes(20, 64)


def test_a_box_that_slips_under_a_programs_threshold_costs_far_less_than_a_lost_one():
    boxes = np.array([[i * 200, 0, i * 200 + 100, 100, score, 0] for i, score in enumerate((0.9, 0.6, 0.4, 0.3))])
    slipped, lost = (
        expected_ap.expected_drop(expected_ap.drop_terms(boxes, rest, 0.25)) for rest in (boxes[:2], boxes[2:])
    )
    assert slipped < 0.001 < 0.2 < lost


@pytest.mark.parametrize("size", [(1, 1), (30, 500)])
def test_views_differ_and_are_the_same_every_time(size):
    sample = Sample("a", Path(), np.random.default_rng(0).integers(255, size=(*size, 3), dtype=np.uint8))
    first, again = ([view(sample, index).image.tobytes() for index in range(8)] for _ in range(2))
    assert first == again
    assert len(set(first)) == (1 if size == (1, 1) else 8)
