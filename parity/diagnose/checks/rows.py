"""Judging a run of stages that ends in rows of detections."""

from collections.abc import Sequence

from parity.core.tensors import Tensors, first
from parity.diagnose.causes import geometry, rows
from parity.diagnose.causes.base import Cause, Observation
from parity.diagnose.causes.drift import Drift
from parity.diagnose.causes.pool import COARSE, EXACT, Slack
from parity.diagnose.checks.causes import HELD, CauseCheck
from parity.diagnose.checks.findings import unknown_cause
from parity.measure.evidence.pictures import Worst
from parity.stages.base import Comparison, Pipeline
from parity.stages.boxes import compare_rows
from parity.stages.restore import Restore

OF_CHOICE = {"score-threshold", "iou-threshold", "iou-formula", "class-agnostic", "max-detections", "unknown"}
"""Causes that take the boxes' values for granted."""
_ENOUGH_BOXES = 25


class RowsCheck(CauseCheck):
    def __init__(self, pipeline: Pipeline, span: Sequence[str], slack: Slack = EXACT) -> None:
        super().__init__(pipeline, span, slack)
        self._open = len(span) > 1 or self.stage.name == Restore.name
        """Alone, decode and NMS make their own allowance for ties, and also compare the columns after the sixth."""
        self._drift = Drift(self.stage.name, slack)
        self._right = Worst[Observation](HELD // 2)
        """Images that are right rule causes out too."""
        self._doubtful: dict[str, Observation | None] = {}
        """Images that only the long tail of noise would explain. A few of them are no evidence."""

    def _excuses(self, seen: Observation) -> bool:
        return self._open and self._agrees(seen, self.slack)

    def _agrees(self, seen: Observation, slack: Slack) -> bool:
        return rows.agrees(seen, self.span, slack) and geometry.agrees(seen, self.span, slack)

    def _repeats(self, before: Tensors, seen: Observation) -> bool:
        return super()._repeats(before, seen) or not compare_rows(first(before), first(seen.actual)).problem

    def _keep(self, seen: Observation, comparison: Comparison) -> None:
        if self._open:
            self._drift.add(seen)
        if not comparison.problem:
            self._right.offer(len(first(seen.actual)), lambda: seen)
        elif self.slack and self._agrees(seen, self.slack.at_worst):
            self._doubtful[seen.sample.name] = seen if len(self._doubtful) < HELD else None
        else:
            super()._keep(seen, comparison)

    def _explain(self) -> list[Cause] | None:
        seen = [*self._wrong.items, *filter(None, self._doubtful.values()), *self._right.items]
        # Scores that are the reference's to the last digits leave no noise, in which a wrong cause could hide.
        slack = EXACT if self.slack and rows.is_noiseless(seen, self.span, self.slack) else self.slack
        causes = rows.explain_rows(seen, self.span, slack)
        if slack and self._wrong.items and (not causes or not all(cause.explains for cause in causes)):
            # Noise may put the odd image beyond tracing, which should not hide what the others show.
            traceable = [one for one in seen if rows.is_traceable(one, self.span, slack.at_worst)]
            seen = traceable if len(traceable) >= 0.75 * len(seen) else seen
            loose = rows.explain_rows(seen, self.span, slack.at_worst)
            causes = loose if loose and len(loose) <= 1 + all(c.name in OF_CHOICE for c in loose) else causes
        if causes is not None and all(cause.name in OF_CHOICE for cause in causes):
            own = geometry.explain_geometry([*self._wrong.items, *self._right.items], self.span, slack)
            if own is None:
                # The stage is a guess where several were not dumped; these values pass through NMS untouched.
                likeliest = self.span[-1] if self.span[-1] == Restore.name else None
                return [
                    unknown_cause(
                        self.span, f"its boxes are right, but not what follows them; {self.result().summary}", likeliest
                    )
                ]
            # A wrong angle changes the overlaps too.
            causes = own + [cause for cause in causes if not (own and own[0].name == "angle-convention")]
        if slack and causes and not any(cause.explains for cause in causes):
            # A choice that no rule explains is the mark of scores that were changed before it.
            earlier = self._drift.suspect(self.span) == self.span[0]
            return None if earlier else causes
        return causes

    def _is_noise(self) -> bool:
        return len(self.failed) == len(self._doubtful) <= 1 + self._images // 8 or super()._is_noise()

    def _convinces(self, cause: Cause) -> bool:
        # Among many images, noise makes some choose other boxes, and a threshold then fits them.
        by_chance = self._images // (16 if self.slack is COARSE else 50) if cause.name in OF_CHOICE else 0
        return super()._convinces(cause) and len(self.failed) > by_chance

    def unknown(self, evidence: str) -> Cause:
        return unknown_cause(self.span, evidence, self._drift.suspect(self.span) if self._open else None)

    def causes(self) -> list[Cause]:
        causes = super().causes()
        if not self._open or any(cause.name not in OF_CHOICE for cause in causes):
            return causes
        named = [cause for cause in causes if cause.explains]
        if (named or not causes) and (drifted := self._drift.of_values()):
            self.fail(*drifted)
            return [*named, self.unknown(drifted[1])]
        if not causes and self.slack and (gone := self._drift.of_objects()):
            self.fail(*gone)
            return [unknown_cause(self.span, gone[1], self.span[0])]
        if not causes and self.slack and (note := self._unseen()) not in self.notes:
            self.notes.append(note)
        return causes

    def _unseen(self) -> str:
        """What a pass on these boxes does not rule out."""
        shift, more = "a 3% error in all scores, or a one-pixel error in all boxes", "dump preprocess and engine too"
        if self.slack is COARSE:
            return f"at this precision, noise can hide {shift}; {more}"
        if (count := self._drift.matched) < _ENOUGH_BOXES:
            return f"it takes {_ENOUGH_BOXES} boxes to show {shift}, and there are {count}; give more images, or {more}"
        return f"a fault that only scatters the boxes a little can pass for noise; {more}"
