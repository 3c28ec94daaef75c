"""Judging a stage, or a run of stages, and saying why it is wrong and what that costs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.compare.mixups import find_mixup
from parity.core.errors import UnsupportedError
from parity.core.results import Agreement, Finding
from parity.core.tensors import Array, Sample, Tensors, Trace, first
from parity.diagnose.causes import rows
from parity.diagnose.causes.base import Cause, Seen, distinct, dtype_cause, stale_cause
from parity.diagnose.causes.masks import explain_masks
from parity.diagnose.causes.pool import COARSE, EXACT, Slack
from parity.diagnose.causes.preprocess import blind_spots, fit_recipe, rough_placement
from parity.diagnose.causes.recipe import Colour, Recipe
from parity.diagnose.causes.scores import explain_scores
from parity.run.checks.stage import StageCheck
from parity.run.evidence.pictures import Worst
from parity.run.limits import MOST_LOSS
from parity.run.reference.network import Network
from parity.stages.base import Comparison, Pipeline, Stage
from parity.stages.boxes import compare_rows
from parity.stages.classes import TopFive
from parity.stages.decode import Decode
from parity.stages.geometry import Placement
from parity.stages.masks import Masks
from parity.stages.nms import Nms
from parity.stages.pixels import PixelClasses
from parity.stages.preprocess import Preprocess
from parity.stages.restore import Restore

_WRONG, _RIGHT = 16, 8
"""The images that are held for fitting. Those that are right rule causes out too."""
_GIVE_UP = 3

OF_CHOICE = {"score-threshold", "iou-threshold", "iou-formula", "class-agnostic", "max-detections", "unknown"}
"""Causes that take the boxes' values for granted."""


def has_rows(stage: Stage | None) -> bool:
    return isinstance(stage, Decode | Nms | Restore)


class CauseCheck(StageCheck):
    """`span` ends in the stage whose output is seen. `slack` allows for correct code that ran before it unseen."""

    def __init__(self, pipeline: Pipeline, span: Sequence[str], slack: Slack = EXACT) -> None:
        super().__init__(pipeline, pipeline.stages[span[-1]])
        self.span, self.slack = tuple(span), slack
        self.agreement = Agreement()
        """The final results if this span alone were the target's."""
        self.notes: list[str] = []
        self._wrong, self._right = Worst[Seen](_WRONG), Worst[Seen](_RIGHT)
        self._last: tuple[Tensors, Tensors] | None = None
        """The image before: what was expected, and what came."""
        self._lagging: list[str] = []
        self._doubtful: dict[str, Seen | None] = {}
        """Images that only the long tail of noise would explain. A few of them are no evidence."""

    def watch(self, seen: Seen) -> Comparison:
        """`seen.given` holds the reference's output for each stage of the span, and may go on to the end."""
        self.pipeline, self.stage = seen.pipeline, seen.pipeline.stages[self.stage.name]
        expected = seen.given[self.stage.name]
        with np.errstate(all="ignore"):
            comparison = self.add(seen.sample, seen.given, expected, seen.actual)
            right = self.pipeline.finish(seen.sample, seen.given)
            wrong = self._finished(seen) if comparison.problem else right
            self.agreement += self.pipeline.agreement(right, wrong) if wrong else Agreement()
        self._keep(seen, comparison)
        self._last = expected, seen.actual
        return comparison

    def accepts(self, seen: Seen) -> bool:
        return not self.compare(seen.sample, seen.given, seen.given[self.stage.name], seen.actual).problem

    def compare(self, sample: Sample, given: Trace, expected: Tensors, actual: Tensors) -> Comparison:
        comparison, seen = super().compare(sample, given, expected, actual), Seen(sample, self.pipeline, given, actual)
        if not comparison.problem or not comparison.pairs:
            return comparison
        if has_rows(self.stage):
            # Alone, decode and NMS make their own allowance for ties, and also compare the columns after the sixth.
            open_ended = len(self.span) > 1 or isinstance(self.stage, Restore)
            excused = open_ended and rows.agrees(seen, self.span, self.slack)
        else:
            excused = bool(self.slack) and loss_of(seen) <= self.slack.score * (
                1 if isinstance(self.stage, Masks) else 3
            )
        summary = f"the same but for rounding and near ties ({comparison.summary})"
        return replace(comparison, problem=None, summary=summary) if excused else comparison

    def _finished(self, seen: Seen) -> Trace | None:
        return finished(seen, self.stage.name)

    def _keep(self, seen: Seen, comparison: Comparison) -> None:
        if comparison.problem and self._last and (got := first(seen.actual)).size:
            old = first(self._last[0])
            alike = old.shape == got.shape and np.allclose(old, got, 0, 0.03)
            if alike or (has_rows(self.stage) and not compare_rows(old, got).problem):
                self._lagging.append(seen.sample.name)
        given = {name: tensors for name, tensors in seen.given.items() if name != self.pipeline.before.name}
        held = replace(seen, given=given, previous=self._last and self._last[1])
        if (
            comparison.problem
            and self.slack
            and has_rows(self.stage)
            and rows.agrees(seen, self.span, self.slack.at_worst)
        ):
            self._doubtful[seen.sample.name] = held if len(self._doubtful) < _WRONG else None
        elif comparison.problem:
            self._wrong.offer(comparison.severity, lambda: held)
        elif has_rows(self.stage):
            self._right.offer(len(first(seen.actual)), lambda: held)

    def causes(self) -> list[Cause] | None:
        if self._lagging and len(self._lagging) >= len(self.failed) - 1:
            return [stale_cause(self.stage.name)]
        wrong = self._wrong.items
        if has_rows(self.stage):
            seen = [*wrong, *filter(None, self._doubtful.values()), *self._right.items]
            causes = rows.explain_rows(seen, self.span, self.slack)
            if self.slack and wrong and (not causes or any(cause.name == "unknown" for cause in causes)):
                # Noise may put the odd image beyond tracing, which should not hide what the others show.
                traceable = [one for one in seen if rows.is_traceable(one, self.span, self.slack.at_worst)]
                seen = traceable if len(traceable) >= 0.75 * len(seen) else seen
                loose = rows.explain_rows(seen, self.span, self.slack.at_worst)
                return loose if loose and len(loose) <= 1 + all(c.name in OF_CHOICE for c in loose) else causes
            return causes
        if isinstance(self.stage, Masks):
            return explain_masks(wrong)
        return explain_scores(wrong) if isinstance(self.stage, TopFive | PixelClasses) else None

    def findings(self, target: str) -> list[Finding]:
        """Settles the doubtful images, so it comes before `result`."""
        if not self.failed:
            return []
        causes = self.causes() or [unknown_cause(self.span, self.result().summary)]
        named = len(self.failed) > 1 and any(cause.name != "unknown" for cause in causes)
        excusable = len(self.failed) == len(self._doubtful) <= 1 + self._images // 8
        # What is left of a quantised engine's differences is judged by the results alone, as for any other.
        excusable |= self.slack is COARSE and self.agreement.loss <= MOST_LOSS / 2
        if excusable and not named:
            self.failed = []
            return []
        return to_findings(target, causes, self.pipeline, self.agreement, self.failed, self.span)


