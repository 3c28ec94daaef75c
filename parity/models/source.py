"""What a backend builds its engine from."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from parity.core.case import Precision
from parity.core.tensors import ShapeRange, Tensors, TensorSpec
from parity.graph.cached_scales import apply_cache
from parity.graph.model import Graph
from parity.graph.modules import ModulePairs
from parity.io.calibration_cache import is_cache, read_cache
from parity.models.artifact import ONNX
from parity.models.reference import Reference

if TYPE_CHECKING:
    from torch import nn


class ModelSource:
    """Meets `backends.base.Source`: the job's deployed file if it has one, and else the reference, converted.

    A `graph` that is given, such as a repaired one, stands in for that file and for any calibration cache.
    """

    def __init__(self, reference: Reference, graph: Graph | None = None) -> None:
        self._reference = reference
        artifact, scales = (None, "") if graph else (reference.job.artifact, reference.job.case.calibration or "")
        self.deployed = artifact.graph if artifact else graph
        self.native_file = artifact.path if artifact and artifact.format != ONNX else None
        cache = read_cache(Path(scales).expanduser()) if is_cache(scales) else None
        self.calibration_cache = None if self.native_file else cache
        """To be put on the graph. A finished engine has its scales inside."""

    @property
    def module(self) -> "nn.Module | None":
        return self._reference.module

    @property
    def graph(self) -> Graph:
        return self._reference.graph

    @property
    def module_pairs(self) -> ModulePairs:
        return self._reference.module_pairs

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        feeds = zip(self._reference.export_feeds.items(), self.input_ranges(), strict=True)
        return tuple(
            TensorSpec(name, array.dtype.name, tuple(a if a == b else None for a, b in zip(r.min, r.max, strict=True)))
            for (name, array), r in feeds
        )

    def graph_at(self, precision: Precision) -> Graph:
        if self.calibration_cache:
            return apply_cache(self.deployed or self.graph, self.calibration_cache)
        return self.deployed or self._reference.converted(precision)

    def calibration_feeds(self) -> Sequence[Tensors]:
        return self._reference.calibration_feeds()

    def input_ranges(self) -> list[ShapeRange]:
        return self._reference.input_ranges()
