"""Replay against ONNX's own backend node tests, for every operator that it has."""

import importlib
import pkgutil

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from parity.core.errors import ParityError
from parity.graph.model import Graph
from parity.graph.replay import Replay
from parity.graph.replay.operators import BUILDERS
from parity.io.quiet import no_warnings


@pytest.fixture(scope="module")
def cases():
    """By operator. Importing a module of ONNX's computes its cases, so only the wanted ones are imported."""
    wanted = {op.lower() for op in BUILDERS} | {"rangeop"}
    with no_warnings():
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    found = {}
    for case in node_cases._NodeTestCases:
        graph = case.model.graph
        if len(graph.node) == 1 and all(v.type.HasField("tensor_type") for v in (*graph.input, *graph.output)):
            found.setdefault(graph.node[0].op_type, []).append(case)
    return found


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@pytest.mark.parametrize("op", sorted(BUILDERS))
def test_node_cases(op, cases):
    native = 0
    for case in cases[op]:
        inputs, expected = ([as_array(value) for value in side] for side in case.data_sets[0])
        if any(array.dtype.kind in "OU" for array in (*inputs, *expected)) or "training" in case.name:
            continue  # Strings are not tensors to PyTorch, and dropout in training is random.
        graph = Graph(case.model)
        replay = Replay(graph)
        try:
            outputs = replay.run({spec.name: array for spec, array in zip(graph.inputs, inputs, strict=True)})
        except ParityError:
            assert not replay.steps[graph.nodes[0].name].native, case.name  # ONNX Runtime lacks it too.
            continue
        if replay.fallbacks:
            continue
        native += 1
        for got, wanted in zip(outputs.values(), expected, strict=True):
            assert got.shape == wanted.shape, case.name
            assert wanted.dtype.isbuiltin == 2 or wanted.dtype == np.float16 or got.numpy().dtype == wanted.dtype
            rtol = max(case.rtol, 1e-2 if wanted.dtype.itemsize == 2 and wanted.dtype.kind in "fV" else 0)
            np.testing.assert_allclose(
                got.numpy().astype(np.float64), wanted.astype(np.float64), rtol, 1e-5, err_msg=case.name
            )
    assert native
