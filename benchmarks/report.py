"""The page's size, and its times to write and to open: `python -m benchmarks.report RESULTS`.

RESULTS is the folder of a run, such as that of

    parity run --weights yolov8n.pt --images coco128/images --backend onnxruntime --precision fp32,fp16,int8

It is measured as it is, then with each target's images and layers repeated up to 5,000. Opening is from the start of
navigation to the frame in which the plots are drawn, in headless Chromium. Each time is the best of three.
"""

import shutil
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from parity import api
from parity.io.results import write_results

MANY = 5000
DRAWN = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() => done(performance.now()))))"


def repeated(results, part, evidence):
    """A run saves evidence for a fixed number of images and layers, so the copies have none."""

    def more(items):
        copies = islice(cycle(items), max(MANY - len(items), 0))
        return items + [replace(item, name=f"{item.name}_{n}", **{evidence: None}) for n, item in enumerate(copies)]

    return replace(results, targets=[replace(t, **{part: more(getattr(t, part))}) for t in results.targets])


def measure(title, results, browser, folder):
    write_results(results, folder / "results.json")
    written, opened, busy = [], [], []
    for _ in range(3):
        start = time.perf_counter()
        path = api.report(folder)
        written.append(time.perf_counter() - start)
        page = browser.new_page()
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable")
        page.goto(path.as_uri())
        opened.append(page.evaluate(DRAWN) / 1000)
        busy += [m["value"] for m in tools.send("Performance.getMetrics")["metrics"] if m["name"] == "ProcessTime"]
        page.close()
    writing = f"written in {min(written):.2f} s (at first {written[0]:.2f})"
    opening = f"opens in {min(opened):.2f} s ({min(busy):.2f} s of the renderer's CPU)"
    print(f"{title}: {path.stat().st_size / 1e6:.2f} MB, {writing}, {opening}")


def main():
    results = api.load_results(sys.argv[1])
    print(results.headline)
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        measure(f"{len(results.targets)} targets", results, browser, Path(folder))
        measure(f"{MANY:,} images each", repeated(results, "images", "photo"), browser, Path(folder))
        measure(f"{MANY:,} layers each", repeated(results, "layers", "detail"), browser, Path(folder))


if __name__ == "__main__":
    main()