class InputCheck(CauseCheck):
    """Preprocess. A recipe is fitted on every wrong image, since restore has to undo the geometry that was used."""

    stage: Preprocess

    def __init__(self, network: Network, decodes: bool = False) -> None:
        """`decodes`: the target read the image's file itself."""
        pipeline = network.reference.pipeline
        super().__init__(pipeline, [pipeline.before.name])
        self.network, self._decodes = network, decodes
        self.recipe: Recipe | None = None
        self.placement: Placement | None = None
        """Both are of the latest image, if it is wrong."""
        self._known: Recipe | None = None
        self._causes: list[Cause] = []
        self._unexplained: list[str] = []
        self._hidden: set[str] | None = None

    def compare(self, sample: Sample, given: Trace, expected: Tensors, actual: Tensors) -> Comparison:
        comparison, self.recipe, self.placement = self.stage.compare(expected, actual, sample, given), None, None
        if self._hidden != set():
            hidden = blind_spots(self.stage, sample)
            self._hidden = hidden if self._hidden is None else self._hidden & hidden
        if not comparison.problem:
            return comparison
        if self._last and not self.stage.compare(self._last[0], actual, sample, given).problem:
            self._causes = distinct([*self._causes, stale_cause(self.stage.name)])
            return comparison
        tensor = _unpacked(stored := first(actual))
        fittable = np.isfinite(tensor).all()  # No convention gives NaN, and a fit would pass over it.
        if fittable and len(self._unexplained) < _GIVE_UP + len(self.failed) // 4 * bool(self._known):
            self.recipe = fit_recipe(self.stage, sample, tensor, self._known)
        causes = self.recipe.causes() if self.recipe else []
        if self.recipe and tensor is not stored:
            causes.append(dtype_cause(self.stage.name, f"float16 saved as {stored.dtype.name}"))
        self.placement = self.recipe.placement if self.recipe else rough_placement(self.stage, sample, tensor)
        if not self.recipe and (mixup := find_mixup(first(expected), first(actual))) and mixup.kind == "dtype":
            causes = [dtype_cause(self.stage.name, mixup.description)]
        if self.recipe and self.recipe.other_decoder and self._decodes and not causes:
            self.notes = ["its JPEG decoder is another than OpenCV's, which is no fault"]
            return replace(comparison, problem=None, summary=f"{comparison.summary}, as another JPEG decoder is")
        self._known, self._causes = self.recipe or self._known, distinct([*self._causes, *causes])
        self._unexplained += [] if causes else [sample.name]
        return comparison

    def normalised(self, actual: Tensors) -> Tensors:
        """Bytes are the input of an engine that normalises for itself, which its later dumps will bear out or not."""
        self.notes = ["its input is bytes, so its engine is taken to normalise them"]
        colour, shape = Colour.of(self.stage.settings), (3, 1, 1) if self.stage.settings.layout == "nchw" else (3,)
        gain, bias = (np.array(values, np.float32).reshape(shape) for values in (colour.gain, colour.bias))
        return {self.stage.name: first(actual) * gain + bias}

    def feeds(self, actual: Tensors) -> Tensors:
        """What the network gets."""
        return {self.stage.name: np.ascontiguousarray(_unpacked(first(actual)), np.float32)}

    def _finished(self, seen: Seen) -> Trace | None:
        feeds = self.feeds(seen.actual)
        try:
            trace = {self.stage.name: feeds, "engine": self.network(feeds)}
        except UnsupportedError:
            return None
        if self.placement is None and not self.network.is_usual(feeds):
            return None
        return self.network.pipeline(self.placement, feeds).finish(seen.sample, trace)

    def _keep(self, seen: Seen, comparison: Comparison) -> None:
        """The fit is done already."""

    def causes(self) -> list[Cause] | None:
        # A picture with little in it may defeat the fit; a second fault would show on more of them.
        if not self._causes or len(self._unexplained) <= len(self.failed) / 3:
            return self._causes
        what = f"{self._unexplained[0]} and {len(self._unexplained) - 1} more images are wrong in another way too"
        return [*self._causes, unknown_cause(self.span, what)]

    @property
    def hidden(self) -> list[str]:
        return sorted(self._hidden or ())


