"""Gating one target."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from parity.accuracy.estimate import estimate_drop
from parity.accuracy.metric import Predictions, Scores
from parity.core import cache
from parity.core.accuracy import STAGE, Accuracy, ChangedImage, Step
from parity.core.progress import announce
from parity.core.results import Agreement, Drop, Finding
from parity.core.versions import library_versions
from parity.core.words import plural
from parity.execute.plan import DUMPS
from parity.execute.subject import RuntimeSubject, Subject
from parity.measure.collect import collect
from parity.measure.dataset import DataSet
from parity.measure.evidence.images import MOST_PHOTOS, PASSING_PHOTOS
from parity.measure.records import REFERENCE, Recorder, Side
from parity.models.reference import Reference
from parity.verdict import baseline
from parity.verdict.evidence import Evidence
from parity.verdict.gate import ENOUGH_IMAGES, assess, figure_value, score_reference
from parity.verdict.policy import Policy

_ORDINARY_IMAGES = 8
_ALWAYS_COMPARED = 256
"""With more images than this, they are all compared one by one only where the gate does not pass."""

ByImage = dict[str, Predictions]


@dataclass
class GateResult:
    accuracy: Accuracy
    drop: Drop
    agreement: Agreement | None
    findings: list[Finding]
    notes: list[str]
    suspects: list[str]
    """The images to check stages and layers on: ordinary ones, then those that changed most."""

    @property
    def engine_problem(self) -> str:
        return next((finding.message for finding in self.findings if finding.stage == "engine"), "")

    def added_to(self, evidence: Evidence, narrowed: bool) -> Evidence:
        """Findings that name a layer or a cause come first."""
        target, accuracy = evidence.target, self.accuracy
        target.accuracy, target.drop = accuracy, target.drop or self.drop
        target.notes = list(dict.fromkeys([*target.notes, *self.notes]))
        shown = {image.name: image for image in target.images}
        for changed in (changed for changed in accuracy.changed if changed.name in shown):  # One count for each photo.
            changed.cost, changed.summary = shown[changed.name].agreement.cost, shown[changed.name].summary
        accuracy.changed.sort(key=lambda changed: -changed.cost)
        if narrowed:
            target.agreement = self.agreement
            worst = dict.fromkeys([*(changed.name for changed in accuracy.changed), *accuracy.suspects])
            target.images = [shown[name] for name in worst if name in shown]
            if evidence.stages:
                target.notes.append(f"the checks of `parity run` were made on {plural(len(self.suspects), 'image')}")
        repeated = [x for x in evidence.findings if self.engine_problem and x.message.startswith(self.engine_problem)]
        for finding in self.findings if repeated else ():
            finding.fix = finding.fix or repeated[0].fix
        others = [finding for finding in evidence.findings if finding not in repeated]
        named = [finding for finding in others if finding.layer or finding.cause != "unknown"]
        for finding in self.findings if named else ():
            finding.fix = finding.fix or "Fix the first finding, which may be the cause, and run the gate again."
        evidence.findings = [*named, *self.findings, *(finding for finding in others if finding not in named)]
        return evidence


class Gate:
    def __init__(self, reference: Reference) -> None:
        self.reference, self.data = reference, DataSet(reference)
        self._scores: dict[tuple[str, ...], Scores] = {}

    def run_reference(self) -> None:
        """Ahead of the targets, for processes that share them out."""
        names = self.data.samples.names
        collect(Recorder(self.reference, [], comparing=False), {REFERENCE: names}, names)

    def measure(self, subject: Subject, policy: Policy, updating: bool) -> GateResult:
        data, case, plan = self.data, self.data.case, subject.plan
        names, runtime = data.images_for(plan), isinstance(subject, RuntimeSubject)
        hashes, path = data.hashes(names), Path(case.baseline or "").expanduser()
        entry = baseline.entry_for(path, plan.name, hashes, len(names)) if case.baseline and not updating else None

        recorder = Recorder(self.reference, [subject], comparing=False)
        subject.route(recorder.pipeline, stages := ("engine",) if runtime and case.gate.engine_only else subject.stages)
        side = Side(plan.name, tuple(name for name in stages if name not in subject.unsupported))
        collected = collect(recorder, {REFERENCE: names, side: names}, data.samples.names)
        expected, actual = ({name: x.predictions for name, x in found.items()} for found in collected.records.values())
        announce("scoring")
        accuracy = assess(data.metric, case, data.labels, expected, actual, partial(self._reference_scores, expected))
        accuracy.hashes = hashes | {"model": subject.digest if isinstance(subject, RuntimeSubject) else ""}
        versions = {"hotcoco": cache.version("hotcoco") or "", "runtime": subject.describe().device}
        accuracy.versions = library_versions() | versions
        accuracy.baseline = baseline.compare(path, entry, accuracy) if entry else None

        passed = accuracy.decision == "pass" and not (accuracy.baseline and accuracy.baseline.status == "fail")
        compared = names[:_ALWAYS_COMPARED] if passed else names
        agreements = {name: data.metric.agreement(expected[name], actual[name]) for name in compared}
        changed = self._changed(agreements)
        accuracy.changed = changed if compared == names else []
        terms = [[data.metric.drop_terms(expected[name], actual[name])] for name in names[:_ALWAYS_COMPARED]]
        estimate = estimate_drop(data.metric, terms, case.gate.confidence)
        if (accuracy.decision == "fail" or case.gate.waterfall or len(side.stages) == 1) and plan.backend != DUMPS:
            accuracy.waterfall = self._waterfall(recorder, side, expected, accuracy)

        notes = [f"{name} is the reference's: {why}" for name, why in subject.unsupported.items()]
        if left_out := len(data.samples) - len(names):
            notes.append(f"left out {plural(left_out, 'calibration image')}")
        if resumed := collected.resumed[side]:
            notes.append(f"resumed an unfinished run, which had done {plural(resumed, 'image')}")
        if len(names) < ENOUGH_IMAGES:
            notes.append(
                f"with only {plural(len(names), 'image')}, accuracy is not precise and some classes are absent"
            )
        worst = [image.name for image in changed][: PASSING_PHOTOS if passed else None]
        ordinary = [name for name, agreement in agreements.items() if agreement.weight] or names
        suspects = [*ordinary[: _ORDINARY_IMAGES // (1 if passed else 2)], *accuracy.suspects[:3], *worst]
        spoilt = next((one.spoilt for one in actual.values() if one.spoilt), "")
        findings = _findings(plan.name, accuracy, spoilt)
        if accuracy.decision != "fail" and (
            problem := policy.judge_beside_gate(estimate, subject.describe().precision)
        ):
            findings.append(Finding(target=plan.name, stage="engine" if runtime else STAGE, message=problem))
        total = sum(agreements.values(), Agreement()) if compared == names else None
        return GateResult(accuracy, _drop(accuracy, estimate), total, findings, notes, list(dict.fromkeys(suspects)))

    def _reference_scores(self, expected: ByImage) -> Scores:
        assert self.data.labels
        if (names := tuple(expected)) not in self._scores:
            self._scores[names] = score_reference(self.data.metric, self.data.labels, expected)
        return self._scores[names]

    def _changed(self, agreements: dict[str, Agreement]) -> list[ChangedImage]:
        worst = sorted(agreements.items(), key=lambda entry: -entry[1].cost)[:MOST_PHOTOS]
        paths, describe = self.data.samples.paths, self.reference.pipeline.describe
        return [
            ChangedImage(name=name, path=str(paths[name]), cost=agreement.cost, summary=describe(agreement))
            for name, agreement in worst
            if agreement.cost > 1e-3 * agreement.weight
        ]

    def _waterfall(self, recorder: Recorder, whole: Side, expected: ByImage, accuracy: Accuracy) -> list[Step]:
        """From the reference to the target, with one more stage of the target's at each step."""
        data, names = self.data, list(expected)
        mixes = {Side(whole.target, whole.stages[:count]): names for count in range(1, len(whole.stages))}
        # The figure that fell most, which for masks need not be the headline.
        figure = max((one for one in accuracy.figures if one.limit is not None), key=lambda one: one.drop)
        between = [
            figure_value(
                data.metric, data.labels, expected, {x: r.predictions for x, r in records.items()}, figure.name
            )
            for records in collect(recorder, mixes, data.samples.names).records.values()
        ]
        steps = zip(whole.stages, pairwise([figure.reference, *between, figure.value]), strict=True)
        return [Step(stage=stage, value=after, drop=before - after) for stage, (before, after) in steps]


def _drop(accuracy: Accuracy, estimate: Drop) -> Drop:
    metric = accuracy.metric if accuracy.labelled else estimate.metric
    return replace(Drop.of_gate(accuracy), metric=metric, views=accuracy.images)


def _findings(target: str, accuracy: Accuracy, spoilt: str) -> list[Finding]:
    findings = []
    if accuracy.decision == "fail":
        # Under a floor alone, the reference is as much at fault as any stage.
        steps = accuracy.waterfall if accuracy.below_reference else []
        stage = spoilt or (max(steps, key=lambda step: step.drop).stage if steps else STAGE)
        evidence = {"images": [image.name for image in accuracy.changed], "dead": accuracy.dead}
        findings.append(Finding(target=target, stage=stage, message=accuracy.summary, evidence=evidence))
    if accuracy.baseline and accuracy.baseline.status == "fail":
        fix = "Undo the change, or accept it with --update-baseline."
        findings.append(Finding(target=target, stage=STAGE, message=accuracy.baseline.summary, fix=fix))
    return findings
