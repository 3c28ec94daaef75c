"""The one function that writes a status, and the rules for a network's outputs."""

import re
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.compare.stats import measure
from parity.core.results import Drop, Finding, Results, Target
from parity.measure.dead import constant_run
from parity.verdict.decide import conclude, decide
from parity.verdict.evidence import Evidence, StageEvidence
from parity.verdict.outputs import is_dead, judge_outputs
from parity.verdict.policy import Policy


def decided(stage=None, policy=Policy(), drop=None, precision="fp32", **evidence):  # noqa: B008
    drop = drop and Drop(metric="mAP50-95", value=drop[1], low=drop[0], high=drop[2], limit=0.02, inputs=4, views=4)
    target = Target(name="t", status="pass", precision=precision, drop=drop)
    return decide(Evidence(target=target, stages=[StageEvidence(name="engine", **stage or {})], **evidence), policy)


@pytest.mark.parametrize(
    ("given", "status"),
    [
        ({}, "pass"),
        ({"drop": (0.0, 0.01, 0.015)}, "pass"),
        ({"drop": (0.04, 0.05, 0.06)}, "fail"),
        ({"stage": {"problem": "too far"}}, "fail"),
        ({"findings": [Finding(target="t", stage="engine", message="a wrong layer")]}, "fail"),
        ({"findings": [Finding(target="t", stage="nms", message="of a stage that has no evidence")]}, "fail"),
        ({"stage": {"empty": True}}, "error"),
        ({"stage": {"checked": False}}, "error"),
        ({"obstacles": ["an image has no dump"]}, "error"),
        ({"obstacles": ["an image has no dump"], "stage": {"problem": "too far"}}, "fail"),
        ({"unsupported": "no GPU"}, "skip"),
        ({"policy": Policy(real_inputs=False)}, "pass"),
        ({"policy": Policy(real_inputs=False), "precision": "int8", "drop": (0.0, 0.0, 0.0)}, "error"),
    ],
)
def test_the_status(given, status):
    target = decided(**given)
    assert target.status == status
    assert conclude(Results(verdict="pass", targets=[target])).verdict == status.replace("skip", "error")


@pytest.mark.parametrize(
    ("precision", "high", "status"), [("int8", 0.4, "error"), ("int8", 0.03, "pass"), ("fp16", 0.4, "pass")]
)
def test_no_flips_among_few_choices_do_not_pass_a_quantised_model(precision, high, status):
    drop = Drop(metric="labels", value=0, low=0, high=high, counted=True, limit=0.02)
    evidence = Evidence(target=Target(name="t", status="error", precision=precision, drop=drop))
    evidence.stages = [StageEvidence(name="engine")]
    assert decide(evidence, Policy()).status == status


def test_a_drop_that_may_lie_on_either_side_is_undecided():
    target = decided(drop=(0.0, 0.03, 0.06))
    assert (target.status, target.undecided) == ("error", True)
    assert "4 inputs cannot decide it" in target.reason
    assert not decided(obstacles=["it crashed"]).undecided


def test_nothing_else_writes_a_status():
    package = Path(parity.__file__).parent
    writers = [
        file for file in package.rglob("*.py") if re.search(r"\.(status|verdict)(, [\w.]+)* = ", file.read_text())
    ]
    assert {file.name for file in writers} == {"decide.py", "diff.py"}  # `parity diff` has no targets or stages.


def error(size):
    signal = np.ones(100, np.float32)
    return {"scores": measure(signal, signal + np.float32(size))}


def test_only_an_input_that_is_beyond_the_limits_is_emulated():
    errors, emulated = {"a": error(1e-4), "b": error(0.02), "c": error(0.01)}, []
    assert not judge_outputs(errors, "fp16", lambda name: emulated.append(name) or error(0.01)).problem
    assert emulated == ["b"]
    assert judge_outputs(errors, "fp16", lambda name: error(0.001)).input == "b"


def test_one_lucky_emulation_fails_nothing():
    errors, sound = {"a": error(0.004), "b": error(0.015)}, {"a": error(0.005), "b": error(0.002)}
    assert not judge_outputs(errors, "fp16", sound.get).problem


def test_one_input_that_is_off_is_not_averaged_away():
    errors = {str(index): error(0) for index in range(1000)} | {"odd": error(0.002)}
    assert judge_outputs(errors, "fp32", None).input == "odd"


@pytest.mark.parametrize("step", [0, 1 / 255])
@pytest.mark.parametrize("dead", [None, np.s_[..., :600], np.s_[..., -50:], np.s_[:, 3]])
def test_a_dead_stretch_is_told_from_scores_that_round_to_zero(step, dead):
    generator = np.random.default_rng(0)
    logits = generator.normal(-9, 2.5, (1, 20, 1000))
    logits[..., 300:450] -= 6  # Nothing is there, as in the padding.
    expected, actual = (1 / (1 + np.exp(-x)) for x in (logits, logits + generator.normal(0, 0.3, logits.shape)))
    expected[..., -20::2], actual[..., -20::2] = 0.5, 0.5
    actual = np.rint(actual / step) * step if step else actual
    if dead:
        actual[dead] = 0
    run = constant_run(expected, actual)
    assert bool(run and is_dead(run)) == bool(dead)
