"""A stage's program as an ONNX graph."""

import dataclasses

from parity.core import cache
from parity.core.case import ExportSettings
from parity.graph.model import Graph
from parity.graph.storage import cached_graph
from parity.stages.base import Stage


def program_graph(stage: Stage) -> Graph:
    """Its inputs are dynamic wherever `stage.program()` gives them a range."""

    def build() -> Graph:
        import numpy as np

        from parity.graph.export import export

        program = stage.program()
        feeds = {entry.name: np.zeros(entry.shapes.opt, entry.dtype) for entry in program.inputs}
        ranges = {entry.name: entry.shapes for entry in program.inputs}
        return export(program.module, feeds, program.outputs, ExportSettings(), ranges)

    parts = (stage, *(getattr(stage, entry.name) for entry in dataclasses.fields(stage)))  # type: ignore[arg-type]
    modules = sorted({type(part).__module__ for part in parts if type(part).__module__ != "builtins"})
    fields = repr(stage), cache.code(*modules)
    return cached_graph("stage", cache.digest(*fields, cache.version("torch")), build)
