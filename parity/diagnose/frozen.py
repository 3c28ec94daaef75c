"""Finding the node that ties a graph to the shape that it was exported at."""

from dataclasses import dataclass, field

import torch
from onnx import NodeProto

from parity.core.tensors import Tensors
from parity.graph.model import Graph
from parity.graph.replay import Replay

_SIZED = ("Reshape", "Resize", "Expand")
"""Operators that are told their output's shape."""


@dataclass(frozen=True)
class Frozen:
    node: str
    what: str


@dataclass
class Walk:
    """The shape of each activation in one run, up to the node that could not take its inputs."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    stuck: NodeProto | None = None

    @classmethod
    def of(cls, replay: Replay, feeds: Tensors) -> "Walk":
        walk = cls({name: array.shape for name, array in feeds.items()})
        try:
            with torch.no_grad():
                replay.run(feeds, lambda name, tensor: walk.shapes.__setitem__(name, tuple(tensor.shape)))
        except Exception:  # Each operator refuses a shape in its own way.
            live = (node for node in replay.graph.nodes if node.output[0] in replay.graph.activations)
            walk.stuck = next((node for node in live if node.output[0] not in walk.shapes), None)
        return walk


def find_frozen(graph: Graph, good: Walk | None, bad: Walk) -> Frozen | None:
    """What fails to follow the input from a shape at which `graph` is right, if one is known, to a wrong one."""
    for node in graph.nodes:
        if good and node.op_type in _SIZED and node.output[0] in bad.shapes and node.input[0] in bad.shapes:
            source, result = node.input[0], node.output[0]
            if _lags(node, good.shapes[source], good.shapes[result], bad.shapes[source], bad.shapes[result]):
                shapes = f"{list(bad.shapes[source])} into {list(bad.shapes[result])}"
                return Frozen(node.name, f"this {node.op_type} has a size fixed at export, and turns {shapes}")
    return None if bad.stuck is None else _refusal(graph, bad.stuck, bad)


def _refusal(graph: Graph, node: NodeProto, bad: Walk) -> Frozen | None:
    """A node that cannot take its inputs is at fault itself if one of its sizes is a constant."""
    given = [list(bad.shapes[name]) for name in node.input if name in bad.shapes]
    if node.op_type in (*_SIZED, "Split") and given:
        return Frozen(node.name, f"this {node.op_type} has a size fixed at export, which {given[0]} does not fit")
    for name in node.input:
        grid = graph.constant(name)
        if grid is not None and grid.size > 1 and given:
            return Frozen(
                node.name, f"this {node.op_type} has a constant {list(grid.shape)} from export, and now gets {given[0]}"
            )
    return None


def _lags(
    node: NodeProto, was: tuple[int, ...], made: tuple[int, ...], now: tuple[int, ...], makes: tuple[int, ...]
) -> bool:
    """Whether a node that took `was` to `made` does something else when it takes `now` to `makes`."""
    if node.op_type != "Reshape":
        return was != now and made == makes
    # A -1 lets a Reshape swallow a change of size without complaint, in a leading axis that it used to leave alone.
    # Ones prove nothing alone: [1,N,C] to [1,C] may rightly become [2,N,C] to [2N,C].
    kept = next((axis for axis, (a, b) in enumerate(zip(was, made, strict=False)) if a != b), min(len(was), len(made)))
    if now[:kept] != makes[:kept] and (makes[0] == made[0] or now[0] == was[0]):
        return True
    # Sizes that it passed on by value, such as height and width, must still be passed on.
    return made == makes and any(a != b and a in made and b not in makes for a, b in zip(was, now, strict=True))
