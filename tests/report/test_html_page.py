"""The page, driven in headless Chromium. Every test also fails on a console error or a network request."""

import os
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from parity import api
from parity.compare.stats import measure
from parity.core.accuracy import Accuracy, BaselineComparison, Figure, Step
from parity.core.evidence import Box, ClassMaps, ClassShare, Detection, Photo
from parity.core.repair import Culprit, CurvePoint, FloatLayer, Repair, Study, StudyRow, Verification
from parity.core.results import Agreement, Coverage, Finding, ImageResult, Layer, Results, StageResult, Target
from parity.io.results import write_results
from parity.measure.evidence.layers import layer_detail
from parity.measure.evidence.pictures import jpeg, png

AWKWARD = """</script><img src=x onerror="alert(1)"><!-- 'a' & "b" {{ 7 }} 卷积层"""
SIGNAL = np.random.default_rng(0).normal(size=(1, 4, 6, 6)).astype(np.float32)


def network(count=30):
    stats = measure(SIGNAL, SIGNAL)
    layers = [
        Layer(
            name=f"/block.{n // 10}/conv{n}",
            op="Relu" if n % 3 else "Conv",
            module=f"block.{n // 10}.conv{n}",
            inputs=[f"/block.{(n - 1) // 10}/conv{n - 1}"],
            precision="int8",
            accumulated=replace(stats, rms_error=(n + 1) / 1000),
            isolated=replace(stats, rms_error=(n * 7 % 30 + 1) / 10000),
            limit=0.01,
            impact=0.9 if n == 12 else 0.001,
        )
        for n in range(count)
    ]
    layers[12].detail, layers[12].dump = layer_detail("a", SIGNAL, SIGNAL.clip(-1, 1)), "dumps/a/0012.npz"
    return layers


def photo(seed=0, side=64):
    box = Box(corners=(5, 5, 30, 40), score=0.9, label=0, outline=[[6, 6, 20, 8, 12, 30]])
    other = replace(box, corners=(40, 5, 60, 40), label=1)
    found = [Detection(change="lost", reference=box), Detection(change="new", actual=other)]
    pixels = np.random.default_rng(seed).integers(0, 255, (side, side, 3), np.uint8)
    return Photo(picture=jpeg(pixels), size=(64, 64), detections=found)


def image(name, cost, shown=None):
    return ImageResult(name=name, agreement=Agreement(cost=cost, weight=10, counts={"lost": 1}), photo=shown)


@pytest.fixture
def results():
    def stages(engine):
        return [StageResult(name="preprocess", status="pass"), StageResult(name="engine", status=engine, chained="far")]

    broken = Target(
        name="ort-int8",
        status="fail",
        stages=stages("fail"),
        agreement=Agreement(cost=1, weight=2, counts={"lost": 3}),
        images=[image("mild", 1, photo()), image("bare", 0), image("worst", 5, photo(1))],
        layers=network(),
    )
    healthy = Target(name="ort-fp16", status="pass", emulated=True, stages=stages("pass"), layers=network(20))
    finding = Finding(target="ort-int8", stage="engine", layer="/block.1/conv12", message="it clips", fix="Widen it.")
    return Results(
        verdict="fail",
        stages=["preprocess", "engine"],
        class_names=["cat", "dog"],
        findings=[finding],
        targets=[healthy, broken, Target(name="tensorrt", status="skip", reason="no driver")],
    )


def with_accuracy(results, name="cat"):
    figure = Figure(name="mAP", value=0.4, reference=0.45, drop=0.05, interval=(0.03, 0.07), limit=0.01)
    results.targets[1].accuracy = Accuracy(
        **{"metric": "mAP", "map": 0.4, "reference_map": 0.45, "drop": 0.05, "interval": (0.03, 0.07)},
        **{"confidence": 0.9, "limit": 0.01, "decision": "fail", "summary": "too far", "labelled": True, "images": 3},
        figures=[figure],
        classes=[*(replace(figure, name=f"c{n}") for n in range(20)), replace(figure, name=name, decision="fail")],
        waterfall=[Step(stage="preprocess", value=0.44, drop=0.01), Step(stage="engine", value=0.4, drop=0.04)],
        baseline=BaselineComparison(path=name, status="fail", summary="worse", figures=[figure], changes=[name]),
    )
    return results


def repaired(name="conv"):
    before, after = (Verification(runtime="ORT", images=9, loss=0.1, estimated_drop=drop) for drop in (0.4, 0.004))
    repair = Repair(
        **{"met": True, "summary": "Within the goal.", "precision": "int8", "max_drop": 0.01, "share": 0.9},
        culprits=[Culprit(layer=name, module=None, cause="clipping", message="it clips")],
        float_layers=[FloatLayer(name=name, share=0.1)],
        curve=[
            CurvePoint(label=f"{n} in float", share=1 - n / 10, loss=0.1, drop=0.02 / (1 + 3 * n)) for n in range(3)
        ],
        before=before,
        after=after,
    )
    rows = [StudyRow(calibrator=c, images=8, loss=0.1, drop=0.02, coverage=0.5) for c in ("minmax", "entropy")]
    study = Study(precision="int8", judged_images=9, rows=rows, advice="Use minmax.")
    target = Target(name="ort-int8", status="pass", notes=["few images"])
    return Results(verdict="pass", repair=repair, study=study, targets=[target])


@pytest.fixture(scope="module")
def browser():
    missing = pytest.fail if os.environ.get("PARITY_REQUIRE_DATA") else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("Playwright is not installed")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def show(browser, tmp_path):
    """Save results, draw the page from the file alone, and open it."""
    page, trouble = browser.new_page(viewport={"width": 1100, "height": 700}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("dialog", lambda dialog: (trouble.append("a dialog"), dialog.dismiss()))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))

    def show(results, place=""):
        write_results(results, tmp_path / "results.json")
        page.goto(api.report(tmp_path).as_uri() + place)
        return page

    yield show
    page.close()
    assert trouble == []


def names(page):
    return page.locator(".target:not([hidden]) .layers tbody tr > td:first-child > :first-child")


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
    for key, labels in ("Home", ["lost cat", "new dog 0.90"]), ("End", ["cat 0.90"]):
        page.get_by_role("slider").press(key)
        expect(page.locator(".label:visible")).to_have_text(labels)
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
    expect(page.locator(".lede")).to_contain_text("mAP goes from 0.450 to 0.400")
    page.locator(".matrix a[href='#t1-accuracy']").click()
    expect(page.get_by_text("0.0300 to 0.0700").first).to_be_in_viewport()
    first, second = page.locator(".waterfall .bar").all()
    assert first.get_attribute("x2") == second.get_attribute("x1")
    expect(page.locator("#t1-accuracy").get_by_text("cat", exact=True).first).to_be_visible()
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
