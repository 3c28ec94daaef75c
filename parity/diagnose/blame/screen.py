"""Faults that a quantised target's drop can hide on few inputs: a scale that does not fit, and is shown to do harm."""

from parity.diagnose.blame.ablation import Ablation
from parity.diagnose.blame.search import MATERIAL, convicts
from parity.diagnose.blame.sites import Site, State
from parity.diagnose.blame.survey import survey
from parity.diagnose.blame.symptoms import Symptom, symptoms
from parity.graph.adapted import is_widespread
from parity.verdict.chance import far_worse

HALF = 0.5
_CHOSEN_DROP = 0.02
"""A calibrator may clip or share a scale on purpose. That is a fault only if it adds this much to the drop."""


def screen(ablation: Ablation, adapted: bool = False) -> tuple[str | None, str | None]:
    """What is provably wrong with the scales, or else a note on any that are wrong but harmless here.

    It intervenes only on a symptom. The first cases can clear a target, but it takes all to fail one.
    A model whose weights were `adapted` has biases to match them, so it need not be right with its rounding undone.
    """
    for whole in ablation.rounds():
        found = _own_faults(ablation, symptoms(ablation, survey(ablation, gradients=False)))
        problem = _problem(ablation, found, adapted)
        if problem and whole:
            return problem, None
        # A range is too wide for any input that happens to leave its layer idle.
        odd = [site for site, mark in found.items() if mark.gross and (site.weights or mark.kind != "oversize")]
        if not problem and not odd and not _may_harm(ablation, found):
            break
    if not odd:
        return None, None
    more = f" (and {len(odd) - 1} more)" if len(odd) > 1 else ""
    return None, f"{odd[0].layer}{more}: {found[odd[0]].text}; that does little harm on these inputs, but may on others"


def _own_faults(ablation: Ablation, found: dict[Site, Symptom]) -> dict[Site, Symptom]:
    """Weights that differ throughout the model were trained further, and only their drop can judge them."""
    misfits = [site for site, symptom in found.items() if symptom.kind == "misfit"]
    if is_widespread(len(misfits) + len(ablation.unpaired), sum(bool(site.weights) for site in ablation.sites)):
        return {site: symptom for site, symptom in found.items() if site not in misfits}
    return found


def _may_harm(ablation: Ablation, found: dict[Site, Symptom]) -> bool:
    """Whether the gross symptoms change the results enough to be tried on more cases."""
    gross: State = {site: "both" for site, symptom in found.items() if symptom.gross}
    clean, alone = ablation.evaluate([{}, gross])
    return alone.loss - clean.loss >= MATERIAL / 2


def _problem(ablation: Ablation, found: dict[Site, Symptom], adapted: bool) -> str | None:
    (clean,) = ablation.evaluate([{}])
    unexplained = clean.loss >= 2 * MATERIAL and not (adapted or ablation.unpaired or ablation.other_weights)
    if not found and not unexplained:
        return None
    (target,) = ablation.evaluate([ablation.without()], with_drop=True)
    if target.loss < MATERIAL:
        return None
    if unexplained and clean.distortion >= HALF * target.distortion:
        return "it differs even with all its layers in float"

    def proven(sites: list[Site]) -> bool:
        marks = [found[site] for site in sites]
        return bool(sites) and convicts(ablation.evaluate([dict.fromkeys(sites, "both")])[0], target, clean, marks)

    if any(mark.bulk for mark in found.values()) or proven([site for site, mark in found.items() if mark.gross]):
        return "a scale does not fit its values"
    if (drop := ablation.drop(ablation.without())) < _CHOSEN_DROP:
        return None
    shared = [site for site, symptom in found.items() if symptom.kind == "shared"]
    if proven(shared) and drop - ablation.drop(ablation.without(shared)) >= _CHOSEN_DROP:
        return "a scale does not fit its values"
    if clipped := [site for site, symptom in found.items() if symptom.kind == "clipped"]:
        (alone,), harm = ablation.evaluate([dict.fromkeys(clipped, "clipping")]), target.distortion - clean.distortion
        if alone.loss - clean.loss >= MATERIAL and alone.distortion - clean.distortion >= HALF * harm:
            # Clipping buys finer steps, and is a fault only if ranges that hold everything do clearly better.
            wider = {**ablation.without(clipped), **{site: f for site in clipped if (f := found[site].refit)}}
            (refitted,) = ablation.evaluate([wider], with_drop=True)
            clearly = far_worse(harm, refitted.distortion - clean.distortion, target.images)
            if clearly and drop - ablation.drop(wider) >= _CHOSEN_DROP:
                return "its scales cut off values"
    return None
