"""Shards: the cached reference, a run that is killed, and a cluster that loses a worker."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from parity import api
from parity.core.errors import ParityError
from parity.core.threads import ahead
from parity.models.reference import Reference
from tests.gating import detector, options

IMAGES = 64


@pytest.fixture
def case(tmp_path, monkeypatch):
    """A case file whose target differs a little from its reference, and a cache of its own."""
    given = options(tmp_path, IMAGES) | {"onnx": detector(tmp_path, "dim.onnx", [0.5, *[1] * 7])}
    lines = [f"{key} = '{value}'" for key, value in given.items()]
    (tmp_path / "case.toml").write_text("\n".join(["family = 'yolov8'", *lines, "[gate]", "shard = 4"]))
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "case.toml"


def wait_for_a_shard(case, running):
    while running() and not list(case.parent.glob("cache/*/unfinished-run-*/[!.]*")):
        time.sleep(0.005)
    assert running()


def plain(case):
    return api.gate(case, gate={"shard": 32, "cache": False}).targets[0].accuracy


def refuse(*_):
    raise ParityError("the reference ran")


def test_the_reference_is_cached_and_a_target_never_is(case, monkeypatch):
    first = api.gate(case, limit=8).targets[0]
    monkeypatch.setattr(Reference, "forward", refuse)
    second = api.gate(case, limit=8).targets[0]
    assert second.accuracy == first.accuracy
    assert not any("resumed" in note for note in second.notes)
    for changed in ({"gate": {"cache": False}}, {"nms": {"iou_threshold": 0.5}}):
        assert "the reference ran" in api.gate(case, limit=8, **changed).reason


def test_a_killed_run_resumes_to_the_same_figures(case):
    with subprocess.Popen([sys.executable, "-m", "parity", "gate", "--model", case], start_new_session=True) as process:
        wait_for_a_shard(case, lambda: process.poll() is None)
        os.killpg(process.pid, signal.SIGKILL)
    assert api.load_results(case.parent / "out").verdict == "error"
    assert "<error" in (case.parent / "out" / "junit.xml").read_text()
    resumed = api.gate(case).targets[0]
    assert any(note.startswith("resumed an unfinished run") for note in resumed.notes)
    assert resumed.accuracy == plain(case)


def test_a_cluster_that_loses_a_worker_gives_the_same_figures(case, monkeypatch):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **loopback) as cluster:
        monkeypatch.chdir(case.parent)  # The workers stay where they were.
        found = []
        run = threading.Thread(
            target=lambda: found.append(api.gate(Path(case.name), cluster=cluster.scheduler_address))
        )
        run.start()
        wait_for_a_shard(case, run.is_alive)
        busiest = max(cluster.scheduler.workers.values(), key=lambda worker: len(worker.processing))
        assert busiest.processing
        os.kill(cluster.workers[busiest.name].pid, signal.SIGKILL)
        run.join()
    assert found[0].targets[0].accuracy == plain(case)


def test_images_are_read_only_a_little_ahead():
    started = []
    results = ahead(started.append, range(1000), threads=2)
    next(results)
    results.close()
    assert len(started) <= 5


def test_a_plain_run_on_a_cluster_gives_the_same_drop(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    given = {"backend": "onnxruntime", "precision": "fp16", "limit": 6, "gate": {"shard": 2}, "out": tmp_path}
    alone = api.run("unet", **given).targets[0]
    monkeypatch.setattr("parity.measure.collect.run_here", lambda *_: pytest.fail("an input ran outside the cluster"))
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, memory_limit=0, **loopback) as cluster:
        spread = api.run("unet", cluster=cluster.scheduler_address, **given).targets[0]
    assert spread.status == "pass"
    assert (spread.drop, spread.agreement) == (alone.drop, alone.agreement)
