"""Judging a quantised target on few images, where its loss alone cannot tell a fault from chance.

One box that flips moves the loss on one image by more than a wrong scale may. So a target fails only if it is far
worse than a sound quantisation, or if a scale that does not fit its values is shown to do much of the harm.
"""

from parity.diagnose.blame.ablation import Ablation
from parity.diagnose.blame.search import MATERIAL, convicts
from parity.diagnose.blame.sites import Site
from parity.diagnose.blame.survey import survey
from parity.diagnose.blame.symptoms import Symptom, symptoms
from parity.verdict.chance import far_worse

HALF = 0.5


def screen(ablation: Ablation) -> tuple[str | None, str | None]:
    """What is provably wrong with the scales, or else a note on any that are wrong but harmless here.

    It takes no gradients, and intervenes only on a symptom.
    """
    found = symptoms(ablation, survey(ablation, gradients=False))
    if problem := _problem(ablation, found):
        return problem, None
    # A range is too wide for any image that happens to leave its layer idle.
    odd = [site for site, mark in found.items() if mark.gross and (site.weights or mark.kind != "oversize")]
    if not odd:
        return None, None
    more = f" (and {len(odd) - 1} more)" if len(odd) > 1 else ""
    return None, f"{odd[0].layer}{more}: {found[odd[0]].text}; that does little harm on these images, but may on others"


def _problem(ablation: Ablation, found: dict[Site, Symptom]) -> str | None:
    (clean,) = ablation.evaluate([{}])
    unexplained = clean.loss >= 2 * MATERIAL and not ablation.unpaired
    if not found and not unexplained:
        return None
    (target,) = ablation.evaluate([ablation.without()])
    if target.loss < MATERIAL:
        return None
    if unexplained and clean.distortion >= HALF * target.distortion:
        return "it differs even with its quantisers undone"
    harm = target.distortion - clean.distortion
    gross = [site for site, symptom in found.items() if symptom.gross]
    shared = [site for site, symptom in found.items() if symptom.kind == "shared"]
    for sites in filter(None, (gross, shared)):
        if convicts(
            ablation.evaluate([dict.fromkeys(sites, "both")])[0], target, clean, [found[site] for site in sites]
        ):
            return "a scale does not fit its values"
    if clipped := [site for site, symptom in found.items() if symptom.kind == "clipped"]:
        (alone,) = ablation.evaluate([dict.fromkeys(clipped, "clipping")])
        if alone.loss - clean.loss >= MATERIAL and alone.distortion - clean.distortion >= HALF * harm:
            # Clipping buys finer steps, and is a fault only if ranges that hold everything do clearly better.
            wider = {site: factor for site in clipped if (factor := found[site].refit)}
            (refitted,) = ablation.evaluate([{**ablation.without(clipped), **wider}])
            if far_worse(harm, refitted.distortion - clean.distortion, target.images):
                return "its scales clip"
    return None
