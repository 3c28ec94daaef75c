"""The page, driven in headless Chromium."""

import numpy as np
from msgspec.structs import replace

from parity.compare.stats import measure
from parity.core.evidence import ClassMaps, ClassShare
from parity.core.results import Coverage, Results
from parity.measure.evidence.layers import layer_detail
from parity.measure.evidence.pictures import png
from tests.report.samples import SIGNAL, image, names, network, photo, repaired, with_accuracy

AWKWARD = """</script><img src=x onerror="alert(1)"><!-- 'a' & "b" {{ 7 }} 卷积层"""


def test_it_opens_on_the_verdict_the_fix_and_the_culprit(show, results, expect):
    page = show(results)
    expect(page.locator("h1")).to_have_text("Do not ship ort-int8")
    expect(page.get_by_text("Fix: Widen it.")).to_be_in_viewport()
    expect(page.locator("#t0")).to_be_hidden()
    expect(page.locator("#t1 .along text.fail")).to_have_text("/block.1/conv12")
    expect(page.locator("#t1 .along .plot")).to_have_count(3)
    titles = ["Values", "Error by channel", "Error by place", "Worst elements"]
    expect(page.locator("#t1 .layer figcaption b")).to_have_text(titles)
    expect(page.locator("#t1 .layer")).to_contain_text("dumps/a/0012.npz")


def test_cells_look_different_and_lead_to_their_evidence(show, results, expect):
    page = show(results)
    look = "cell => { const s = getComputedStyle(cell); return s.background + s.borderStyle }"
    kinds = ".pass:not(.emulated)", ".emulated", ".skip", ".fail"
    assert len({page.locator(f".cell{kind}").first.evaluate(look) for kind in kinds}) == 4
    page.locator(".cell.emulated").click()
    expect(page.locator("#t0-stage-1")).to_have_attribute("open", "")
    expect(page.locator("#t0-stage-1")).to_be_in_viewport()
    expect(page.locator("#t1")).to_be_hidden()
    page.locator(".findings a").click()
    expect(page.locator("#t1 .layer h3")).to_be_in_viewport()
    page.go_back()
    expect(page.locator("#t0")).to_be_visible()


def test_layers_sort_filter_and_group(show, results, expect):
    page = show(results)
    expect(names(page).first).to_have_text("/block.1/conv12")
    for first in ("/block.2/conv29", "/block.0/conv0"):
        page.get_by_role("button", name="Accumulated").click()
        expect(names(page).first).to_have_text(first)
    page.get_by_role("button", name="Show 20 more").click()
    expect(names(page)).to_have_count(30)
    page.get_by_role("searchbox").fill("BLOCK.2 relu")
    expect(names(page)).to_have_text([f"/block.2/conv{n}" for n in range(20, 30) if n % 3])
    page.get_by_role("searchbox").fill("")
    page.get_by_role("checkbox").check()
    expect(names(page)).to_have_text(["block.0", "block.1", "block.2"])
    expect(page.locator(".group").nth(1)).to_contain_text("90.9%")
    page.get_by_role("button", name="block.1").click()
    expect(names(page)).to_have_count(13)


def test_a_layer_opens_from_its_address_a_neighbour_the_table_the_chart_and_the_keyboard(show, results, expect):
    page = show(results, "#t1-layer-5")
    title = page.locator("#t1 .layer h3 code")
    expect(title).to_have_text("/block.0/conv5")
    page.locator("#t1 .layer dd a").first.click()
    expect(title).to_have_text("/block.0/conv4")
    names(page).first.press("Enter")
    expect(title).to_have_text("/block.1/conv12")
    page.locator("#t1 .along").click(position={"x": 55, "y": 60})
    expect(title).to_have_text("/block.0/conv0")
    page.keyboard.press("ArrowRight")
    expect(title).to_have_text("/block.0/conv1")


def test_the_worst_image_comes_first_and_the_slider_shows_either_side(show, results, expect):
    page = show(results)
    expect(page.locator(".viewer h3")).to_have_text("worst")
    seen = []
    page.locator(".photo").scroll_into_view_if_needed()
    for key, labels in ("End", ["lost cat", "new dog 0.90"]), ("Home", ["cat 0.90"]):
        page.get_by_role("slider").press(key)
        expect(page.locator(".label:visible")).to_have_text(labels)
        expect(page.locator(".title:visible")).to_have_text("Target" if key == "End" else "Reference")
        corner = page.locator(".frame").bounding_box()
        # Only the target has a box whose right edge crosses this patch.
        patch = {"x": corner["x"] + 0.9 * corner["width"], "y": corner["y"] + 200, "width": 30, "height": 30}
        seen.append(page.screenshot(clip=patch))
    assert seen[0] != seen[1]
    page.locator(".frame").click(position={"x": 112, "y": 50})
    expect(page.get_by_role("slider")).to_have_value("25")
    page.get_by_role("button", name="mild").click()
    expect(page.locator(".viewer h3")).to_have_text("mild")


