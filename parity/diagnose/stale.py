"""Telling whether a calibration cache belongs to the graph that it is used with."""

import math
import re
from collections.abc import Sequence

from parity.core.results import Finding
from parity.core.tensors import Tensors
from parity.graph.cached_scales import covered
from parity.graph.calibrate import Histogram, observe
from parity.graph.model import Graph
from parity.graph.quantise import prepare, weighted_layers
from parity.io.calibration_cache import CalibrationCache

_TENSORRT_OWN = re.compile(r"^\(Unnamed Layer|^ONNXTRT_|_output$")
"""Tensors that TensorRT's parser adds, which no ONNX file holds."""
_MISSING, _FOREIGN, _MISFITS = 0.1, 0.25, 0.1
"""The shares that make a cache stale: of layers with no scale, of unknown names, of ranges that do not fit."""
_FIX = "Delete the cache and calibrate again: TensorRT reuses a cache without checking which model wrote it."


def foreign_names(graph: Graph, cache: CalibrationCache, target: str) -> Finding | None:
    """A finding if the cache names other tensors than the graph has."""
    graph = prepare(graph)
    layers, usable = weighted_layers(graph), {layer.name for layer in covered(graph, cache)}
    missing = [layer for layer in layers if layer.name not in usable]
    known = {*graph.producer, *graph.initializers, *(spec.name for spec in graph.inputs)}
    named = [name for name in cache.ranges if name in known or not _TENSORRT_OWN.search(name)]
    foreign = [name for name in named if name not in known]
    if len(missing) <= _MISSING * len(layers) and len(foreign) <= _FOREIGN * len(named):
        return None
    example = f", such as {foreign[0]}" if foreign else ""
    return Finding(
        target=target,
        stage="engine",
        layer=missing[0].name if missing else None,
        cause="stale-calibration",
        message=f"{cache.path.name} was not written for this graph: {len(missing)} of its {len(layers)} weighted "
        f"layers get no scale, and {len(foreign)} of the cache's {len(named)} tensors are not in it{example}.",
        fix=f"{_FIX} If it is of another export of this model, give that file with --onnx.",
        evidence={"layers_without_scale": [layer.name for layer in missing], "unknown_tensors": foreign},
    )


def foreign_ranges(graph: Graph, cache: CalibrationCache, feeds: Sequence[Tensors], target: str) -> Finding | None:
    """A finding if the names fit but many ranges are ones that no calibration of these weights would give.

    A wrong range at the network's input points to other preprocessing instead, which blame names.
    """
    graph = prepare(graph)
    readers = {layer.activation: layer.name for layer in reversed(covered(graph, cache))}
    *_, histograms = observe(graph, reversed(readers), feeds)
    ratios = {name: _misfit(cache, name, histogram) for name, histogram in histograms.items() if histogram.peak}
    misfits = {name: ratio for name, ratio in ratios.items() if ratio != 1}
    if len(misfits) < max(_MISFITS * len(ratios), 2) or any(spec.name in misfits for spec in graph.inputs):
        return None
    worst = max(misfits, key=lambda name: abs(math.log(misfits[name])))
    return Finding(
        target=target,
        stage="engine",
        layer=readers[worst],
        cause="stale-calibration",
        message=f"The names in {cache.path.name} fit, but {len(misfits)} of its {len(ratios)} ranges do not, as if "
        f"it came from other weights: {worst} gets ±{cache.ranges[worst]:.3g} where the model reaches "
        f"{histograms[worst].peak:.3g}.",
        fix=_FIX,
        emulated=True,
        evidence={"ranges": {name: {"cache": cache.ranges[name], "seen": histograms[name].peak} for name in misfits}},
    )


def _misfit(cache: CalibrationCache, name: str, seen: Histogram) -> float:
    """1 for a range that the cache's calibrator could give on like images; else the factor by which it is outside."""
    if cache.calibrator == "minmax":
        low = seen.percentile(99.999) / 1.25
    else:
        low = min(seen.limit("entropy"), seen.percentile(99.9)) / 1.5
    # A few images reach only about half as far as a whole calibration set does.
    limit, high = cache.ranges[name], seen.peak * 3
    return limit / min(max(limit, low), high)
