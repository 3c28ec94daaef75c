"""How many of a plan's groups have to stay in float."""

from collections.abc import Iterator, Mapping

from parity.core.repair import CurvePoint
from parity.diagnose.judge import Judge
from parity.diagnose.repair.plans import Plan

LEAST_SHARE = 0.1
"""A model with less than this in the low precision is a float model, not a repair."""
_STEP = 0.03


class FloatLayerSearch:
    """A candidate is a count: that many of the plan's first groups are kept in float."""

    def __init__(self, plan: Plan, judge: Judge, costs: Mapping[str, int], max_drop: float) -> None:
        self.plan, self.judge, self.costs, self.max_drop = plan, judge, costs, max_drop
        self.most = max((n for n in range(len(plan.order) + 1) if self.share(n) >= LEAST_SHARE), default=0)
        self._trials: dict[int, CurvePoint] = {}
        self._enough: dict[int, bool] = {}

    def kept(self, count: int) -> list[str]:
        return [*self.plan.always, *(name for group in self.plan.order[:count] for name in group)]

    def share(self, count: int) -> float:
        low = self.plan.layers.difference(self.kept(count))
        total = sum(self.costs.values())
        return sum(cost for name, cost in self.costs.items() if name in low) / total if total else 1.0

    @property
    def curve(self) -> list[CurvePoint]:
        return [self._trials[count] for count in sorted(self._trials)]

    def candidates(self) -> Iterator[int]:
        """The cheapest count that is enough on the search images, then ever safer ones; else the best that was seen."""
        failed, count = -1, 0
        while not self.enough(count):
            if count == self.most:
                yield min(self._trials, key=lambda tried: self._trials[tried].drop)
                return
            failed, count = count, self._after(count)
        while count - failed > 1:
            middle = (failed + count) // 2
            failed, count = (failed, middle) if self.enough(middle) else (middle, count)
        while True:
            # A smaller step would be lost in the difference between two sets of images.
            wanted = self.share(count) - max(_STEP, (1 - self.share(count)) / 2)
            following = next((n for n in range(count, self.most) if self.share(n) <= wanted), self.most)
            self.enough(following)  # So that the curve shows what more float would buy.
            yield count
            if following == count:
                return
            count = following

    def enough(self, count: int) -> bool:
        if count not in self._trials:
            kept = self.kept(count)
            label = f"{len(kept)} in float"
            tally = self.judge(self.plan.build(kept), f"Trying {label}")
            drop = tally.drop
            self._trials[count] = CurvePoint(label=label, share=self.share(count), loss=tally.agreement.loss, drop=drop)
            # The model was fitted to these images, so it needs room to hold on others.
            self._enough[count] = 1.2 * drop <= self.max_drop
        return self._enough[count]

    def _after(self, count: int) -> int:
        return min(count + 1 + count // 2, self.most)
