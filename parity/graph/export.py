"""From a PyTorch module to a float ONNX graph."""

import contextlib
import io
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch

from parity.core.case import ExportSettings
from parity.core.errors import InputError, ParityError, one_line
from parity.core.tensors import ShapeRange, Tensors


def export(
    module: torch.nn.Module,
    feeds: Tensors,
    outputs: Sequence[str],
    settings: ExportSettings,
    ranges: Mapping[str, ShapeRange] | None = None,
) -> onnx.ModelProto:
    """Trace `module` on `feeds`. An input is dynamic along the axes where its range is not one size."""
    arguments = tuple(torch.tensor(array) for array in feeds.values())
    axes = {
        name: {axis: f"{name}_{axis}" for axis in range(len(shapes.min)) if shapes.min[axis] != shapes.max[axis]}
        for name, shapes in (ranges or {}).items()
    }
    options: dict[str, Any] = {"input_names": list(feeds), "output_names": list(outputs)}
    options["opset_version"] = settings.opset
    # A module restored from a .pt2 file is a graph already, which only the dynamo exporter reads.
    dynamo = settings.exporter == "dynamo" or isinstance(module, torch.fx.GraphModule)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            if dynamo:
                dynamic = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in feeds)
                options["dynamic_shapes"] = dynamic if any(dynamic) else None
                program = torch.onnx.export(module, arguments, dynamo=True, verbose=False, **options)
                assert program is not None
                model = program.model_proto
            else:
                file = io.BytesIO()
                torch.onnx.export(module, arguments, file, dynamo=False, dynamic_axes=axes, **options)  # type: ignore[arg-type]
                model = onnx.load_from_string(file.getvalue())
    except Exception as error:  # The exporters run the user's code, which may raise anything.
        other = "torchscript" if dynamo else "dynamo"
        raise ParityError(
            f"export to ONNX opset {settings.opset} failed ({one_line(error)}); "
            f'try another `opset`, or `exporter = "{other}"`, under [export] in a case file'
        ) from error
    return _simplify(model) if settings.simplify else model


def _simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        import onnxslim
    except ImportError as error:
        raise InputError("`simplify` needs onnxslim: install Parity's `slim` extra") from error
    return onnxslim.slim(model)
