"""RT-DETR: DETR's two outputs with sigmoid scores, or Ultralytics' `[1, queries, 4+classes]` and `[1, boxes, 6]`."""

from typing import TYPE_CHECKING

from parity.core.case import Case
from parity.core.detections import BASIC_WIDTH, CLASS
from parity.core.tensors import Tensors, TensorSpec, first
from parity.families import grids
from parity.families.base import Settings
from parity.families.detr import MOST_QUERIES, Detr
from parity.graph.model import Graph
from parity.stages.heads import Head
from parity.stages.ranked_heads import QueryHead, RowsHead

if TYPE_CHECKING:
    from torch import nn


class RtDetr(Detr):
    name = "rt-detr"
    activation = "sigmoid"

    def head(self, case: Case, shapes: grids.Shapes) -> Head | None:
        if len(shapes) != 1:
            return super().head(case, shapes)
        if case.imgsz is None or len(shapes[0]) != 3 or shapes[0][1] > MOST_QUERIES or shapes[0][2] <= 4:
            return None
        if shapes[0][2] == BASIC_WIDTH and not case.decode.probabilities:
            return RowsHead(shapes, len(case.names) or grids.USUAL_CLASSES, centred=True, size=case.imgsz)
        return QueryHead(shapes, case.imgsz, "none")

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        """Many models have a lone output of such a shape, so it takes the user's or the model's word."""
        return (len(outputs) == 2 or case.family.lower() == self.name) and super().fits(case, outputs)

    def output_settings(self, case: Case, outputs: Tensors) -> Settings:
        """Six columns may also be a box and the scores of two classes. Ultralytics keeps each query's best class."""
        if len(outputs) > 1:
            return super().output_settings(case, outputs)
        rows = first(outputs)
        return {"decode": {"probabilities": rows.shape[-1] != BASIC_WIDTH or bool((rows[..., CLASS] % 1).any())}}

    def module_settings(self, module: "nn.Module") -> Settings:
        """Ultralytics resizes with OpenCV."""
        own = (
            {"preprocess": {"antialias": False}}
            if type(module).__mro__[1].__module__.startswith("ultralytics.")
            else {}
        )
        return super().module_settings(module) | own

    def graph_settings(self, graph: Graph) -> Settings:
        return ({"preprocess": {"antialias": False}} if len(graph.outputs) == 1 else {}) | super().graph_settings(graph)


FAMILY = RtDetr
