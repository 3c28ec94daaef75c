"""Holding an estimated drop to its limit. `benchmarks.verdicts` measures how often these rules are wrong."""

from parity.core.accuracy import Decision
from parity.core.results import Drop

RUN_LIMIT = 0.02
"""What `parity run` allows, unless `--max-drop` is given."""
MOST_VIEWS = 64
MOST_VIEWS_EACH = 8
"""More views of one input tell little that is new."""

_VIEWS_PER_INTERVAL = 8
"""On this many views, further ones may move the estimate anywhere in its interval; on more, by a smaller share."""
_NEAR, _ENOUGH_VIEWS = 0.5, 32
"""On fewer views than this, an interval that reaches down to this share of the limit leaves a drop undecided."""


def views_wanted(drop: Drop, limit: float) -> int:
    """How many views in all the estimate should rest on: no more than it has, once more would not change the answer."""
    share = min(_VIEWS_PER_INTERVAL / max(drop.views, 1), 1.0)
    end = drop.high if drop.value <= limit else drop.low
    reach = drop.value + share * (end - drop.value)
    if (reach <= limit) == (drop.value <= limit) and judge_drop(drop, limit) != "undecided":
        return drop.views
    return max(drop.views, min(2 * drop.views, MOST_VIEWS, MOST_VIEWS_EACH * drop.inputs))


def judge_drop(drop: Drop, limit: float) -> Decision:
    """For an estimate that will get no more views."""
    if drop.value <= limit:
        return "pass"
    return "undecided" if drop.low <= _NEAR * limit and drop.views < _ENOUGH_VIEWS else "fail"


def may_hide_flips(drop: Drop, limit: float) -> bool:
    """Whether a count is within the limit only because there were few choices to flip."""
    return drop.counted and _NEAR * drop.high > limit
