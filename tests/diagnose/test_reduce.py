"""`parity reduce` on a runtime that is made to be wrong, and the comparison of repeated builds."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from parity.backends.onnxruntime import OnnxRuntime
from parity.commands.rebuild import Build, compare_builds
from parity.commands.reduce import reduce
from parity.core.errors import InputError, UnsupportedError
from parity.graph.model import Graph
from parity.graph.session import Session
from parity.models.job import Job
from parity.models.reference import Reference
from tests import engines
from tests.diagnose.test_infer import network, reference_in


@pytest.fixture
def reduced(tmp_path, monkeypatch):
    """Reduces under a runtime that runs `miscompile(graph)` in place of each graph."""
    options = reference_in(tmp_path, network()).job.options | {"out": tmp_path / "out", "backend": "onnxruntime"}
    build = OnnxRuntime.engine

    def run(miscompile, precision="fp32"):
        def engine(backend, source, precision):
            source.deployed = miscompile(source.deployed)
            return build(backend, source, precision)

        monkeypatch.setattr(OnnxRuntime, "engine", engine)
        return reduce(Reference(Job.of("custom", **options, precision=precision)))

    return run


def without_bias(graph):
    if "c3" not in graph.by_name:
        return graph
    return engines.with_node(graph, "c3", "Conv", graph.by_name["c3"].input[:2], pads=[1, 1, 1, 1])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_wrong_kernel_comes_down_to_its_node_with_the_real_inputs(reduced, precision):
    found = reduced(without_bias, precision)
    assert (found.nodes, found.builds) == (("c3",), 2)
    onnx.checker.check_model(found.folder / "model.onnx", full_check=True)
    graph, inputs, expected = (
        Graph.load(found.folder / "model.onnx"),
        *(dict(np.load(found.folder / f"{name}.npz")) for name in ("inputs", "expected")),
    )
    assert graph.precision == precision and next(iter(inputs.values())).min() == 0  # It comes out of a ReLU.
    for name, array in Session(graph, literal=True).run(inputs).items():
        np.testing.assert_allclose(array, expected[name], atol=0.02)


def test_the_script_passes_on_a_sound_runtime_and_fails_on_other_outputs(reduced):
    folder = reduced(without_bias).folder
    assert subprocess.run([sys.executable, folder / "reproduce.py"]).returncode == 0
    np.savez(folder / "expected.npz", e=np.load(folder / "expected.npz")["e"] + 1)
    failed = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)
    assert failed.returncode == 1 and failed.stdout.startswith("e: ")


def test_a_fault_of_fusion_keeps_the_nodes_that_fuse(reduced):
    found = reduced(lambda graph: without_bias(graph) if {"r2", "r3"} <= graph.by_name.keys() else graph)
    assert found.nodes == ("r2", "c3", "r3")


def test_a_refusal_to_build_is_reduced_too(reduced):
    def refuse(graph):
        if "up" in graph.by_name:
            raise UnsupportedError("no such Resize")
        return graph

    found = reduced(refuse)
    assert found.nodes == ("up",) and "no such Resize" in found.summary


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_sound_runtime_leaves_no_files_of_an_earlier_fault(reduced, precision):
    folder = reduced(without_bias).folder
    found = reduced(lambda graph: graph, precision)
    assert not found.nodes and "nothing to reduce" in found.summary and not folder.exists()


def test_several_targets_are_refused(reduced):
    with pytest.raises(InputError, match="one --backend and one --precision"):
        reduced(without_bias, "fp32,fp16")


@pytest.mark.parametrize(("error", "unstable"), [(0.0011, False), (0.2, True), (np.inf, True)])
def test_builds_that_differ_by_more_than_rounding_are_unstable(error, unstable):
    good = Build(0.001, 0, "a", {"first": "fp16 small", "second": "fp32 plain", "third": "fp16 same"})
    other = Build(error, 0.3, "b", {"first": "fp16 large", "second": "fp16 winograd", "third": "fp16 same"})
    found = compare_builds([other, good, good], 1e-3)
    assert found.unstable == unstable
    assert list(found.differing.items()) == [
        ("second", ("fp32 plain", "fp16 winograd")),
        ("first", ("fp16 small", "fp16 large")),
    ]