def _unpacked(tensor: Array) -> Array:
    """Two-byte integers that are too large for grey levels are the bits of halves, and went in as those."""
    is_bits = tensor.dtype.kind in "iu" and tensor.itemsize == 2 and tensor.max() > 255
    return tensor.view(np.float16) if is_bits else tensor


def check_for(network: Network, span: Sequence[str], slack: Slack = EXACT) -> CauseCheck:
    pipeline = network.reference.pipeline
    is_input = isinstance(pipeline.stages[span[-1]], Preprocess)
    return InputCheck(network) if is_input else CauseCheck(pipeline, span, slack)


def finished(seen: Seen, stage: str) -> Trace:
    """The reference's later stages, run on the target's output for `stage`."""
    earlier = seen.pipeline.earlier(stage)
    return seen.pipeline.finish(
        seen.sample, {n: seen.given[n] for n in earlier if n in seen.given} | {stage: seen.actual}
    )


def loss_of(seen: Seen) -> float:
    """Of the final results, where the target's output is that of the pipeline's last stage."""
    right = seen.pipeline.finish(seen.sample, seen.given)
    return seen.pipeline.agreement(right, right | {seen.pipeline.order[-1]: seen.actual}).loss


def unknown_cause(span: Sequence[str], evidence: str) -> Cause:
    if len(span) == 1:
        fix = "Compare the two dumps with `parity diff`, and try the images that `parity probes` writes."
        return Cause(span[0], "unknown", f"no known convention reproduces it; {evidence}", fix)
    message = (
        f"the fault lies somewhere from {span[0]} to {span[-1]}, and no known convention reproduces it; {evidence}"
    )
    fix = f"Dump {' and '.join(span[:-1]) if len(span) < 4 else 'the earlier stages'} too, to narrow it down."
    fix += " If the engine is INT8, FP8 or BF16, say so with --precision." * ("engine" in span)
    return Cause(span[-1], "unknown", message, fix)


def cost(pipeline: Pipeline, agreement: Agreement, shared: bool) -> str:
    """The end of a finding's message. An object that gets another class counts as lost."""
    counts, subject = Counter(agreement.counts), "with the other faults here, this" if shared else "this"
    total, lost = counts.total() - counts["new"], counts["lost"] + counts["reclassified"]
    if not counts:
        return ""
    if pipeline.unit != "detections":
        return f"; {subject} changes {total - counts['kept']:,} of {total:,} {pipeline.unit}"
    effects = [f"loses {f'{lost:,}' if lost else 'none'} of {total:,} detections"]
    effects[0] += f" ({counts['reclassified']:,} to another class)" * bool(counts["reclassified"])
    verbs = {"moved": "moves", "rescored": "rescores", "new": "adds"}
    effects += [f"{verb} {counts[change]:,}" for change, verb in verbs.items() if counts[change]]
    if (masks := agreement.parts.get("masks")) and masks.loss >= 0.005:
        effects.append(f"takes {masks.loss:.1%} off the masks' IoU")
    return f"; {subject} {', '.join(effects)}"


def to_findings(
    target: str,
    causes: Sequence[Cause],
    pipeline: Pipeline,
    agreement: Agreement,
    images: list[str],
    span: Sequence[str],
) -> list[Finding]:
    shared = {"images": images[:20], "stages": list(span), "changes": agreement.counts, "loss": agreement.loss}
    return [
        Finding(
            target=target,
            stage=cause.stage,
            cause=cause.name,
            message=cause.message + cost(pipeline, agreement, len(causes) > 1),
            fix=cause.fix,
            evidence=cause.fitted | shared,
        )
        for cause in sorted(causes, key=lambda cause: pipeline.order.index(cause.stage))
    ]
