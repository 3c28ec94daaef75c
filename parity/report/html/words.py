"""What the report says first: its opening sentences, and the order of a target's evidence."""

from dataclasses import dataclass

from parity.compare.detections import describe
from parity.core.accuracy import STAGE as GATE
from parity.core.results import Results, StageResult, Target
from parity.report.drops import drop_of, drop_text, input_noun
from parity.report.statuses import UNDECIDED, is_gate, run_status


@dataclass(frozen=True)
class Opening:
    title: str
    text: str


def verdict(results: Results) -> Opening:
    """Whether to ship, claiming no more than was checked."""
    if results.verdict == "error":
        title = f"Undecided: too few {input_noun(results)}s" if run_status(results) == UNDECIDED else "No verdict"
        return Opening(title, sentence(results.reason))
    if repair := results.repair:
        advice = f" Deploy {next(iter(repair.files))}." if repair.met and repair.files else ""
        return Opening("Repaired" if repair.met else "Not repaired", sentence(repair.summary) + advice)
    if results.study:
        return Opening("Calibrators compared", results.study.advice)
    return _failure(results) if results.verdict == "fail" else _pass(results)


def leading_target(results: Results) -> Target | None:
    """The target that the page opens on: the first finding's, or else the furthest from the reference."""
    blamed = results.findings[0].target if results.findings else None
    return max(
        (target for target in results.targets if has_evidence(target)),
        key=lambda t: (t.name == blamed, t.status == "fail", t.undecided, _distance(t)),
        default=None,
    )


def _distance(target: Target) -> tuple[float, float]:
    drop = drop_of(target)
    return drop.value if drop else 0, target.agreement.loss if target.agreement else 0


def has_evidence(target: Target) -> bool:
    """False for a target that never ran, whose reason is all there is to show."""
    checked = any(stage.status in ("pass", "fail") for stage in target.stages)
    return bool(checked or target.layers or target.images or drop_of(target))


def stages(target: Target) -> list[StageResult]:
    """Without the gate's, which has a section of its own."""
    return [stage for stage in target.stages if not (stage.name == GATE and target.accuracy)]


def sections(target: Target) -> list[str]:
    """Those that have something to show, with the one that shows the fault first."""
    failed = {stage.name for stage in stages(target) if stage.status == "fail"}
    order = ["layers", "images", "stages"] if failed == {"engine"} else ["stages", "images", "layers"]
    content = {"accuracy": target.accuracy, "layers": target.layers, "images": target.images, "stages": stages(target)}
    return [name for name in ("accuracy", *order) if content[name]]


def _pass(results: Results) -> Opening:
    passed = [target for target in results.targets if target.status == "pass"]
    title = "Fit to ship" if is_gate(results) else "Passes"
    text = f"{_names(passed)} {'matches' if len(passed) == 1 else 'match'} the reference."
    if (leading := leading_target(results)) and (harm := drop_text(leading, input_noun(results))):
        text = f"At worst, with {leading.name}, {harm}." if len(passed) > 1 else sentence(harm)
    if not any(target.agreement or drop_of(target) for target in passed):
        title, text = "The layers match", f"{text} Only tensors were compared, not the final results."
    elif not is_gate(results):
        checked = {stage.name for target in passed for stage in target.stages if stage.status == "pass"}
        own = [name for name in results.stages if name in checked]
        if own and own != results.stages:
            text += f" Only the {_listed(own)} {'stages were' if own[1:] else 'stage was'} checked."
        text += " To decide a release, run parity gate on your data set."
    if emulated := [target for target in passed if target.emulated]:
        title = "Passes in emulation" if emulated == passed else title
        text += f" {_names(emulated)} ran only in emulation."
    if skipped := [target for target in results.targets if target.status == "skip"]:
        text += f" Not checked: {_names(skipped)}."
    return Opening(title, text)


def _failure(results: Results) -> Opening:
    failed = [target for target in results.targets if target.status == "fail"]
    some_pass = any(target.status == "pass" for target in results.targets)
    title = f"Do not ship {_names(failed)}" if some_pass and failed else "Do not ship"
    if (leading := leading_target(results)) is None:
        return Opening(title, sentence(results.reason))
    parts = []
    if harm := _harm(leading, input_noun(results)):
        parts.append(f"With {leading.name}, {harm}." if failed[1:] else sentence(harm))
    own = [finding for finding in results.findings if finding.target == leading.name]
    faulty = {stage.name for stage in stages(leading) if stage.status == "fail"}
    if places := list(dict.fromkeys(finding.stage for finding in own if finding.stage in faulty)):
        at = "probably at" if own[0].inferred else "at"
        layer = f", {at} {own[0].layer}" if own[0].layer and len(places) == 1 else ""
        where, noun = ("The faults are", "stages") if places[1:] else ("The fault is", "stage")
        parts.append(f"{where} in the {_listed(places)} {noun}{layer}.")
    return Opening(title, " ".join(parts))


def _harm(target: Target, noun: str) -> str:
    """Its drop or, if it has none, what changed among its results."""
    if text := drop_text(target, noun):
        return text
    counts = target.agreement.counts if target.agreement else {}
    changed = any(count for change, count in counts.items() if change != "kept")
    return f"the results change: {describe(counts)}" if changed else ""


def _names(targets: list[Target]) -> str:
    return f"{len(targets)} targets" if len(targets) > 2 else _listed([target.name for target in targets])


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def sentence(text: str) -> str:
    """With a full stop, and a capital unless it starts with what may be a name."""
    text = text[0].upper() + text[1:] if text.partition(" ")[0].rstrip(":,").isalpha() and text[:2].islower() else text
    return text if text.endswith((".", "?", "!")) or not text else f"{text}."


def share(value: float) -> str:
    """A relative error, as the scripts write it too."""
    percent = 100 * value
    if percent >= 100:
        return f"{percent:,.0f}%"
    return f"{percent:.3g}%" if percent >= 0.01 or not percent else f"{percent:.1e}%".replace("e-0", "e-")
