"""A target whose INT8 scales come from a calibration cache."""

from parity.core.results import Finding, Target
from parity.diagnose.stale import foreign_names, foreign_ranges
from parity.graph.cached_scales import covered
from parity.graph.quantise import prepare, weighted_layers
from parity.models.reference import Feeds, Reference
from parity.models.source import ModelSource


def cache_findings(reference: Reference, failing: bool, target: Target) -> list[Finding]:
    """Label the target as an emulation, and tell whether the cache is stale. Nothing if there is no cache."""
    source = ModelSource(reference)
    cache = source.calibration_cache
    if cache is None:
        return []
    graph = prepare(source.deployed or reference.graph)
    target.emulated = True
    target.notes.append(
        f"emulated: the scales in {cache.path.name} were put on {len(covered(graph, cache))} of "
        f"{len(weighted_layers(graph))} weighted layers as Q/DQ; TensorRT picks its INT8 layers itself"
    )
    if stale := foreign_names(graph, cache, target.name):
        return [stale]
    feeds = Feeds(reference.samples[: reference.case.calibration_count], reference.input_stage, graph.named)
    stale = foreign_ranges(graph, cache, feeds, target.name)
    if stale and not failing:
        target.notes.append(stale.message)
    return [stale] if stale and failing else []
