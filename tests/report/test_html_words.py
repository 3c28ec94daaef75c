"""The verdict claims no more than was checked."""

import pytest

from parity.core.results import Agreement, Finding, Results, StageResult, Target
from parity.report.html.words import sentence, verdict
from tests.report.samples import failing, with_accuracy

GATED = with_accuracy(failing()).targets[1].accuracy


def target(name, status="pass", **fields):
    stages = [StageResult(name=stage, status=status) for stage in ("preprocess", "nms")]
    return Target(name=name, status=status, stages=stages, **{"agreement": Agreement()} | fields)


@pytest.mark.parametrize(
    ("targets", "title", "caveat"),
    [
        ([target("a")], "Passes", "a matches the reference. To decide a release, run parity gate on your data set."),
        ([target("a"), target("b", "skip")], "Passes", "Not checked: b."),
        ([target("a"), target("b", emulated=True)], "Passes", "b ran only in emulation."),
        ([target("a", emulated=True)], "Passes in emulation", "a ran only in emulation."),
        ([target("a", agreement=None)], "The layers match", "not the final results."),
        ([target("a", accuracy=GATED), target("b")], "Passes", "run parity gate on your data set."),
        ([target("a", accuracy=GATED), target("b", "skip")], "Fit to ship", "measured on 3 inputs. Not checked: b."),
    ],
)
def test_a_pass_names_what_it_does_not_cover(targets, title, caveat):
    opening = verdict(Results(verdict="pass", targets=targets))
    assert opening.title == title
    assert opening.text.endswith(caveat)


def test_a_pass_of_some_stages_says_which():
    opening = verdict(Results(verdict="pass", stages=["preprocess", "engine", "nms"], targets=[target("a")]))
    assert "Only the preprocess and nms stages were checked." in opening.text


def test_a_failure_names_its_targets_its_harm_and_its_stages():
    harm = Agreement(cost=1, weight=4, counts={"kept": 3, "lost": 1})
    findings = [Finding(target="c", stage=stage, message="") for stage in ("preprocess", "nms")]
    targets = [target("a"), target("b", "fail"), target("c", "fail", agreement=harm)]
    opening = verdict(Results(verdict="fail", targets=targets, findings=findings))
    assert opening.title == "Do not ship b and c"
    assert opening.text == (
        "With c, the results change: 3 kept, 1 lost. The faults are in the preprocess and nms stages."
    )


def test_a_sentence_keeps_the_case_of_names():
    texts = "it clips", "mAP drops.", "model.22 is wrong", ""
    assert list(map(sentence, texts)) == ["It clips.", "mAP drops.", "model.22 is wrong.", ""]
