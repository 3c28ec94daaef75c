"""A graph cut into consecutive parts, so that all of its tensors can be read without all being held at once."""

import math
import threading
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import TypeAlias

from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from parity.core.tensors import Tensors
from parity.graph.model import Graph
from parity.graph.nodes import reads
from parity.graph.session import Session

SEGMENT_ELEMENTS = 1 << 24
"""A part ends once it has made this many values."""

_NAMED_TYPES = range(TensorProto.FLOAT, TensorProto.UINT64 + 1)
"""Those that NumPy can carry from one session to the next."""

_MOST_AXES = 8
_Outline: TypeAlias = tuple[int | None, ...]


class Segments:
    """Yields these tensors and the graph's outputs, a few at a time, from ONNX Runtime with no optimisation."""

    def __init__(self, graph: Graph, names: Collection[str], *, cuda: bool = False, tf32: bool = False) -> None:
        self._graph, self._open = graph, partial(Session, literal=True, cuda=cuda, tf32=tf32)
        self._wanted = {*names, *(spec.name for spec in graph.outputs)}
        self._parts: list[Graph] = []
        self._sessions: dict[tuple[int, tuple[_Outline, ...]], Session] = {}
        self._opening = threading.Lock()

    def __call__(self, feeds: Tensors) -> Iterator[Tensors]:
        with self._opening:
            self._parts = self._parts or cut(self._graph, self._wanted, {name: x.shape for name, x in feeds.items()})
        last_use = {spec.name: index for index, part in enumerate(self._parts) for spec in part.inputs}
        live = dict(feeds)
        for index, part in enumerate(self._parts):
            made = self._run(index, {spec.name: live[spec.name] for spec in part.inputs})
            live = {name: array for name, array in (live | made).items() if last_use.get(name, -1) > index}
            yield {name: made.pop(name) for name in self._wanted & made.keys()}

    def _run(self, index: int, feeds: Tensors) -> Tensors:
        whole = len(self._parts) == 1
        outlines = () if whole else tuple(_outline(array.shape) for array in feeds.values())
        with self._opening:
            if (key := (index, outlines)) not in self._sessions:
                part = self._parts[index] if whole else _taking(self._parts[index], outlines)
                # Each part's arena would keep that part's tensors, and so all of them.
                self._sessions[key] = self._open(part, arena=whole)
        return self._sessions[key].run(feeds)


def cut(graph: Graph, wanted: Collection[str], shapes: Mapping[str, tuple[int, ...]]) -> list[Graph]:
    """Each part outputs what it makes of `wanted`, and what later parts read. `shapes` are the inputs'."""
    varying = {spec.name for spec in graph.inputs}
    working, constant = [], []
    for node in graph.nodes:
        if varying.isdisjoint(reads(node)) and not node.op_type.startswith("Random"):
            constant.append(node)
        else:
            working.append(node)
            varying.update(filter(None, node.output))
    last_use = {name: index for index, node in enumerate(working) for name in reads(node) if name in varying}
    sizes = _sizes(graph, shapes)
    parts, start, held, given = [], 0, 0, {spec.name for spec in graph.inputs}
    for end, node in enumerate(working, 1):
        held += sum(sizes[name] for name in node.output if name in wanted)
        if held < SEGMENT_ELEMENTS and end < len(working):
            continue
        made = {name for one in working[start:end] for name in one.output if name}
        passed = {name for name in made | given if last_use.get(name, -1) >= end}
        if not all(graph.element_type(name) in _NAMED_TYPES for name in passed):
            continue
        outputs = {name for name in made if name in wanted or name in passed}
        if end == len(working):
            outputs |= set(wanted) - varying | {spec.name for spec in graph.inputs if spec.name in wanted}
        parts.append(_part(graph, [*constant, *working[start:end]], outputs, varying))
        start, held, given = end, 0, passed
    parts = [part for part in parts if part.outputs]
    return parts if len(parts) > 1 else [graph.exposing(sorted(wanted))]


def _part(graph: Graph, nodes: list[NodeProto], outputs: set[str], varying: set[str]) -> Graph:
    """Those of `nodes` that `outputs` need. The `varying` tensors that none of them makes are its inputs."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(reads(node))
    inputs = needed & varying - {name for node in kept for name in node.output}

    def described(names: set[str]) -> list[ValueInfoProto]:
        kinds = ((name, graph.element_type(name)) for name in sorted(names))
        return [helper.make_tensor_value_info(x, kind, None) if kind else ValueInfoProto(name=x) for x, kind in kinds]

    stored = [graph.initializers[name] for name in sorted(needed & graph.initializers.keys())]
    body = helper.make_graph(kept[::-1], "part", described(inputs), described(outputs), stored)
    return Graph(graph.around(body), graph.weights)


def _outline(shape: tuple[int, ...]) -> _Outline:
    """What ONNX Runtime must be told of a part's input: Scan needs ranks, and Resize the length of its sizes."""
    return shape if len(shape) == 1 and shape[0] <= _MOST_AXES else (None,) * len(shape)


def _taking(part: Graph, outlines: tuple[_Outline, ...]) -> Graph:
    model = part.draft()
    for value, shape in zip(model.graph.input, outlines, strict=True):
        value.CopyFrom(helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape))
    return Graph(model, part.weights)


def _sizes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Where inference cannot tell, a tensor is taken to be as large as its node's largest input."""
    model = graph.draft()
    del model.graph.value_info[:]
    for value in model.graph.input:
        if value.name in shapes and (kind := value.type.tensor_type.elem_type):
            value.CopyFrom(helper.make_tensor_value_info(value.name, kind, shapes[value.name]))
    fixed = all(None not in spec.shape and spec.shape for spec in graph.inputs)
    values = (graph if fixed else Graph(model, graph.weights)).values
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    for node in graph.nodes:
        for name in node.output:
            dims = values[name].type.tensor_type.shape.dim if name in values else ()
            known = math.prod(dim.dim_value for dim in dims) if dims else 0
            sizes[name] = known if known > 0 else max((sizes.get(source, 0) for source in node.input), default=0)
    return sizes
