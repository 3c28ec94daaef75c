"""Headless Chromium. A test that shows a page also fails on a console error or a network request."""

import os
import shutil

import pytest

from parity import api
from parity.io.results import write_results
from tests.report.samples import failing


@pytest.fixture
def results():
    return failing()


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
