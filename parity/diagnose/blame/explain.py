"""Culprits, and the loss that has none, put into words."""

import math
from typing import Any

import torch

from parity.core.case import QUANTISED
from parity.core.results import Finding
from parity.core.words import plural
from parity.diagnose.blame.ablation import Score
from parity.diagnose.blame.search import MATERIAL, Culprit, CulpritSearch
from parity.diagnose.blame.sites import Mode, Site, State, origin

_CAUSES = {
    "overflow": ("fp16-overflow", "Keep {what} in FP32, or use BF16."),
    "input": ("calibration-input", "Calibrate again, on inputs preprocessed exactly as they are in production."),
    "shared": ("shared-scale", "Keep {what} in float, or give each range a scale of its own."),
    "clipped": ("clipping", "Calibrate {what} with min-max."),
    "oversize": ("sensitive-layer", "Calibrate {what} again on typical inputs, or keep it in float."),
    "misfit": ("weights", "Quantise {what} again from the reference's weights."),
    "mismatch": ("unknown", "Give the Q and DQ nodes of {what} the same positive scale and zero point."),
    "per-tensor": ("shared-scale", "Quantise weights per channel."),
    "tail": ("sensitive-layer", "Leave everything after the last learned layers in float."),
    "": ("sensitive-layer", "Keep {what} in {wide}."),
}
_GROUPS = {
    "clipped": "{count} scales are too small, and cut off the largest values",
    "oversize": "{count} scales are far too large for their values",
    "shared": "{count} scales each serve both large and very small values",
    "misfit": "the weights of {count} layers are not the reference's",
    "per-tensor": "the weights of {count} layers have one scale for all their channels",
    "tail": "{count} tensors after the last learned layers are quantised",
}
_VISIBLE_DROP = 0.005
LEADS = 0.3
"""A group is named after a member that does this share of its harm, and more than equal members' errors would."""


def explain(search: CulpritSearch, culprit: Culprit) -> Finding:
    suspect, graph = culprit.suspect, search.ablation.graph
    site = _leader(search, culprit)
    symptom = search.symptoms.get(site) if site else None
    kind = suspect.group or (symptom.kind if symptom else "")
    cause, fix = _CAUSES[kind]
    others = len(suspect.sites) - 1
    if suspect.group in _GROUPS:
        text = _GROUPS[kind].format(count=others + 1) + (". This layer does the most harm" if site else "")
        cause = "unknown" if kind == "oversize" else cause
    else:
        assert site is not None
        text = symptom.text if symptom else _plain(site, search.readings[site].relative_error)
        if others:
            text += f"; {plural(others, 'more tensor')} must be fixed with it"
    layer = site.layer if site else None
    if site and kind == "shared" and search.readings[site].parts:
        joiner = origin(graph, site.tensor, through_movers=True)
        layer = layer if joiner is None else joiner.name
    what = "these layers" if others else "this layer's weights" if site and site.weights else "this layer"
    evidence: dict[str, Any] = {
        "kind": suspect.sites[0].kind,
        "symptom": kind if kind not in ("per-tensor", "tail") else "",
        "layers": list(dict.fromkeys(member.layer for member in suspect.sites)),
        "loss_alone": culprit.alone.loss,
        "loss_before": culprit.before.loss,
        "loss_after": culprit.after.loss,
        "recovered": culprit.before.loss - culprit.after.loss,
        "drop_before": search.ablation.drop(search.ablation.without(culprit.earlier)),
        "drop_after": search.ablation.drop(search.ablation.without([*culprit.earlier, *suspect.sites])),
        "inputs": search.ablation.used,
    }
    if site:
        evidence |= _details(search, site)
    if site and not others and site.quantiser is not None and site.quantiser.scale is not None:
        evidence |= _split(search, site)
        if not kind and evidence["loss_clipping_only"] > max(2 * evidence["loss_rounding_only"], MATERIAL):
            (cause, fix), text = _CAUSES["clipped"], "its scale cuts off the few large values that matter"
    message = f"{text}. {_recovery(search, culprit, evidence['drop_before'], evidence['drop_after'])}"
    fix = fix.format(what=what, wide="FP32" if site and site.dtype else "float")
    return _finding(layer, cause, message, fix, evidence)


def _leader(search: CulpritSearch, culprit: Culprit) -> Site | None:
    sites = culprit.suspect.sites
    if culprit.suspect.group not in _GROUPS:
        return next((s for s in sites if s in search.symptoms and search.symptoms[s].kind == "input"), sites[0])
    likely = [site for site in search.ranked if site in sites][:2]
    likely += [site for site in sites if site in search.tried and site not in likely]
    scores = search.ablation.alone(likely)
    worst, score = max(zip(likely, scores, strict=True), key=lambda pair: pair[1].distortion)
    stands_out = search.harm(score) >= max(LEADS, 1.3 / math.sqrt(len(sites))) * search.harm(culprit.alone)
    return worst if stands_out else None


