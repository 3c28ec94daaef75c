"""The whole of blame, from a target to findings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from parity.core.results import Finding
from parity.core.tensors import Sample, Trace
from parity.diagnose.blame.ablation import Ablation
from parity.diagnose.blame.costliest import costliest
from parity.diagnose.blame.explain import explain, other_weights, spread_thin
from parity.diagnose.blame.search import MATERIAL, Culprit, CulpritSearch
from parity.diagnose.blame.sites import Site
from parity.diagnose.blame.survey import Reading, impacts, survey
from parity.diagnose.blame.symptoms import symptoms
from parity.graph.model import Graph
from parity.stages.base import Pipeline


@dataclass(frozen=True)
class Blame:
    findings: list[Finding]
    """Worst first, with `target` and `module` left for the caller."""
    impact: dict[str, float]
    """Each node's estimated share of the harm."""
    notes: list[str]
    loss: float
    """The target's, as replayed."""
    float_loss: float
    """With every site undone: what precision does not explain."""


def blame(
    reference: Graph, target: Graph, pipeline: Pipeline, cases: Sequence[tuple[Sample, Trace]], device: str = "cpu"
) -> Blame:
    """Name the layers whose precision costs `target` its results. Each case holds the reference's trace."""
    return blame_on(Ablation(reference, target, pipeline, cases, device))


def blame_on(ablation: Ablation, failed: bool = False) -> Blame:
    """`failed` says that the loss is known to be too high, so that even a usual one needs an account."""
    for whole in ablation.rounds():
        readings = survey(ablation)
        search = CulpritSearch(ablation, readings, symptoms(ablation, readings), failed)
        if whole or search.has_lead:
            culprits = search.run()
            if whole or _is_clear(search, culprits):
                return _blame(search, culprits, failed)
    raise AssertionError("the last round has every case")


def _is_clear(search: CulpritSearch, culprits: list[Culprit]) -> bool:
    """Whether culprits with symptoms did most of the harm, so that more cases would not change the answer."""
    recovered = search.harm(search.left) <= search.harm(search.target) / 2
    return bool(culprits) and recovered and search.left.loss <= search.target.loss - 3 * MATERIAL


def _blame(search: CulpritSearch, culprits: list[Culprit], failed: bool) -> Blame:
    readings, findings = search.readings, [explain(search, culprit) for culprit in culprits]
    if search.clean.loss >= max(search.left.loss / 2, MATERIAL):
        findings += [other_weights(search)] if failed and search.ablation.other_weights else []
    elif search.ablation.whole and (search.left.loss > search.usual or (failed and not findings)):
        findings += [spread_thin(search)] if search.clean.loss < search.left.loss / 2 else []
    notes = _notes(search)
    if not any(finding.layer for finding in findings) and (found := costliest(search.ablation, readings)):
        notes.append(found[1])
        for finding in findings[:1]:
            finding.evidence["costliest"] = found[0]
    return Blame(findings, impacts(readings), notes, search.target.loss, search.clean.loss)


def _notes(search: CulpritSearch) -> list[str]:
    ablation, notes = search.ablation, []
    if search.clean.loss >= MATERIAL:
        notes.append(
            f"even with all its layers in float, its {ablation.pipeline.unit} differ by {search.clean.loss:.0%}"
        )
    if ablation.unpaired:
        notes.append(
            f"the reference has no float weights for {len(ablation.unpaired)} layers (first {ablation.unpaired[0]}), "
            "so those weights were not tested"
        )
    if fallbacks := ablation.replay.fallbacks:
        notes.append(f"{len(fallbacks)} nodes (first {fallbacks[0]}) ran through ONNX Runtime, which slows blame")
    return notes + _headroom(search.readings)


def _headroom(readings: dict[Site, Reading]) -> list[str]:
    largest = torch.finfo(torch.float16).max
    peaks = {s.layer: r.peak for s, r in readings.items() if s.kind == "rounding" and s.dtype == torch.float16}
    nearest = sorted((name for name, peak in peaks.items() if 0 < peak <= largest), key=lambda name: -peaks[name])[:3]
    listed = ", ".join(f"{name} {math.floor(10 * largest / peaks[name]) / 10:,g}x" for name in nearest)
    return [f"these layers are nearest to overflowing FP16, with this much headroom: {listed}"] if nearest else []
