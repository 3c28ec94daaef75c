"""A reader finds on the page what a finding, a mark or a control promises."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import TensorProto

from parity.core.case import PreprocessSettings
from parity.core.evidence import Box, Detection
from parity.core.results import Coverage, Finding
from parity.graph.quantisers import Quantiser
from parity.measure.evidence.inputs import input_pair
from parity.measure.evidence.layers import layer_detail
from tests.report.samples import names, network, repaired, undecided, with_accuracy, with_drops


def test_classes_are_in_the_order_of_their_drops_with_each_marks_reason(show, results, expect):
    accuracy = with_accuracy(results).targets[1].accuracy
    figure = replace(accuracy.figures[0], limit=0.1)
    accuracy.classes = [
        replace(figure, name="dead", drop=0, decision="fail", reason="it is never found"),
        replace(figure, name="rare", drop=0.3, reason="it is in too few images"),
        replace(figure, name="fine", drop=0.05, decision="pass", reason="within the limit"),
    ]
    rows = show(results).locator("h3:text('Classes by drop') + p + table td:first-child")
    expect(rows).to_have_text(["rare", "It is in too few images.", "fine", "dead", "It is never found."])


def test_the_address_follows_the_view(show, results, expect):
    page = show(results)
    page.locator("#t1 .along").click(position={"x": 55, "y": 60})
    page.keyboard.press("ArrowRight")
    assert page.url.endswith("#t1-layer-1")
    page.go_back()
    expect(page.locator("#t1 .layer h3 code")).to_have_text("/block.1/conv12")
    page.locator(".tabs a").first.click()
    expect(page.locator("#t0")).to_be_visible()
    page.go_back()
    expect(page.locator("#t1")).to_be_visible()


def test_a_phone_shows_every_tab_and_each_drop_with_its_interval_and_limit(show, results, expect):
    results = with_drops(with_accuracy(results))
    results.targets[2:] = [replace(results.targets[0], name=f"onnxruntime-fp{bits}") for bits in range(4)]
    page = show(results)
    page.set_viewport_size({"width": 400, "height": 2500})
    for place in ".tabs a", ".matrix td:is(.drop, .interval, .limit)", "#t1-accuracy th.range >> nth=0", ".deployed":
        assert page.locator(place).count()
        for element in page.locator(place).all():
            expect(element).to_be_in_viewport(ratio=0.9)


def test_a_finding_leads_to_its_layers(show, results, expect):
    layers = [layer.name for layer in results.targets[1].layers[:15]]
    group = Finding(target="ort-int8", stage="engine", message="they clip", evidence={"layers": [*layers, "/unread"]})
    evidence = {"tensor": "joined", "values": [0, 9.5], "scale": 0.5}
    results.findings += [group, replace(group, layer="/unread", evidence=evidence)]
    page = show(results)
    _, several, unread = page.locator(".findings > li").all()
    several.locator(".place a").click()
    expect(names(page)).to_have_count(15)
    page.get_by_role("button", name="Show all layers").click()
    expect(page.locator("#t1 output")).to_have_text("30 layers, most suspect first")
    several.get_by_text("The 16 layers").click()
    several.get_by_role("link", name=layers[3]).click()
    expect(page.locator("#t1 .layer h3 code")).to_have_text(layers[3])
    expect(unread.get_by_role("link")).to_have_count(0)
    expect(unread).to_contain_text("Its tensor is joined, with values from 0 to 9.5, and a scale of 0.5.")


def test_a_shared_scale_shows_the_channels_that_it_ruins(show, results, expect):
    wanted = np.random.default_rng(0).random((1, 12, 50), np.float32) * np.float32([[300]] * 4 + [[0.8]] * 8)
    got = (wanted / 2).round() * 2
    got[:, :4] += 9
    quantiser = Quantiser("codes", None, (), TensorProto.UINT8, np.float32([2]), np.float32([0]), None, True)
    detail = results.targets[1].layers[12].detail = layer_detail("a", wanted, got, quantiser)
    assert all(element.index[1] >= 4 and element.actual == 0 for element in detail.worst)
    panel = show(results).locator("#t1 .layer")
    expect(panel).to_contain_text("8 of its 12 channels are smaller than one step")
    expect(panel.locator("figcaption b").first).to_have_text("Size by channel")


def test_modules_sort_by_number_and_a_row_keeps_the_focus(show, results, expect):
    results.targets[1].layers = network(120)
    results.targets[1].coverage = Coverage(tensors=129, compared=120, unmatched=list("abcdefgh"))
    page = show(results)
    expect(page.get_by_text("9 of 129 tensors could not be compared: they come from 8 nodes")).to_be_visible()
    names(page).nth(1).press("Enter")
    expect(names(page).nth(1)).to_be_focused()
    page.get_by_role("button", name="Module").click()
    page.get_by_role("checkbox").check()
    expect(names(page)).to_have_text([f"block.{n}" for n in range(10)])


def test_labels_do_not_cover_each_other_and_a_row_picks_out_its_box(show, results, expect):
    results.class_names[0] = "a very long name of a class"
    boxes = [Box(corners=(x, y, x + 9, y + 9), score=0.9, label=0) for x in (2, 15, 40) for y in (10, 11, 30)]
    results.targets[1].images[2].photo.detections = [Detection(change="lost", reference=box) for box in boxes]
    page = show(results)
    page.get_by_role("slider").press("ArrowLeft")
    shown = [label.bounding_box() for label in page.locator(".label:visible").all()]
    assert 2 <= len(shown) < len(boxes)
    for a, b in itertools.permutations(shown, 2):
        assert not (a["x"] <= b["x"] < a["x"] + a["width"] and abs(a["y"] - b["y"]) < a["height"])
    page.locator(".viewer tr").last.focus()
    expect(page.locator(".picked rect")).to_have_attribute("x", "40")


def test_key_points_and_oriented_boxes_are_drawn(show, results, expect):
    points = [(10, 10, 1), (20, 20, 0.9), (30, 30, 0.1)]
    box = Box(corners=(10, 10, 30, 20), score=0.9, label=0, angle=np.pi / 2, keypoints=points)
    photo = results.targets[1].images[2].photo
    photo.detections, photo.skeleton = [Detection(change="kept", reference=box, actual=box, oks=0.97)], [(0, 1), (1, 2)]
    page = show(results)
    expect(page.locator(".side.actual rect")).to_have_attribute("transform", "rotate(90 20 15)")
    expect(page.locator(".side.actual .limbs")).to_have_attribute("d", "M10 10L20 20")
    expect(page.locator(".viewer td").last).to_have_text("0.97")


def test_a_repair_says_which_file_to_deploy_and_how_fast_it_is(show, expect):
    results = repaired()
    results.repair.files = {"repaired.onnx": "the model", "keep_float.json": "its layers"}
    repair = results.repair
    repair.after.latency_ms, repair.float_latency_ms, repair.build_command = 7.25, 12, "trtexec --stronglyTyped"
    repair.curve = [replace(trial, latency_ms=6 + n, chosen=n == 2) for n, trial in enumerate(repair.curve)]
    page = show(results)
    expect(page.locator(".lede")).to_have_text("Within the goal. Deploy repaired.onnx.")
    expect(page.locator("#repair .bars tr").last).to_contain_text("7.25")
    expect(page.locator("#repair pre")).to_have_text("trtexec --stronglyTyped")
    expect(page.locator(".plot text")).to_contain_text(["12 ms", "float", "chosen: 2 in float"])


@pytest.mark.parametrize("gated", [False, True])
def test_an_undecided_target_is_marked_so(show, expect, results, gated):
    unsure = undecided()
    if gated:
        target = unsure.targets[0]
        target.undecided, target.stages[0].name, unsure.stages = False, "accuracy", ["accuracy"]
        target.accuracy = replace(with_accuracy(results).targets[1].accuracy, decision="undecided")
    page = show(unsure)
    expect(page.locator("h1")).to_have_text("Undecided: too few inputs")
    expect(page.locator(".matrix .cell")).to_have_text("undecided")
    expect(page.locator("h3:text('Against the baseline')")).to_have_count(int(gated))


def test_a_failed_preprocess_opens_on_both_inputs(show, results, expect):
    stage = results.targets[1].stages[0]
    right = np.zeros((1, 3, 8, 8), np.float32)
    stage.status, stage.inputs = "fail", [input_pair(PreprocessSettings(), "a", "", right, right + 0.5)]
    for picture in (pictures := show(results).locator("#t1 .inputs img")).all():
        expect(picture).to_be_visible()
    expect(pictures).to_have_count(3)