def _plain(site: Site, error: float) -> str:
    name = {torch.float16: "FP16", torch.bfloat16: "BF16"}.get(site.dtype)  # type: ignore[arg-type]
    what = "weights" if site.weights else "output"
    how = f"rounding its {what} to {name}" if name else f"quantising its {what}"
    return f"{how} makes an error of {error:.2%}, and the results are sensitive to it"


def _recovery(search: CulpritSearch, culprit: Culprit, drop_before: float, drop_after: float) -> str:
    """What the culprit costs, as a sentence."""
    ablation, before, after = search.ablation, culprit.before.loss, culprit.after.loss
    unit, on = (
        ablation.pipeline.unit,
        f"On {plural(ablation.used, 'input')}" if ablation.whole else f"On the {ablation.used} worst inputs",
    )
    if after > before - MATERIAL / 2:
        return (
            f"{on}, this fault alone changes the {unit} by {culprit.alone.loss:.0%}. "
            "Other faults do harm too, so fix them together"
        )
    fix = f"{on}, fixing this{' as well' if culprit.earlier else ''}"
    if ablation.figure and drop_before - drop_after >= _VISIBLE_DROP:
        return f"{fix} lowers the estimated drop in {ablation.figure} from {drop_before:.3f} to {drop_after:.3f}"
    return f"{fix} leaves the {unit} {after:.0%} different from the reference's, instead of {before:.0%}"


def _details(search: CulpritSearch, site: Site) -> dict[str, Any]:
    reading = search.readings[site]
    details: dict[str, Any] = {"tensor": site.tensor, "readers": list(dict.fromkeys(site.readers))}
    if not site.weights and abs(reading.peak) < float("inf"):
        details["values"] = [reading.low, reading.high]
    if site.quantiser is not None and site.quantiser.scale is not None:
        details["scale"] = float(site.quantiser.scale.max())
    return details


def _split(search: CulpritSearch, site: Site) -> dict[str, float]:
    reading, limits = search.readings[site], site.quantiser.range if site.quantiser else None
    inside = not site.weights and limits and limits[0].max() <= reading.low and reading.high <= limits[1].min()
    states: list[State] = [{}, {site: "both"}] if inside else [{site: "clipping"}, {site: "rounding"}]
    _, clipping, rounding = search.ablation.evaluate([{}, *states])
    return {"loss_clipping_only": clipping.loss, "loss_rounding_only": rounding.loss}


def spread_thin(search: CulpritSearch) -> Finding:
    """What is left once the culprits are undone, split by kind of error."""
    ablation = search.ablation
    live = [site for site in ablation.sites if site not in search.undone]
    weights, activations = [s for s in live if s.weights], [s for s in live if not s.weights]
    kinds: dict[str, tuple[list[Site], Mode]] = {
        "weights": (weights, "both"),
        "rounding": (activations, "rounding"),
        "clipping": (activations, "clipping"),
    }
    scores: dict[str, Score] = {
        name: ablation.evaluate([dict.fromkeys(sites, mode)])[0] for name, (sites, mode) in kinds.items()
    }
    layers = {site.layer for site in live}
    message = (
        f"no single layer is to blame: {len(layers)} layers each add a small error. On the "
        f"{plural(ablation.used, 'input')} that blame used, the {ablation.pipeline.unit} differ by "
        f"{search.left.loss:.0%}{' after the fixes above' if search.undone else ''}. "
        "Alone, rounding the weights changes them by "
        f"{scores['weights'].loss:.0%}, rounding the activations by {scores['rounding'].loss:.0%}, and clipping "
        f"those by {scores['clipping'].loss:.0%}"
    )
    worst = max(scores, key=lambda name: scores[name].distortion)
    fix = "Use a wider precision."
    if ablation.graph.precision in QUANTISED:
        fix = "Run `parity repair` to find the fewest layers to keep in float."
    evidence = {"loss": search.left.loss} | {f"loss_{name}_only": score.loss for name, score in scores.items()}
    return _finding(None, "clipping" if worst == "clipping" else "unknown", message, fix, evidence)


def other_weights(search: CulpritSearch) -> Finding:
    """For a target that loses as much without its rounding, because its weights are not the reference's."""
    ablation, layers = search.ablation, search.ablation.other_weights
    message = (
        f"the weights of {plural(len(layers), 'layer')}, from this one on, are not the reference's. Even with float "
        f"activations, the {ablation.pipeline.unit} differ by {search.clean.loss:.0%}"
    )
    fix = (
        "Quantise the reference's checkpoint. If the model was trained further, measure it with `parity gate --labels`."
    )
    evidence = {"layers": layers, "symptom": "misfit", "loss_alone": search.clean.loss}
    return _finding(layers[0], "weights", message, fix, evidence)


def _finding(layer: str | None, cause: str, message: str, fix: str, evidence: dict[str, Any]) -> Finding:
    return Finding(
        target="", stage="engine", layer=layer, cause=cause, message=message, fix=fix, emulated=True, evidence=evidence
    )
