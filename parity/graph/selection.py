"""NMS inside a graph: the settings that it holds, and the tensors that it chooses from."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto

from parity.graph.constants import stored
from parity.graph.model import Graph
from parity.graph.nodes import attributes, drop_unused, reads
from parity.graph.tail import MOVES, nodes_between, tail_of

_PLUGINS = {
    "EfficientNMS_TRT": ("score_threshold", "iou_threshold", "max_output_boxes"),
    "BatchedNMS_TRT": ("scoreThreshold", "iouThreshold", "keepTopK"),
    "BatchedNMSDynamic_TRT": ("scoreThreshold", "iouThreshold", "keepTopK"),
}
"""TensorRT's, with their names for the two thresholds and the most boxes."""

_ABOVE, _BELOW = ("Greater", "GreaterOrEqual"), ("Less", "LessOrEqual")
_CHOICES = frozenset({"NonMaxSuppression", "NonZero", "TopK", "ArgMax", "ReduceMax", *_ABOVE, *_BELOW, *_PLUGINS})
_NO_LIMIT = 100_000


def suppression_in(graph: Graph) -> NodeProto | None:
    return next((node for node in graph.nodes if node.op_type == "NonMaxSuppression" or node.op_type in _PLUGINS), None)


def nms_settings(graph: Graph) -> dict[str, Any]:
    """`[decode]` and `[nms]` as a case file has them, as far as the graph shows them."""
    node = suppression_in(graph)
    if node is None:
        return _written_out(graph)
    if names := _PLUGINS.get(node.op_type):
        given = attributes(node)
        score, overlap, most = (given.get(name) for name in names)
        nms = {"iou_threshold": _short(overlap), "max_detections": most}
        nms["class_agnostic"] = bool(given.get("class_agnostic"))
        return _tables({"score_threshold": _short(score), "multi_label": True}, nms)
    most, overlap, score = (_scalar(graph, name) for name in (*node.input[2:], "", "", "")[:3])
    to_scores = nodes_between(graph, (), node.input[1:2])
    score = max([*_thresholds(graph, to_scores), score or 0.0])
    best_only = any(one.op_type in ("ReduceMax", "ArgMax") for one in _in_tail(graph, to_scores))
    shifted = _reads_classes(graph, node.input[0])
    by_class = _classes(graph, node.input[1]) not in (0, 1)
    caps = [*_caps(graph, node), *[most] * (best_only and not by_class)]
    nms = {"iou_threshold": overlap or 0.0, "class_agnostic": best_only and not shifted and not by_class}
    nms["max_detections"] = min((int(cap) for cap in caps if cap and 0 < cap < _NO_LIMIT), default=None)
    return _tables({"score_threshold": score, "multi_label": not best_only}, nms)


def _written_out(graph: Graph) -> dict[str, Any]:
    """No operator knows the overlap of turned boxes. Of the two thresholds in such a graph, the score's comes first."""
    tests = [node for node in graph.nodes if node.op_type in (*_ABOVE, *_BELOW)]
    limits = {value: node for node in tests for value in _thresholds(graph, [node])}
    if len(limits) != 2:
        return {}
    score, overlap = limits
    shifted = _reads_classes(graph, limits[overlap].output[0])
    decode = {"score_threshold": score, "multi_label": False}
    return _tables(decode, {"iou_threshold": overlap, "class_agnostic": not shifted})


def _reads_classes(graph: Graph, name: str) -> bool:
    """With one score for each box, classes stay apart only if each one's boxes are shifted by its index."""
    return any(node.op_type == "ArgMax" for node in _in_tail(graph, nodes_between(graph, (), [name])))


def _tables(decode: dict[str, Any], nms: dict[str, Any]) -> dict[str, Any]:
    tables = {"decode": decode, "nms": nms}
    return {name: {key: x for key, x in table.items() if x is not None} for name, table in tables.items()}


def _short(value: float | None) -> float | None:
    """As it was typed, before it was stored in few bits."""
    return None if value is None else float(f"{value:.6g}")


def _scalar(graph: Graph, name: str) -> float | None:
    node = graph.producer.get(name)
    if node is not None and node.op_type in ("Unsqueeze", "Squeeze", "Reshape", "Cast"):
        return _scalar(graph, node.input[0])
    constant = stored(graph, name) if name else None
    if constant is None or constant.array.size != 1:
        return None
    value = constant.array.ravel()[0]
    return float(str(value)) if constant.array.dtype in (np.float16, np.float32) else float(value)


def _in_tail(graph: Graph, nodes: list[NodeProto]) -> list[NodeProto]:
    tail = set(tail_of(graph))
    return [node for node in nodes if not tail.isdisjoint(node.output)]


def _thresholds(graph: Graph, nodes: list[NodeProto]) -> Iterator[float]:
    for node in (node for node in _in_tail(graph, nodes) if node.op_type in (*_ABOVE, *_BELOW)):
        yield from (value for name in node.input if (value := _scalar(graph, name)) and 0 < value < 1)


def _classes(graph: Graph, scores: str) -> int:
    """0 if it is not known."""
    dims = list(graph.values[scores].type.tensor_type.shape.dim) if scores in graph.values else []
    return dims[1].dim_value if len(dims) == 3 else 0


def _caps(graph: Graph, suppression: NodeProto) -> Iterator[float | None]:
    """Where the list of kept boxes is cut short."""
    lists, indices = set(suppression.output), set(suppression.output)
    for node in (node for node in graph.nodes if not lists.isdisjoint(node.input)):
        lists.update(node.output)
        if node.op_type == "TopK" and len(node.input) > 1:
            yield _scalar(graph, node.input[1])
        if node.op_type in {*MOVES, "Cast"} and node.input[0] in indices:
            indices.update(node.output)
        if node.op_type == "Slice" and len(node.input) > 2 and node.input[0] in indices:
            start, end, *axes = (_scalar(graph, name) for name in list(node.input)[1:4])
            yield end if start == 0 and not any(axes) else None


def without_choices(graph: Graph) -> Graph:
    """The network before its NMS. Types are inferred only after the cut, since a plugin's are unknown."""
    model = graph.draft()
    del model.graph.output[:]
    model.graph.output.extend(ValueInfoProto(name=name) for name in _before_choices(graph))
    drop_unused(model.graph)
    untyped = Graph(model, graph.weights)
    model = untyped.draft()
    for output in model.graph.output:
        output.type.tensor_type.elem_type = untyped.element_type(output.name) or TensorProto.FLOAT
    return Graph(model, untyped.weights)


def _before_choices(graph: Graph) -> list[str]:
    """The last tensors that still hold a value for every anchor, whole and for the whole batch."""
    tail, chosen, found = set(tail_of(graph)), set[str](), dict[str, None]()
    for node in (node for node in graph.nodes if not tail.isdisjoint(node.output)):
        if node.op_type in _CHOICES or not chosen.isdisjoint(reads(node)):
            chosen.update(node.output)
            found |= dict.fromkeys(name for name in reads(node) if name in tail and name not in chosen)
    found |= dict.fromkeys(spec.name for spec in graph.outputs if spec.name not in chosen)

    def whole(name: str) -> str:
        node = graph.producer[name]
        sources = [source for source in node.input if source in graph.activations]  # A Concat of one only pads.
        moved = node.op_type in {*MOVES, "Identity"} and len(sources) == 1 and sources[0] in tail
        return whole(sources[0]) if moved else name

    return list(dict.fromkeys(map(whole, found)))
