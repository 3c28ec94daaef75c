"""The rules for a network's outputs, whether a runtime, a dump or the user's code gave them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from parity.core.case import QUANTISED, Precision
from parity.core.stats import Stats
from parity.measure.dead import ConstantRun
from parity.verdict.limits import finite_error, peak_limit, relative_limit

Parts: TypeAlias = Mapping[str, Stats]
"""The error in each part of the outputs, such as boxes and scores."""

_FEWEST_EMULATED, _MOST_EMULATED = 3, 5
_FEWEST_MISSED, _SHORTEST_RUN = 12, 0.01
"""A quantiser can flatten one weak object, but not this many clear values in a row."""
_QUANTISED_MARGIN, _QUANTISED_FLOOR = 2.0, 0.05
"""A quantised output's error is so large that the usual margin would excuse a dead one."""


class Judgement(NamedTuple):
    problem: str = ""
    limits: Mapping[str, float] = {}
    """On each part's relative error."""
    input: str = ""
    """Where the problem shows."""


def judge_parts(parts: Parts, sound: Sequence[Parts], precision: Precision) -> Judgement:
    """One input's error, against the largest that `sound` deployments have. A quantised one need only be finite."""
    limits: dict[str, float] = {}
    problems: list[str] = []
    for name, stats in parts.items():
        if count := max(stats.actual_nonfinite, stats.reference_nonfinite):
            problems.insert(0, f"{count:,} values of {name} are NaN or infinite")
        if precision in QUANTISED:
            continue
        known = [one[name] for one in sound if name in one]
        limit = limits[name] = relative_limit(stats, max(map(finite_error, known), default=0.0), precision)
        peak = peak_limit(stats, max((one.max_error for one in known), default=0.0), precision)
        if stats.finite_error > limit:
            problems.append(
                f"error in {name} is {stats.finite_error:.2g} of the signal; the limit for {precision} is {limit:.2g}"
            )
        elif stats.max_error > peak:
            problems.append(
                f"one value of {name} is off by {stats.max_error:.3g}; the limit for {precision} is {peak:.2g}"
            )
    return Judgement(next(iter(problems), ""), limits)


def judge_outputs(
    errors: Mapping[str, Parts], precision: Precision, emulate: Callable[[str], Parts] | None
) -> Judgement:
    """Every input's error. `emulate` gives a sound deployment's on one input, and is asked only where it has to be.

    The worst input that is beyond the limits so far is emulated next, so none fails but against its own emulation. One
    emulation can be lucky where a single object makes most of the error, so a failure takes several.
    """
    sound: dict[str, Parts] = {}
    worst_first = sorted(errors, key=lambda name: -sum(stats.relative_error for stats in errors[name].values()))
    while True:
        judged = (judge_parts(errors[name], [*sound.values()], precision)._replace(input=name) for name in worst_first)
        first = next(judged)
        beyond = first if first.problem else next((one for one in judged if one.problem), None)
        if beyond is None:
            return first._replace(input="")
        not_finite = any(stats.actual_nonfinite for stats in errors[beyond.input].values())
        others = worst_first[:_FEWEST_EMULATED]
        waiting = [name for name in (beyond.input, *others) if name not in sound]
        if emulate is None or not_finite or not waiting or len(sound) > _MOST_EMULATED:
            return beyond
        sound[waiting[0]] = emulate(waiting[0])


def judge_repeat(parts: Parts, usual: Sequence[Parts], precision: Precision) -> str:
    """The error at another shape or in another slot of a batch, against what the same engine `usual`ly has."""
    for name, stats in parts.items():
        known = [each[name] for each in usual if name in each]
        if stats.actual_nonfinite and not any(each.actual_nonfinite for each in known):
            return f"{stats.actual_nonfinite:,} values of {name} are NaN or infinite"
        expected = max(map(finite_error, known), default=0.0)
        limit = relative_limit(stats, expected, precision)
        if precision in QUANTISED:
            limit = min(limit, _QUANTISED_MARGIN * expected + _QUANTISED_FLOOR)
        if stats.finite_error > limit:
            return f"error in {name} is {stats.finite_error:.2g} of the signal (limit {limit:.2g})"
    return ""


def is_dead(run: ConstantRun) -> bool:
    return run.missed >= _FEWEST_MISSED and run.share >= _SHORTEST_RUN
