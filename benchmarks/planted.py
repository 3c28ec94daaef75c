"""Faults drawn at random for the benchmark of inference from outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parity.graph.model import Graph
from parity.graph.quantise import default_layers
from tests import engines

KINDS = ("gains", "scale", "bias", "dense", "activation", "clip", "resize")


@dataclass(frozen=True)
class Planted:
    kind: str
    layer: str
    graph: Graph
    """In float, with the fault."""
    loss: float = 0.0
    """How far it alone changes the final results, once that is measured."""


def draw(graph: Graph, kind: str, random: np.random.Generator, ranges: dict[str, float]) -> Planted | None:
    """`None` if the node that was drawn cannot have this kind of fault."""
    layers = default_layers(graph)
    layer = layers[random.integers(len(layers))]
    name, shape, size = layer.name, layer.values.shape, float(np.exp(random.uniform(np.log(0.05), np.log(0.5))))

    def changed(slot: int, change: Callable[[np.ndarray], np.ndarray]) -> Planted:
        return Planted(kind, name, engines.with_constant(graph, name, slot, change))

    if kind == "gains":
        return changed(1, lambda w: w * np.exp(size * random.standard_normal((shape[0], *[1] * (len(shape) - 1)))))
    if kind == "scale":
        return changed(1, lambda w: w * np.exp(size * random.choice([-1, 1])))
    if kind == "bias":
        return changed(2, lambda b: b * random.choice([0, 0.5, 0.8, 1.25, 2]))
    if kind == "dense":
        return changed(1, lambda w: w + size * w.std() * random.standard_normal(shape))
    if kind == "clip":
        return Planted(kind, name, engines.with_clip(graph, name, ranges[layer.activation] / random.uniform(8, 24)))
    if kind == "resize":
        resizes = [node for node in graph.nodes if node.op_type == "Resize"]
        if not resizes:
            return None
        node, where = (
            resizes[random.integers(len(resizes))],
            random.choice(["half_pixel", "asymmetric", "align_corners"]),
        )
        wrong = engines.with_node(
            graph, node.name, "Resize", node.input, mode="linear", coordinate_transformation_mode=where
        )
        return Planted(kind, node.name, wrong)
    after = {node.op_type for node in graph.consumers[graph.by_name[name].output[0]]}
    if after.isdisjoint({"Relu", "Mul"}):
        return None
    op = random.choice(["LeakyRelu", "Identity", "HardSwish", *(["Relu"] if "Mul" in after else [])])
    return Planted(
        kind, name, engines.with_activation(graph, name, op, **({"alpha": 0.1} if op == "LeakyRelu" else {}))
    )
