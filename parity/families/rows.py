"""The heads of Ultralytics' detectors, whatever their task: every anchor's values, or the best boxes of a top-k."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from parity.core.case import Case
from parity.core.detections import BASIC_WIDTH, CLASS, PLAIN, Columns
from parity.core.errors import InputError
from parity.core.tensors import Tensors, TensorSpec, first
from parity.families import archives, grids
from parity.families.base import Settings
from parity.families.ultralytics import UltralyticsFamily
from parity.graph.model import Graph
from parity.graph.selection import suppression_in
from parity.io.dumps import DumpFolder
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead, Head
from parity.stages.ranked_heads import RowsHead

_MOST_FINAL_BOXES = 3000


def decoded_head(case: Case, shape: tuple[int, ...], extras: int = 0, columns: Columns = PLAIN) -> DecodedHead | None:
    if len(shape) != 3 or shape[1] <= 4 + extras:
        return None
    cells = grids.cell_counts(case)
    # More classes than anchors is rare, and must not be a head with anchor boxes, whose rows lie the other way.
    fitting = shape[1] < shape[2] or (shape[2] in cells and shape[1] / grids.anchor_boxes(case) not in cells)
    return DecodedHead((shape,), extras, columns=columns) if fitting else None


def rows_head(case: Case, shape: tuple[int, ...], extras: int = 0, columns: Columns = PLAIN) -> RowsHead | None:
    """Rows with a class in them. One row for each anchor is another layout, unless the model says otherwise."""
    if len(shape) != 3 or shape[2] != BASIC_WIDTH + extras or shape[1] > _MOST_FINAL_BOXES:
        return None
    cells = grids.cell_counts(case)
    if not case.decode.nms_free and not cells.isdisjoint({shape[1], shape[1] / grids.anchor_boxes(case)}):
        return None
    return RowsHead((shape,), len(case.names) or grids.USUAL_CLASSES, extras, centred=columns.angle, columns=columns)


def _is_onnx(case: Case) -> bool:
    return str(case.weights).lower().endswith(".onnx")


def _is_nms_free(graph: Graph) -> bool:
    """Whether it holds a one-to-one head, whole or cut short of its top-k."""
    if "end2end" in graph.metadata:
        return graph.metadata["end2end"] == "True"
    if any("one2one" in node.name for node in graph.nodes):
        return True
    operators = {node.op_type for node in graph.nodes}
    return "TopK" in operators and not suppression_in(graph) and "'nms': True" not in graph.metadata.get("args", "")


class AnchorFreeFamily(UltralyticsFamily):
    """A task of YOLOv8 and its successors, with or without NMS."""

    stages: ClassVar[tuple[str, ...]] = ("preprocess", "engine", "decode", "nms", "restore")
    pipeline_type = DetectionPipeline

    def extras(self, case: Case, shapes: grids.Shapes) -> tuple[int, Columns] | None:
        """How many values follow the scores, and what they are. `None` if the model is of another task."""
        raise NotImplementedError

    def head(self, case: Case, shapes: grids.Shapes) -> Head | None:
        extras = self.extras(case, shapes)
        return extras and (rows_head(case, shapes[0], *extras) or decoded_head(case, shapes[0], *extras))

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        return self.head(case, grids.shapes_of(outputs)) is not None

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> DetectionPipeline:
        head = self.head(case, shapes := grids.shapes_of(outputs))
        assert case.imgsz and head
        grids.require_classes(case, head)
        pipeline = self.around(case, case.imgsz, head, shapes)
        chosen = case.decode.nms_free
        if chosen == isinstance(head, RowsHead) and not _is_onnx(case):
            which = "one-to-one head is checked, with no NMS" if chosen else "one-to-many head is checked, with NMS"
            other = f"nms_free = {str(not chosen).lower()}"
            pipeline.notes = (f"the model's {which}; if you deploy the other head, set {other} under [decode]",)
        return pipeline

    def around(self, case: Case, size: tuple[int, int], head: Head, shapes: grids.Shapes) -> DetectionPipeline:
        return self.pipeline_type(case, size, head)

    def graph_settings(self, graph: Graph) -> Settings:
        settings = super().graph_settings(graph)
        return settings | {"decode": settings.get("decode", {}) | {"nms_free": _is_nms_free(graph)}}

    def dump_settings(self, case: Case) -> Settings:
        """Of two heads, an engine dump with whole class numbers in its rows is the one-to-one head's."""
        if not case.dumps or b"one2one_cv2" not in archives.pickled(Path(case.weights or "").expanduser()):
            return {}
        try:
            folder = DumpFolder(Path(case.dumps).expanduser(), self.stages)
            arrays = [np.squeeze(array) for array in folder.read(folder.stems[0], "engine").values()]
        except (InputError, IndexError):  # They are not there, or have no shapes of their own.
            return {}
        ranked = [
            a for a in arrays if a.ndim == 1 or (a.ndim == 2 and a.shape[1] > CLASS and not (a[:, CLASS] % 1).any())
        ]
        return {"decode": {"nms_free": bool(ranked)}}

    def output_settings(self, case: Case, outputs: Tensors) -> Settings:
        """Final boxes get no second NMS."""
        head = self.head(case, tuple(array.shape for array in outputs.values()))
        if not isinstance(head, RowsHead):
            return {"decode": {"nms_free": None}} if _is_onnx(case) else {}  # A graph has no second head to choose.
        classes = first(outputs)[..., CLASS]
        if (classes % 1).any() or classes.min() < 0:
            raise InputError(
                f"{case.weights or 'the model'} outputs {list(head.shapes[0])}, but its rows are not a box, a score "
                "and a class; give a `function` under [decode] that reads them"
            )
        if classes.max() >= head.classes:
            raise InputError(f"{case.weights or 'the model'} has over {head.classes} classes; give their `names`")
        return {"nms": {"iou_threshold": 1.0, "max_detections": head.shapes[0][1]}}
