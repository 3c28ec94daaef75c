"""Choosing among rules of selection that all fit. A few images often fit several, and then none may be named.

A rule's odds are how common its mistakes are, times the share of their usual settings that fit.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from parity.diagnose.causes.base import Cause

RARE = 0.01
_FEW = 40
_SURE = 0.75
_WORTH_A_WORD = 0.01

_USUAL_IOUS = {0.3: 1, 0.4: 2, 0.45: 8, 0.5: 5, 0.6: 2, 0.65: 1, 0.7: 3}
_USUAL_SCORES = {0.001: 1, 0.01: 1, 0.05: 1, 0.1: 2, 0.2: 2, 0.25: 4, 0.3: 3, 0.35: 1, 0.4: 3, 0.45: 2, 0.5: 6, 0.6: 1}


class Rule(NamedTuple):
    causes: tuple[Cause, ...]
    odds: float
    rare: bool = False


def _share(usual: dict[float, int], highest: float, low: float, high: float) -> float:
    """Of the thresholds that people set, those from `low` to `high`. Half lie anywhere up to `highest`."""
    listed = sum(count for value, count in usual.items() if low <= value <= high) / sum(usual.values())
    return (listed + max(min(high, highest) - max(low, 0), 1e-3)) / 2


def iou_threshold(low: float, high: float) -> float:
    return 0.2 * _share(_USUAL_IOUS, 0.93, low, high)


def score_threshold(low: float, high: float) -> float:
    return 0.2 * _share(_USUAL_SCORES, 0.75, low, high)


def cap(count: int) -> float:
    return 0.01 if count <= 5 or count % 10 == 0 or count.bit_count() == 1 else 0.002


def _credible(rule: Rule, boxes: int) -> bool:
    """A far-fetched rule, or one of three causes, fits a few boxes by chance."""
    return rule.odds > 10 ** (-3 - boxes / 10) and (len(rule.causes) < 3 or boxes >= _FEW)


def likeliest(rules: Sequence[Rule], stage: str, boxes: int) -> list[Cause] | None:
    """The causes that the likely rules agree on, and an `unknown` of `stage` that lists them if they disagree.

    `boxes` is how many came out. `None` if no rule is credible.
    """
    # A further mistake that would leave no mark on these images is no rival.
    names = [{cause.name for cause in rule.causes} for rule in rules]
    rules = [
        rule
        for rule, own in zip(rules, names, strict=True)
        if not any(fewer < own and other.odds >= rule.odds for other, fewer in zip(rules, names, strict=True))
    ]
    if common := [rule.odds for rule in rules if not rule.rare and len(rule.causes) < 3]:
        # Among so many rare rules one often fits by chance, so it never overrules a common one.
        rules = [rule._replace(odds=min(rule.odds, max(common))) if rule.rare else rule for rule in rules]
    if not any(_credible(rule, boxes) for rule in rules):
        return None
    rules = [rule for rule in rules if len(rule.causes) < 3 or _credible(rule, boxes)]
    best, total, belief = max(rules, key=lambda rule: rule.odds), sum(rule.odds for rule in rules), dict[str, float]()
    for rule in rules:
        for name in dict.fromkeys(cause.name for cause in rule.causes):
            belief[name] = belief.get(name, 0) + rule.odds / total
    sure = [cause for cause in best.causes if belief[cause.name] >= _SURE]
    rivals = [name for name in sorted(belief, key=lambda name: -belief[name]) if _WORTH_A_WORD <= belief[name] < _SURE]
    if len(sure) == len(best.causes):
        more = f" (these images would fit {' or '.join(rivals)} too)" * bool(rivals)
        return [*sure[:-1], replace(sure[-1], message=sure[-1].message + more)]
    ranked = [cause for rule in sorted(rules, key=lambda rule: -rule.odds) for cause in rule.causes]
    words = [next(cause.message for cause in ranked if cause.name == name) for name in rivals[:3]]
    message = f"these images fit more than one mistake: {'; or '.join(words)}"
    fix = "Run it on more images, with crowds of overlapping objects, to tell them apart."
    return [*sure, Cause(stage, "unknown", message, fix, {"rivals": [name for name in rivals if name != "unknown"]})]