def test_class_maps_and_predictions_are_drawn(show, results, expect):
    clear, classes = png(np.zeros((4, 4, 4), np.uint8)), [ClassShare(label=1, reference=0.75, actual=0.25)]
    maps = ClassMaps(reference=clear, actual=clear, changed=clear, colours={1: "#56b4e9"})
    mild, _, worst = results.targets[1].images
    worst.photo = replace(worst.photo, detections=[], classes=classes, maps=maps)
    mild.photo = replace(mild.photo, detections=[], classes=classes)
    page = show(results)
    for overlay in range(3):
        expect(page.locator(".side img").nth(overlay)).to_have_js_property("naturalWidth", 4)
    page.get_by_role("button", name="mild").click()
    expect(page.locator(".viewer td")).to_have_text(["dog", "75.0%", "25.0%"])
    expect(page.get_by_role("slider")).to_have_count(0)


def test_a_failed_gate_shows_its_interval_waterfall_and_failed_class(show, results, expect):
    page = show(with_accuracy(results))
    expect(page.locator(".lede")).to_contain_text("mAP drops by 0.0500 (90% interval 0.0300 to 0.0700; limit 0.01)")
    page.locator(".matrix a[href='#t1-accuracy']").click()
    expect(page.locator("#t1-accuracy").get_by_text("0.0300 to 0.0700").first).to_be_in_viewport()
    first, second = page.locator(".waterfall .bar").all()
    assert first.get_attribute("x2") == second.get_attribute("x1")
    expect(page.get_by_text("failed among them: cat")).to_be_visible()
    expect(page.get_by_text("c19", exact=True)).to_be_hidden()


def test_a_repair_shows_its_curve_calibrators_and_caveats(show, expect):
    page = show(repaired())
    expect(page.locator("header")).to_contain_text("Few images.")
    expect(page.locator(".plot text.strong")).to_have_text("chosen: 1 in float")
    expect(page.locator("#study .bar")).to_have_count(2)
    expect(page.locator("h2")).to_have_text(
        ["What was wrong", "What was changed", "Accuracy against INT8 share", "Calibrators"]
    )


def test_awkward_names_stay_text_and_fit_a_phone(show, results, expect):
    target, finding = with_accuracy(results, AWKWARD).targets[1], results.findings[0]
    layer = target.layers[12]
    layer.name = layer.module = layer.dump = layer.fused = finding.layer = finding.message = finding.fix = AWKWARD
    target.name = finding.target = target.images[2].name = target.stages[1].summary = AWKWARD
    results.headline = results.case = results.class_names[0] = results.provenance.command = AWKWARD
    target.coverage = Coverage(tensors=31, compared=30, unmatched=[AWKWARD])
    page = show(results)
    page.set_viewport_size({"width": 400, "height": 700})
    for place in "h1", ".findings code", ".layer h3", ".layers tbody a", ".viewer h3", ".viewer td:nth-child(2)", "pre":
        expect(page.locator(place).first).to_contain_text(AWKWARD)
    assert page.locator("img[src=x]").count() == 0
    page.wait_for_timeout(100)  # The plots are redrawn in the next frame.
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    expect(show(repaired(AWKWARD)).locator(".findings code")).to_have_text(AWKWARD)


def test_it_follows_the_dark_scheme_and_forbids_the_network(show, results):
    page, paper = show(results), "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(paper)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(paper) != light
    policy = page.locator("meta[http-equiv=Content-Security-Policy]").get_attribute("content")
    assert policy.startswith("default-src 'none'; img-src data:;")
    assert "script-src 'sha256-" in policy


def test_a_huge_run_stays_small_and_says_what_it_left_out(show, results, expect, tmp_path):
    layers = network(5000)
    for number in range(8):
        images = [image(f"{n}", n / 1000, photo(10 * number + n % 10, 400) if n > 4989 else None) for n in range(5000)]
        results.targets.append(replace(results.targets[1], name=f"large{number}", layers=layers, images=images))
    page = show(results, "#t10")
    assert (tmp_path / "index.html").stat().st_size < 10e6
    expect(page.locator("#t10")).to_contain_text("most suspect of 5,000 layers")
    expect(page.locator("#t10")).to_contain_text("200 of the 5,000 images")
    expect(page.locator("#t10 .viewer h3")).to_have_text("4999")
    expect(names(page).first).to_have_text("/block.1/conv12")


def test_a_run_with_no_result_has_no_empty_section(show, expect):
    page = show(Results(verdict="error", reason="the run did not finish"))
    expect(page.locator("h1")).to_have_text("No verdict")
    assert page.locator("main").inner_text() == ""


def test_layers_with_no_finite_value_or_no_error_are_drawn(show, results, expect):
    broken = np.full_like(SIGNAL, np.nan)
    layers = results.targets[1].layers
    layers[12].accumulated = layers[12].isolated = measure(SIGNAL, broken)
    layers[12].detail, layers[13].detail = layer_detail("a", SIGNAL, broken), layer_detail("a", 0 * SIGNAL, 0 * SIGNAL)
    page = show(results)
    expect(page.locator(".layer")).to_contain_text("144 values NaN or infinite")
    expect(page.locator(".layer .plot svg")).to_have_count(2)
    page.locator(".layer dd a").last.click()
    expect(page.locator(".layer")).to_contain_text("identical on this image")
    expect(page.locator(".layer .plot svg")).to_have_count(1)
