"""The one layer whose precision costs most, for a target in which none is at fault."""

from collections import defaultdict

from parity.diagnose.blame.ablation import Ablation
from parity.diagnose.blame.sites import Site, State
from parity.diagnose.blame.survey import Reading
from parity.graph.model import WEIGHTED

_TRIED = 4


def costliest(ablation: Ablation, readings: dict[Site, Reading]) -> tuple[str, str] | None:
    """The layer, and a sentence about it. A layer is tried with all that keeping it in float would undo."""
    layers: dict[str, list[Site]] = defaultdict(list)
    for site in ablation.sites:
        learned = [name for name in site.readers if ablation.graph.by_name[name].op_type in WEIGHTED]
        for name in dict.fromkeys(learned or [site.layer]):
            layers[name].append(site)
    likely = sorted(layers, key=lambda name: -sum(readings[site].impact for site in layers[name]))[:_TRIED]
    states: list[State] = [dict.fromkeys(layers[name], "both") for name in likely]
    clean, *alone = ablation.evaluate([{}, *states])
    (target,) = ablation.evaluate([ablation.without()])
    if not alone or not target.distortion > clean.distortion:
        return None
    layer, score = max(zip(likely, alone, strict=True), key=lambda pair: pair[1].distortion)
    share = min((score.distortion - clean.distortion) / (target.distortion - clean.distortion), 1)
    return layer, f"the layer that costs most is {layer}: its rounding alone makes {share:.0%} of the model's error"
