"""Never a false pass, and nothing lost."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from parity import api
from parity.commands.session import Run
from parity.commands.target import Checker, Request
from parity.core import cache
from parity.core.errors import InputError
from parity.models.job import Job
from parity.models.reference import Reference
from parity.report.publish import publishing
from tests.edits import change_weights, convolutions, saved

QUICK = {"backend": "onnxruntime", "precision": "fp32", "limit": 1}


def test_images_with_no_detections_are_no_pass(tmp_path):
    cv2.imwrite(str(tmp_path / "grey.png"), np.full((64, 64, 3), 114, np.uint8))
    results = api.run(images=tmp_path / "grey.png", out=tmp_path / "out", **QUICK)
    assert results.exit_status == 2
    assert "no detections on either side" in results.reason


def test_a_run_in_which_everything_is_skipped_is_no_pass(tmp_path):
    run = Run(Job.of(out=tmp_path, limit=1))
    plan = run.plans[0].__class__("absent", "absent", stages=("engine",), unavailable="not installed")
    results = run.finish(run.describe(), [run.check(plan)])
    assert (results.targets[0].status, results.verdict) == ("skip", "error")


def test_out_never_replaces_or_removes_other_files(tmp_path):
    api.run(out=tmp_path, **QUICK)
    dump = next(tmp_path.glob("dumps/reference/*/nms.npy"))
    mine = dump.with_name("mine.npy")
    mine.write_text("mine")
    api.layers(out=tmp_path, isolate=False, **QUICK)
    assert not dump.exists()
    dump.write_text("mine too")
    with pytest.raises(InputError, match="Parity did not write it"):
        api.run(out=tmp_path, **QUICK)
    assert (mine.read_text(), dump.read_text()) == ("mine", "mine too")


def test_a_foreign_results_file_is_refused(tmp_path):
    (tmp_path / "results.json").write_text("{}")
    with pytest.raises(InputError, match=r"results\.json exists"):
        api.run(out=tmp_path, **QUICK)
    assert (tmp_path / "results.json").read_text() == "{}"


def test_an_interrupted_run_does_not_leave_the_last_pass(tmp_path):
    assert api.run(out=tmp_path, **QUICK).verdict == "pass"
    with pytest.raises(KeyboardInterrupt), publishing(tmp_path, "yolov8"):
        raise KeyboardInterrupt
    assert api.load_results(tmp_path).verdict == "error"
    assert not (tmp_path / "index.html").exists()


def test_two_runs_cannot_share_an_out_folder(tmp_path):
    with publishing(tmp_path, "yolov8"), pytest.raises(InputError, match="another run"):
        api.run(out=tmp_path, **QUICK)


def crash_at_fp16(reference, plan, out):
    if plan.precision == "fp16":
        os.kill(os.getpid(), signal.SIGKILL)
    return Checker(reference).check(plan, Request())


def test_a_crash_takes_down_only_its_own_target(tmp_path):
    job = Job.of(out=tmp_path, **QUICK | {"precision": "fp16,fp32"})
    results = Run(job, crash_at_fp16, guarded=True).everything()
    assert [target.status for target in results.targets] == ["error", "pass"]
    assert results.exit_status == 2
    assert "crashed (SIGKILL)" in results.reason


def test_the_cache_follows_the_content_of_weights_and_images(tmp_path):
    bundled = Reference(Job.of(limit=2))
    model, image = bundled.graph.model, tmp_path / "image.jpg"

    def outputs(model, sample, **options):
        shutil.copy(sample.path, image)
        reference = Reference(Job.of(weights=saved(model, tmp_path), images=image, **options))
        return reference.trace(reference.samples[0])["engine"]["output0"].tobytes()

    one, other = bundled.samples
    changed = change_weights(model, convolutions(model)[0], lambda weights: weights * 1.01)
    variants = [outputs(model, one), outputs(changed, one), outputs(model, other)]
    variants.append(outputs(model, one, preprocess={"channels": "bgr"}))
    assert len(set(variants)) == 4
    assert outputs(model, one) == variants[0]


def test_the_cache_builds_once_and_keeps_no_failed_build(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path))
    with pytest.raises(ZeroDivisionError):
        cache.blob("test", "key", lambda: 1 / 0)
    built = []
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: cache.blob("test", "key", lambda: built.append(1) or b"value"), range(8)))
    assert (found, built) == ([b"value"] * 8, [1])


def test_the_cache_drops_its_oldest_entries_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path))
    monkeypatch.setenv("PARITY_CACHE_GB", str(2500 / 1e9))
    entries = []
    for age in range(4):
        cache.blob("test", str(age), lambda: bytes(1000))
        entries.append(cache.folder("test", str(age), None))
        os.utime(entries[-1], (100 - age, 100 - age))
    cache.prune(keep_since=200)
    assert {entry for entry in cache.root().iterdir() if entry.is_dir()} == set(entries[:2])
