"""Putting a calibration cache's scales on a graph."""

import math

from parity.graph.model import Graph
from parity.graph.quantise import WeightedLayer, insert, prepare, weighted_layers
from parity.io.calibration_cache import CalibrationCache


def covered(graph: Graph, cache: CalibrationCache) -> list[WeightedLayer]:
    """The layers whose input has a usable scale. TensorRT runs the others in float."""
    return [layer for layer in weighted_layers(graph) if 0 < cache.ranges.get(layer.activation, 0) < math.inf]


def apply_cache(graph: Graph, cache: CalibrationCache) -> Graph:
    """A float graph with the cache's scales as Q/DQ on the input of each weighted layer.

    This is an emulation: TensorRT itself picks the layers that run in INT8, and may round other tensors too.
    """
    graph = prepare(graph)
    return insert(graph, covered(graph, cache), cache.ranges)
