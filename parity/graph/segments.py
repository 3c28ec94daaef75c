"""A graph cut into consecutive parts, so that all of its tensors can be read without all being held at once."""

import math
import threading
from collections.abc import Collection, Iterator, Mapping
from functools import partial

from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from parity.core.tensors import Tensors
from parity.graph.model import Graph, reads
from parity.graph.session import Session

SEGMENT_ELEMENTS = 1 << 24
"""A part ends once it has made this many values."""

_NAMED_TYPES = range(TensorProto.FLOAT, TensorProto.UINT64 + 1)
"""Those that NumPy can carry from one session to the next."""


class Segments:
    """Yields these tensors and the graph's outputs, a few at a time, from ONNX Runtime with no optimisation."""

    def __init__(self, graph: Graph, names: Collection[str], *, cuda: bool = False, tf32: bool = False) -> None:
        self._graph, self._open = graph, partial(Session, literal=True, cuda=cuda, tf32=tf32)
        self._wanted = {*names, *(spec.name for spec in graph.outputs)}
        self._parts: list[tuple[Session, list[str]]] = []
        self._opening = threading.Lock()

    def __call__(self, feeds: Tensors) -> Iterator[Tensors]:
        with self._opening:
            self._parts = self._parts or self._opened(feeds)
        last_use = {name: index for index, (_, inputs) in enumerate(self._parts) for name in inputs}
        live = dict(feeds)
        for index, (session, inputs) in enumerate(self._parts):
            made = session.run({name: live[name] for name in inputs})
            live = {name: array for name, array in (live | made).items() if last_use.get(name, -1) > index}
            yield {name: made.pop(name) for name in self._wanted & made.keys()}

    def _opened(self, feeds: Tensors) -> list[tuple[Session, list[str]]]:
        parts = cut(self._graph, self._wanted, {name: array.shape for name, array in feeds.items()})
        # Each part's arena would keep that part's tensors, and so all of them.
        return [(self._open(part, arena=len(parts) == 1), [spec.name for spec in part.inputs]) for part in parts]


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
    body.sparse_initializer.extend(graph.outline.graph.sparse_initializer)
    return Graph(graph.around(body), graph.weights)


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
