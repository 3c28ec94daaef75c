"""How many of a plan's groups have to stay in float."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from parity.core.repair import ROOM, CurvePoint
from parity.diagnose.judge import Measure
from parity.diagnose.repair.plans import Plan

LEAST_SHARE = 0.1
"""A model with less than this in the low precision is a float model, not a repair."""
_STEP = 0.03


class FloatLayerSearch:
    """A candidate is a count: that many of the plan's first groups are kept in float."""

    def __init__(self, plan: Plan, measure: Measure, costs: Mapping[str, int], max_drop: float) -> None:
        self.plan, self._measure, self._costs, self._max_drop = plan, measure, costs, max_drop
        self._trials: dict[int, CurvePoint] = {}

    @cached_property
    def _order(self) -> list[list[str]]:
        return self.plan.rank()

    @cached_property
    def most(self) -> int:
        return max((count for count in range(len(self._order) + 1) if self.share(count) >= LEAST_SHARE), default=0)

    def kept(self, count: int) -> list[str]:
        groups = self._order[:count] if count else []
        return [*self.plan.always, *(name for group in groups for name in group)]

    def share(self, count: int) -> float:
        low = self.plan.layers.difference(self.kept(count))
        total = sum(self._costs.values())
        return sum(cost for name, cost in self._costs.items() if name in low) / total if total else 1.0

    @property
    def curve(self) -> list[CurvePoint]:
        return [self._trials[count] for count in sorted(self._trials)]

    def point(self, count: int) -> CurvePoint:
        if count not in self._trials:
            kept = self.kept(count)
            label = f"{len(kept)} in float"
            tally = self._measure(self.plan.build(kept), f"Trying {label}")
            self._trials[count] = CurvePoint(
                label=label,
                share=self.share(count),
                loss=tally.agreement.loss,
                drop=tally.drop,
                latency_ms=tally.latency_ms,
            )
        return self._trials[count]

    def candidates(self) -> Iterator[int]:
        """The cheapest count that is enough on the search images, then ever safer ones; else the best that was seen."""
        failed, count = -1, 0
        while not self._enough(count):
            if count == self.most:
                yield min(self._trials, key=lambda tried: self._trials[tried].drop)
                return
            failed, count = count, self._after(count)
        while count - failed > 1:
            middle = (failed + count) // 2
            failed, count = (failed, middle) if self._enough(middle) else (middle, count)
        while True:
            self.point(count)
            yield count
            if count == self.most:
                return
            # A smaller step would be lost in the difference between two sets of images.
            wanted = self.share(count) - max(_STEP, (1 - self.share(count)) / 2)
            count = next((more for more in range(count, self.most) if self.share(more) <= wanted), self.most)

    def _enough(self, count: int) -> bool:
        return self.point(count).drop <= ROOM * self._max_drop

    def _after(self, count: int) -> int:
        return min(count + 1 + count // 2, self.most)
