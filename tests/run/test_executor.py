"""One pass for all targets, a few inputs looked at closely, and dumps of a bounded size."""

import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from parity import api
from parity.backends import BACKENDS
from parity.backends.base import Backend, Engine
from parity.backends.onnxruntime import OnnxRuntimeEngine
from parity.commands import session
from parity.core import cache
from parity.core.errors import InputError, ParityError, UnsupportedError
from parity.core.paths import PACKAGE
from parity.core.tensors import first
from parity.demo.networks import load
from parity.diagnose import dumper
from parity.measure import shards
from parity.models.job import Job
from parity.models.reference import Reference
from tests.gating import bundled, scenes

FLOATS = {"backend": "onnxruntime", "precision": "fp32,fp16"}


def test_each_further_input_costs_one_run_of_each_network(tmp_path, monkeypatch):
    runs = Counter()
    for kind, name in ((Reference, "forward"), (OnnxRuntimeEngine, "run")):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given, real=real, name=name: runs.update([name]) or real(*given))
    given, counts = {"weights": load("yolov8"), "images": scenes(48) / "images", "out": tmp_path, **FLOATS}, []
    for limit in (36, 48):
        runs.clear()
        results = api.run("yolov8", **given, limit=limit, no_layers=True)
        assert (results.verdict, len(results.targets[1].images)) == ("pass", limit)
        counts.append(runs.copy())
    assert counts[1]["run"] - counts[0]["run"] == 2 * 12
    assert counts[1]["forward"] - counts[0]["forward"] == pytest.approx(12, abs=5)  # Other inputs are the worst.


def test_a_fault_on_one_input_among_many_is_found(tmp_path, monkeypatch):
    reference = Reference(Job.of())
    odd, run = first(reference.feeds(reference.samples[6])), OnnxRuntimeEngine.run

    def faulty(engine, feeds):
        return {name: x * (1.002 if (first(feeds) == odd).all() else 1) for name, x in run(engine, feeds).items()}

    monkeypatch.setattr(OnnxRuntimeEngine, "run", faulty)
    results = api.run(backend="onnxruntime", precision="fp32", out=tmp_path, no_layers=True)
    assert (results.verdict, results.findings[0].evidence["images"]) == ("fail", ["val_00006"])
    assert (tmp_path / "dumps/onnxruntime-fp32/val_00006/engine.npy").exists()


def test_a_plain_run_resumes(tmp_path, monkeypatch):
    given, items = {"gate": {"shard": 2}, "limit": 6, "no_layers": True, "out": tmp_path, **FLOATS}, shards._items
    whole, ran = api.run(**given), []

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session, "conclude", interrupted)
        api.run(**given)
    monkeypatch.setattr(shards, "_items", lambda shard: ran.append(shard) or items(shard))
    resumed = api.run(**given)
    assert not ran
    assert [(x.drop, x.stages[1]) for x in resumed.targets] == [(x.drop, x.stages[1]) for x in whole.targets]


def test_a_passing_run_dumps_a_sample_and_dump_all_everything(tmp_path, monkeypatch):
    def dumped(**options):
        assert api.run(limit=4, out=tmp_path, no_layers=True, **FLOATS, **options).verdict == "pass"
        files = list(tmp_path.glob("dumps/*/*/*"))
        return len(files), sum(file.stat().st_size for file in files)

    for room in (6_000_000, 1_000_000):
        monkeypatch.setattr(dumper, "SAMPLE_BYTES", room)
        assert 0 < dumped()[1] < room
    assert dumped(dump_all=True)[0] == 3 * 4 * 5


def test_dumps_that_would_fill_the_disk_are_refused_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5_000_000))
    with pytest.raises(InputError, match="GB free"):
        api.run(out=tmp_path, dump_all=True, **FLOATS)
    assert not (tmp_path / "dumps").exists()


def test_every_cache_entry_follows_the_whole_package(monkeypatch):
    assert {PACKAGE / "verdict/limits.py", PACKAGE / "backends/cuda/kernels/nms.cu"} < set(cache._sources(PACKAGE))
    assert cache.blob("test", "code", lambda: b"old") == b"old"
    monkeypatch.setattr(cache, "code", lambda *_: "edited")
    assert cache.blob("test", "code", lambda: b"new") == b"new"


class Graphless(Engine):
    """A runtime that converts the module itself, and has its own names for the layers."""

    graph, precision, wrong = None, "fp32", None

    def __init__(self, source):
        self.inputs, self.module = source.inputs, load("yolov8").eval()
        self.layers = [layer for layer in self.module.modules() if isinstance(layer, nn.SiLU | nn.BatchNorm2d)]
        if self.wrong is not None:
            [x for x in self.module.modules() if isinstance(x, nn.Conv2d)][self.wrong].weight.data *= 1.05

    def layer_names(self):
        return [f"blob{index}" for index in range(300)]

    def run(self, feeds):
        with torch.no_grad():
            return {"result": self.module(torch.tensor(first(feeds))).numpy()}

    def probe(self, tensors):
        def read(feeds):
            seen = []
            hooks = [x.register_forward_hook(lambda *call: seen.append(call[2].numpy().copy())) for x in self.layers]
            outputs = self.run(feeds)
            for hook in hooks:
                hook.remove()
            return outputs | {name: x for name, x in zip(self.layer_names(), seen, strict=False) if name in tensors}

        return read


class GraphlessBackend(Backend):
    name, precisions, runs_onnx = "graphless", ("fp32",), False

    def missing(self):
        return None

    def describe(self):
        return "no ONNX"

    def default_precisions(self):
        return self.precisions

    def engine(self, source, precision):
        return Graphless(source)

    def stage(self, stage):
        raise UnsupportedError("it runs only the network")


@pytest.fixture
def graphless(tmp_path, monkeypatch):
    real = BACKENDS.load
    monkeypatch.setattr(BACKENDS, "load", lambda name: GraphlessBackend if name == "graphless" else real(name))
    return {"backend": "graphless", "limit": 1, "out": tmp_path}


def test_a_backend_with_no_graph_shows_its_layers(graphless, monkeypatch):
    sound = api.run(**graphless)
    assert (sound.verdict, sound.targets[0].coverage.compared > 100) == ("pass", True)
    monkeypatch.setattr(Graphless, "wrong", 3)
    convolution = [node for node in bundled().graph.nodes if node.op_type == "Conv"][3]
    assert api.run(**graphless).findings[0].layer == convolution.name


@pytest.mark.parametrize("backend", ["graphless", "torch"])
def test_a_backend_is_not_blamed_for_an_export_that_it_does_not_use(graphless, monkeypatch, backend):
    def refuse(_):
        raise ParityError("the exporter gave up")

    monkeypatch.setattr(Reference, "graph", property(refuse))
    results = api.run(**graphless | {"backend": backend, "precision": "fp32"})
    assert results.verdict == "pass"
    assert any("the exporter gave up" in note for note in results.targets[0].notes)
