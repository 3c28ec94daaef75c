"""Holding a drop to its limit."""

from parity.core.accuracy import Decision
from parity.core.results import Drop

RUN_LIMIT = 0.02
"""What `parity run` allows, unless `--max-drop` is given."""
MOST_VIEWS = 64


def views_wanted(drop: Drop, limit: float) -> int:
    """How many views in all the estimate should rest on. No more than it has, once the answer is clear."""
    clear = drop.high <= limit or drop.low > limit
    return drop.views if clear else min(2 * drop.views, max(MOST_VIEWS, drop.views))


def judge_drop(drop: Drop, limit: float) -> Decision:
    """For an estimate that will get no more views."""
    return "fail" if drop.value > limit else "pass"
