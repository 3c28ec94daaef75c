"""From a PyTorch module to a float ONNX graph."""

import contextlib
import inspect
import io
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from parity.core.case import ExportSettings
from parity.core.errors import InputError, ParityError, one_line
from parity.core.tensors import ShapeRange, Tensors
from parity.graph.model import QUANTISERS, Graph
from parity.graph.modules import is_program
from parity.graph.nodes import drop_unused, reads
from parity.graph.session import Session
from parity.graph.weights import stored_as
from parity.io.quiet import no_warnings

_SHAPED_BY_DATA = frozenset({"NonZero", "NonMaxSuppression", "Unique", "Compress", "If", "Loop"})


def export(
    module: torch.nn.Module,
    feeds: Tensors,
    outputs: Sequence[str],
    settings: ExportSettings,
    ranges: Mapping[str, ShapeRange] | None = None,
) -> Graph:
    """Trace `module` on `feeds`. An input is dynamic along the axes where its range is not one size."""
    arguments = tuple(torch.tensor(array) for array in feeds.values())
    axes = {
        name: {axis: f"{name}_{axis}" for axis in range(len(shapes.min)) if shapes.min[axis] != shapes.max[axis]}
        for name, shapes in (ranges or {}).items()
    }
    options: dict[str, Any] = {"input_names": list(feeds), "output_names": list(outputs)}
    options["opset_version"] = settings.opset
    # A module restored from a .pt2 file is a graph already, which only the dynamo exporter reads.
    dynamo = settings.exporter == "dynamo" or is_program(module)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with (
            no_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            torch.no_grad(),
            tempfile.TemporaryDirectory() as folder,
        ):
            file = Path(folder, "model.onnx")  # Past 2 GB, the weights have to go beside a file.
            if dynamo:
                dynamic = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in feeds)
                starred = inspect.getfullargspec(module.forward).varargs  # Its inputs count as one argument.
                options["dynamic_shapes"] = None if not any(dynamic) else (dynamic,) if starred else dynamic
                program = torch.onnx.export(module, arguments, dynamo=True, verbose=False, **options)
                assert program is not None
                program.save(file, external_data=True)
            else:
                torch.onnx.export(module, arguments, str(file), dynamo=False, dynamic_axes=axes, **options)
            graph = Graph.load(file)
    except Exception as error:  # The exporters run the user's code, which may raise anything.
        other = "torchscript" if dynamo else "dynamo"
        raise ParityError(
            f"export to ONNX opset {settings.opset} failed ({one_line(error)}); "
            f'try another `opset`, or `exporter = "{other}"`, under [export] in a case file'
        ) from error
    if not any(axes.values()):
        graph = _fold_constants(graph, feeds)
    return _simplify(graph) if settings.simplify else graph


def _fold_constants(graph: Graph, feeds: Tensors) -> Graph:
    """With fixed input shapes, store what the exporter left to be computed from shapes: grids, slice ends and such."""
    working = [node for node in graph.nodes if not graph.activations.isdisjoint(node.output)]
    if any(node.op_type in _SHAPED_BY_DATA or node.op_type in QUANTISERS for node in graph.nodes):
        return graph
    fixed = {name for node in working for name in reads(node) if name in graph.producer} - graph.activations
    values = {name: graph.constant(name) for name in sorted(fixed)}
    if computed := [name for name, value in values.items() if value is None]:
        part = graph.computing(computed)
        values |= Session(part, literal=True).run(part.named(feeds))
    model, weights = graph.draft(), dict(graph.weights)
    for node in model.graph.node:
        for index, name in enumerate(node.output):
            if isinstance(value := values.get(name), np.ndarray):
                model.graph.initializer.append(stored_as(name, value, weights))
                node.output[index] = f"{name}/folded"
    drop_unused(model.graph)
    return Graph(model, weights)


def _simplify(graph: Graph) -> Graph:
    try:
        import onnxslim
    except ImportError as error:
        raise InputError("`simplify` needs onnxslim: install Parity's `slim` extra") from error
    return Graph(onnxslim.slim(graph.copy_model()))
