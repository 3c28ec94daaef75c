"""Every view leads a target with its drop, interval and limit."""

import io
from xml.etree.ElementTree import fromstring

import pytest
from rich.console import Console

from parity.core.results import Drop
from parity.report.drops import drop_text
from parity.report.gate import junit
from parity.report.html.page import report_page
from parity.report.markdown import markdown
from parity.report.statuses import run_status
from parity.report.terminal import show_results
from tests.report.samples import undecided, with_accuracy, with_drops


def terminal(results):
    for target in results.targets:
        target.device = "cpu"
    show_results(console := Console(file=io.StringIO(), width=80), results)
    return console.file.getvalue()


def page(results):
    return report_page(results).partition("<body>")[2].partition("<script")[0]


VIEWS = [terminal, page, markdown, lambda results: junit(results).decode()]


@pytest.mark.parametrize("view", VIEWS)
def test_the_drop_comes_before_the_findings(view, results):
    results.findings[0].inferred, results.findings[0].evidence = True, {"explained": 0.83}
    before, _, _ = (text := view(with_drops(results))).partition("t clips")
    for part in "0.0490", "0.0440 to 0.0890", "0.02", "estimated", "12.3", "model.onnx":
        assert part in before
    assert "inferred from the outputs, explains 83% of their error" in text
    assert "loss" not in text


@pytest.mark.parametrize("view", VIEWS)
def test_results_that_were_saved_without_a_drop_still_draw(view, results):
    assert "t clips" in view(results)
    assert "0.0300 to 0.0700" in view(with_accuracy(results)).partition("t clips")[0]


def test_a_gain_is_no_negative_drop(results):
    results.targets[0].drop = Drop(metric="top-1", value=-0.0222, low=-0.03, high=-0.00001, measured=True, inputs=1)
    text = "top-1 rises by 0.0222 (90% interval of the drop -0.0300 to 0.0000), measured on 1 input"
    assert drop_text(results.targets[0], "input") == text


def test_an_undecided_run_says_so_and_is_no_pass():
    results = undecided()
    assert terminal(results).splitlines()[-1].startswith("UNDECIDED")
    assert "Undecided: too few inputs" in page(results)
    assert "image" not in terminal(results)
    assert fromstring(junit(results))[0].get("errors") == "1"
    results.targets[0].undecided = False
    assert run_status(results) == "error"


@pytest.mark.parametrize("view", [terminal, page])
def test_a_model_of_tensors_says_how_its_outputs_differ(view, results):
    results.stages, results.targets[1].stages[1].summary = ["engine"], "3 of 8 labels change"
    before = view(with_drops(results)).partition("t clips")[0]
    assert "ort-int8: 3 of 8 labels change" in before
    assert "changed most: worst, mild" in before
