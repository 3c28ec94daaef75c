"""Gating one target."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from parity.accuracy.bootstrap import draw_weights
from parity.accuracy.metric import Predictions, Scores
from parity.commands.gate.data import GateData
from parity.commands.gate.explain import explain
from parity.commands.gate.measure import REFERENCE, Measurer
from parity.commands.gate.shards import collect, model_hash
from parity.commands.session import library_versions
from parity.commands.target import Outcome
from parity.core import cache
from parity.core.accuracy import STAGE, Accuracy, ChangedImage, Step
from parity.core.errors import InputError
from parity.core.progress import announce
from parity.core.results import Agreement, Finding, StageResult, Status
from parity.core.words import plural
from parity.execute.plan import DUMPS, TargetPlan
from parity.io.out import OutFolder
from parity.models.reference import Reference
from parity.verdict import baseline
from parity.verdict.gate import ENOUGH_IMAGES, DeadClass, dead_classes, decide, unlabelled_scores

_CHANGED_IMAGES = 10
_ALWAYS_COMPARED = 1000
"""With more images than this, they are compared one by one only where the gate does not pass."""
_STATUS: dict[str, Status] = {"pass": "pass", "fail": "fail", "undecided": "error"}


def check_gate(
    reference: Reference, plan: TargetPlan, out: OutFolder, updating: bool = False, blame: bool = True
) -> Outcome:
    data = GateData.of(reference)
    case, names = data.case, data.images_for(plan)
    hashes, path = data.hashes(names), Path(case.baseline or "").expanduser()
    entry = baseline.entry_for(path, plan.name, hashes, len(names)) if case.baseline and not updating else None
    trial = _Trial(Measurer(data, plan), names)
    target, accuracy = trial.measurer.target, trial.judge()
    accuracy.hashes = hashes | {"model": model_hash(trial.measurer)}
    accuracy.versions = library_versions() | {"hotcoco": cache.version("hotcoco") or "", "runtime": target.device}
    if entry:
        accuracy.baseline = baseline.compare(path, entry, accuracy)
    regressed = accuracy.baseline is not None and accuracy.baseline.status == "fail"

    target.accuracy, target.status = accuracy, "fail" if regressed else _STATUS[accuracy.decision]
    target.notes = trial.notes()
    target.stages = [StageResult(name=STAGE, status=target.status, summary=accuracy.summary)]
    target.reason = accuracy.summary if target.status == "error" else ""
    if target.status != "pass" or len(names) <= _ALWAYS_COMPARED:
        target.agreement, accuracy.changed = sum(trial.agreements.values(), Agreement()), trial.changed()
    wanted = accuracy.decision == "fail" or case.gate.waterfall or len(trial.measurer.side) == 1
    if wanted and plan.backend != DUMPS:
        accuracy.waterfall = trial.waterfall(accuracy)

    findings = []
    if accuracy.decision == "fail":
        # Under a floor alone, the reference is as much at fault as any stage.
        fell = bool(trial.dead or trial.spoilt) or _falls(accuracy)
        stage = max(accuracy.waterfall, key=lambda step: step.drop).stage if fell and accuracy.waterfall else STAGE
        stage = next(iter(trial.spoilt.values()), stage)
        evidence = {"images": [image.name for image in accuracy.changed], "dead": [one.name for one in trial.dead]}
        findings = [Finding(target=plan.name, stage=stage, message=accuracy.summary, evidence=evidence)]
        if blame and fell:
            findings = explain(reference, plan, out, target, trial.suspects(), findings[0])
    if regressed:
        assert accuracy.baseline
        fix = "Undo the change, or accept it with --update-baseline."
        findings.append(Finding(target=plan.name, stage=STAGE, message=accuracy.baseline.summary, fix=fix))
        if accuracy.decision != "fail":
            target.stages[-1].summary = accuracy.baseline.summary
    return Outcome(target, findings)


def _falls(accuracy: Accuracy) -> bool:
    figures = (*accuracy.figures, *accuracy.classes)
    return any(one.decision == "fail" and one.limit is not None and one.drop > one.limit for one in figures)


class _Trial:
    """One target's results and the reference's, on the same images."""

    def __init__(self, measurer: Measurer, names: list[str]) -> None:
        self.measurer, self.data, self.names = measurer, measurer.data, names
        self._collected = collect(measurer, [REFERENCE, measurer.side], names)
        self.right, self.results = self._collected.results.values()
        self.dead: list[DeadClass] = []
        self.spoilt = {name: kept.spoilt for name, kept in self.results.items() if kept.spoilt}

    def judge(self) -> Accuracy:
        announce("scoring")
        data, count = self.data, len(self.names)
        if not data.labels and not any(agreement.weight for agreement in self.agreements.values()):
            raise InputError(f"no {data.reference.pipeline.unit} on either side, so these images cannot show a drop")
        right, scores = self._score(self.results, resampled=True)
        self.dead = dead_classes(data.metric, self.right, self.results, right)
        alike = count < ENOUGH_IMAGES and sum(self.agreements.values(), Agreement()).loss <= data.case.max_drop
        accuracy = decide(data.case, right, scores, count, self.dead, alike, labelled=data.labels is not None)
        for name, stage in list(self.spoilt.items())[:1]:
            problem = f"its {stage} gives NaN or infinity on {plural(len(self.spoilt), 'image')}, such as {name}"
            accuracy.decision, accuracy.summary = "fail", f"{problem}; {accuracy.summary}"
        return accuracy

    def _score(self, results: Mapping[str, Predictions], resampled: bool) -> tuple[Scores, Scores]:
        data, weights = self.data, draw_weights(len(results)) if resampled else None
        if data.labels:
            with ThreadPoolExecutor(1) as pool:
                scores = pool.submit(data.metric.score, results, data.labels, weights)
                return data.reference_scores(self.right), scores.result()
        drop_terms = [data.metric.drop_terms(self.right[name], kept) for name, kept in results.items()]
        return unlabelled_scores(data.metric, drop_terms, weights)

    @cached_property
    def agreements(self) -> dict[str, Agreement]:
        return {name: self.data.metric.agreement(self.right[name], kept) for name, kept in self.results.items()}

    def changed(self) -> list[ChangedImage]:
        worst = sorted(self.agreements.items(), key=lambda entry: -entry[1].cost)[:_CHANGED_IMAGES]
        paths, describe = self.data.samples.paths, self.data.reference.pipeline.describe
        return [
            ChangedImage(name=name, path=str(paths[name]), cost=agreement.cost, summary=describe(agreement))
            for name, agreement in worst
            if agreement.cost > 1e-3 * agreement.weight
        ]

    def suspects(self) -> list[str]:
        """Where a dead class should be, and the images that changed most; then ordinary ones, for contrast."""
        worst = sorted(self.agreements, key=lambda name: -self.agreements[name].cost)[:4]
        ordinary = [name for name, agreement in self.agreements.items() if agreement.weight]
        certain = [*list(self.spoilt)[:1], *(one.images[0] for one in self.dead[:2])]
        return list(dict.fromkeys([*certain, *worst, *ordinary]))[:8]

    def waterfall(self, accuracy: Accuracy) -> list[Step]:
        """From the reference to the target, with one more stage of the target's at each step."""
        whole = self.measurer.side
        mixes = collect(self.measurer, [whole[:count] for count in range(1, len(whole))], self.names).results
        # The figure that fell most, which for masks need not be the headline.
        figure = max((one for one in accuracy.figures if one.limit is not None), key=lambda one: one.drop)
        between = [self._score(results, False)[1].figures[figure.name].value for results in mixes.values()]
        steps = zip(whole, pairwise([figure.reference, *between, figure.value]), strict=True)
        return [Step(stage=stage, value=after, drop=before - after) for stage, (before, after) in steps]

    def notes(self) -> list[str]:
        notes = [*(self.measurer.engine.notes if self.measurer.engine else ()), *self.measurer.target.notes]
        if left_out := len(self.data.samples) - len(self.names):
            notes.append(f"left out {plural(left_out, 'calibration image')}")
        if resumed := self._collected.reused[self.measurer.side]:
            notes.append(f"resumed an unfinished run, which had done {plural(resumed, 'image')}")
        if len(self.names) < ENOUGH_IMAGES:
            notes.append(f"with {plural(len(self.names), 'image')}, accuracy is rough and classes go unseen")
        return notes
