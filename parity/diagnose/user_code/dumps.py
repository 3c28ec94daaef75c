"""The target `dumps`: what the user's own program saved, each stage judged on the dump before it."""

from dataclasses import replace

import numpy as np

from parity.core.errors import InputError, UnsupportedError
from parity.core.progress import track
from parity.core.results import Agreement, Finding
from parity.core.tensors import Sample, Tensors, Trace, all_finite, as_floats, first
from parity.core.words import some
from parity.diagnose.causes.base import Cause, Observation, distinct
from parity.diagnose.causes.pool import EXACT
from parity.diagnose.causes.unseen import Guess
from parity.diagnose.checks.by_stage import check_for
from parity.diagnose.checks.causes import CauseCheck
from parity.diagnose.checks.findings import to_findings
from parity.diagnose.checks.inputs import InputCheck
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.checks.outputs import OutputsCheck, error_of
from parity.diagnose.checks.rows import OF_CHOICE
from parity.diagnose.checks.unseen_input import Distances, guess_input
from parity.diagnose.dumper import Dumper
from parity.diagnose.user_code.ages import age_notes
from parity.diagnose.user_code.misreading import misreadings
from parity.diagnose.user_code.program import Check, ProgramEvidence, declared_precision, findings_of
from parity.execute.user_code import DumpSubject
from parity.io.dumps import DumpFolder
from parity.io.samples import Samples
from parity.models.inputs import all_samples
from parity.models.reference import Reference
from parity.stages.base import Pipeline
from parity.stages.detection import has_rows
from parity.stages.preprocess import Preprocess
from parity.verdict.evidence import Evidence, StageEvidence
from parity.verdict.limits import FLOOR
from parity.verdict.policy import Policy


def check_dumps(reference: Reference, subject: DumpSubject, policy: Policy | None, dumper: Dumper) -> Evidence:
    samples, obstacles = _paired(reference, folder := subject.folder)
    checks, notes = _DumpChecks(reference, subject, samples), []
    for sample in track(subject.plan.name, samples):
        checks.watch(sample)
    if folder.unrecognised:
        notes.append(f"not read, being no stage's dump: {some(folder.unrecognised)}")
    checks.program.target.notes += [*notes, *age_notes(folder, samples, reference.weights.path)]
    checks.conclude()
    evidence = checks.program.close(policy, "not dumped", obstacles)
    worst = [image.name for image in evidence.target.images if image.photo and evidence.findings]
    for sample in reference.samples.only(list(dict.fromkeys([*dumper.sample(), *worst]))):
        dumper.trace("reference", sample.name, reference.trace(sample), whole=sample.name in worst)
    return evidence


def _paired(reference: Reference, folder: DumpFolder) -> tuple[Samples, list[str]]:
    """The images that have every dumped stage, and what is missing on either side."""
    samples, problems = reference.samples, []
    if not folder.stems:
        seen = f"; it holds {some(folder.unrecognised)}" if folder.unrecognised else ""
        raise InputError(f"{folder.path}: no dumps, such as {samples.names[0]}/{reference.family.stages[0]}.npy{seen}")
    stages = {stage for name in samples.names for stage in folder.stages(name)}
    whole = [name for name in samples.names if stages and set(folder.stages(name)) == stages]
    if absent := [samples.paths[name].name for name in samples.names if not folder.stages(name)]:
        problems.append(f"{folder.path} has no dumps for {some(absent)}; dump them, or narrow --images")
    if partial := [name for name in samples.names if folder.stages(name) and name not in whole]:
        files = [
            f"{folder.path / name / stage}.npy" for name in partial for stage in sorted(stages - {*folder.stages(name)})
        ]
        problems.append(f"missing, though other images have that stage: {some(files)}")
    known = {folder.find(name) for name in all_samples(reference.case, reference.family).names}
    if strays := [folder.source(stem, folder.stages(stem)[0]) for stem in folder.stems if stem not in known]:
        problems.append(f"no image in --images goes with {some(strays)}")
    if not whole:
        raise InputError("; ".join(problems))
    return samples.only(whole), problems


def _skips_its_input(check: Check, seen: Observation, expected: Trace) -> bool:
    """Whether the dump is right for the reference's input, and not for the dumped one. Such a stage is not at fault."""
    if isinstance(check, OutputsCheck):
        own = error_of(seen.pipeline, seen.given["engine"], seen.actual)
        return own > FLOOR["fp32"] > error_of(seen.pipeline, expected["engine"], seen.actual)
    wanted, given, got = (
        first(tensors) for tensors in (expected[check.span[-1]], seen.given[check.span[-1]], seen.actual)
    )
    return bool(got.size) and np.array_equal(wanted, got) and not np.array_equal(given, got) and not check.accepts(seen)


class _DumpChecks:
    def __init__(self, reference: Reference, subject: DumpSubject, samples: Samples) -> None:
        self.reference, self.subject, self.network = reference, subject, ReferenceNetwork(reference)
        self.dumped, self.name = subject.dumped(samples.names[0]), subject.plan.name
        self.program = ProgramEvidence(reference, subject, "engine" in self.dumped)
        order, precision = reference.pipeline.order, declared_precision(reference.case)
        self.program.target.precision = precision or ""
        ends = [order.index(stage) + 1 for stage in self.dumped]
        spans = [order[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        through = next((span for span in spans if "engine" in span), ["engine"])
        self.distances = Distances(self.network, through, precision)
        self.guess: Guess | None = None
        if order[0] not in self.dumped:
            survey = Distances(self.network, through, precision)
            self.guess = guess_input(
                survey, samples, lambda sample, expected: self._read(sample, through[-1], expected)
            )
        self.checks = [self._check(span) for span in spans]
        self._guessed: list[Cause] = []
        self._guessed_cost, self._guessed_on = Agreement(), list[str]()
        self._watched: set[str] = set()
        self._excuse = "nothing usable went in"
        self._misread: dict[str, Cause] = {}
        """By image, where overlooking a convention of the engine's gives what the program decoded."""

    def _check(self, span: list[str]) -> Check:
        if span[-1] == "engine":
            return OutputsCheck(self.network, span, declared_precision(self.reference.case))
        reads_outputs = "engine" in span or "engine" in self.reference.pipeline.reads(span[-1])
        uncertain = reads_outputs and "engine" not in self.dumped
        return check_for(self.network, span, self.distances.slack if uncertain else EXACT, decodes=True)

    def _read(self, sample: Sample, name: str, expected: Tensors, pipeline: Pipeline | None = None) -> Tensors:
        return self.subject.read(pipeline or self.reference.pipeline, sample, name, expected)

    def watch(self, sample: Sample) -> None:
        reference, before = self.reference, self.reference.pipeline.before
        feeds = reference.feeds(sample)
        expected = reference.pipeline.trace(sample, feeds, self.network(feeds))
        checks, placement = list(self.checks), None
        if isinstance(own := checks[0], InputCheck):
            actual = self._read(sample, before.name, feeds)
            if first(actual).dtype == np.uint8 and len(checks) > 1:
                actual = own.normalised(actual)
            own.watch(Observation(sample, reference.pipeline, expected, actual))
            self._watched.add(checks.pop(0).span[-1])
            feeds, placement = own.feeds(actual), own.placement
            if not checks and sample.name not in own.failed:
                return self.program.add_image(sample, expected, expected)
        elif self.guess and isinstance(before, Preprocess):
            recipe = self.guess.recipe(before, sample)
            feeds, placement = {before.name: self.guess.tensor(before, sample)}, recipe.placement
            self._guessed = distinct([*self._guessed, *recipe.causes()])
            self._guessed_on += [sample.name] if recipe.causes() else []
        pipeline = self.network.pipeline(placement, feeds)
        try:
            if placement is None and not self.network.is_usual(feeds):
                raise UnsupportedError("its input has another size")
            trace: Trace = {before.name: feeds, "engine": self.network(feeds)}
        except UnsupportedError as error:
            self._excuse = str(error)
            return self._without_network(sample, pipeline, expected, checks)
        with np.errstate(all="ignore"):
            if self.guess:
                self._guessed_cost += pipeline.agreement(expected, pipeline.finish(sample, trace))
            for check in checks:
                trace = self._watch_span(check, sample, pipeline, trace, expected)
            if self.subject.adapter.stage == "engine" and "engine" in self.dumped:
                expected = expected | {"engine": self.subject.adapter.comparable(expected["engine"])}
            return self.program.add_image(sample, expected, pipeline.finish(sample, trace))

    def _watch_span(self, check: Check, sample: Sample, pipeline: Pipeline, trace: Trace, expected: Trace) -> Trace:
        """`trace` up to the span's dump. Later stages are not blamed for what they make of NaN."""
        last = check.span[-1]
        given = pipeline.finish(sample, trace)
        seen = Observation(sample, pipeline, given, self._read(sample, last, given[last], pipeline))
        if last == "engine":
            seen = replace(seen, given=given | {last: self.subject.adapter.comparable(given[last], seen.actual)})
        elif check.span[0] == "decode" and isinstance(check, CauseCheck):
            self._look_for_misreading(check, seen, trace)
        engine = next((other for other in self.checks if isinstance(other, OutputsCheck)), None)
        if engine and engine.mended and "decode" in check.span and not isinstance(check, OutputsCheck):
            # The mix-up may lie in the saving alone, and the program have decoded the expected values.
            mended = replace(seen, given=pipeline.finish(sample, trace | {"engine": engine.mended}))
            seen = seen if check.accepts(seen) else mended
        if check is not self.checks[0] and _skips_its_input(check, seen, expected):
            seen, trace = replace(seen, pipeline=self.reference.pipeline, given=expected), expected
            note = f"its {last} is right though the dump before it differs; check that you dump the tensor that is used"
            self.program.target.notes += [note] * (note not in self.program.target.notes)
        usable = all_finite(trace[max(trace, key=pipeline.order.index)])
        if pipeline.output(last) == "masks" and "nms" not in self.dumped and "restore" in self.dumped:
            # Masks for other boxes than the reference's are the doing of the stages that chose the boxes.
            count = len(first(seen.actual))
            usable &= count == len(first(given[last])) or count != len(first(trace["restore"]))
        if usable:
            check.watch(seen)
            self._watched.add(last)
            if check.span == self.distances.span and last != "engine":
                self.distances.watch(seen)
        actual = seen.actual
        if has_rows(pipeline.stages.get(last)) and first(actual).dtype == np.uint16 and first(actual)[:, 4].any():
            actual = {last: first(actual).view(np.float16)}
        earlier = pipeline.earlier(last)
        own = as_floats(actual) if last == "engine" or has_rows(pipeline.stages.get(last)) else actual
        return {name: seen.given[name] for name in earlier} | {last: own}

    def _look_for_misreading(self, check: CauseCheck, seen: Observation, trace: Trace) -> None:
        if (outputs := self.subject.layout.outputs(seen.sample)) and not check.accepts(seen):
            for cause, misread in misreadings(self.subject.adapter, outputs):
                if check.accepts(replace(seen, given=seen.pipeline.finish(seen.sample, trace | {"engine": misread}))):
                    self._misread[seen.sample.name] = cause

    def _without_network(self, sample: Sample, pipeline: Pipeline, expected: Trace, checks: list[Check]) -> None:
        """Only spans that start from dumped boxes can be judged."""
        for check in checks:
            source = pipeline.order[pipeline.order.index(check.span[0]) - 1]
            if has_rows(pipeline.stages.get(source)) and has_rows(pipeline.stages[check.span[-1]]):
                earlier = {name: expected[name] for name in pipeline.earlier(source)}
                self._watch_span(
                    check, sample, pipeline, earlier | {source: self._read(sample, source, expected[source])}, expected
                )

    def conclude(self) -> None:
        program, pipeline = self.program, self.reference.pipeline
        for check in self.checks:
            if (last := check.span[-1]) not in self._watched:
                program.stages[last] = StageEvidence(name=last, checked=False, summary=f"not judged: {self._excuse}")
                continue
            findings = findings_of(check, self.name)
            if check.span == self.distances.span and isinstance(check, CauseCheck):
                findings = self._against_noise(check, findings)
            if findings and check.span[0] == "decode" and check.failed and self._misread.keys() >= set(check.failed):
                causes = distinct(list(self._misread.values()))
                findings = to_findings(self.name, causes, pipeline, check.agreement, check.failed, check.span)
            program.add_check(check, findings)
        if self._guessed:
            span = self.checks[0].span
            program.stages.setdefault(span[0], StageEvidence(name=span[0], checked=False))
            program.findings += to_findings(
                self.name, self._guessed, pipeline, self._guessed_cost, self._guessed_on, span
            )
        if pipeline.before.name not in self.dumped and len(pipeline.after) and not program.findings:
            program.target.notes.append("preprocess was not dumped, so a slight fault there may pass for noise")

    def _against_noise(self, check: CauseCheck, findings: list[Finding]) -> list[Finding]:
        """A rule of choice that is fitted to boxes which are themselves off would be a wrong blame."""
        unexplained = findings and all(f.cause == "unknown" and "rivals" not in f.evidence for f in findings)
        if unexplained or any(f.cause not in OF_CHOICE for f in findings) or not (far := self.distances.too_far()):
            return findings
        cause = check.unknown(far)
        return to_findings(self.name, [cause], self.reference.pipeline, check.agreement, check.failed, check.span)
