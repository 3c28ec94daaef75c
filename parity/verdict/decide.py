"""From evidence to a verdict. Nothing else writes a status."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from parity.core.accuracy import STAGE as GATE
from parity.core.case import QUANTISED, Precision
from parity.core.results import Finding, Results, StageResult, Status, Target, Verdict
from parity.verdict.drop import judge_drop, may_hide_flips
from parity.verdict.evidence import Evidence, StageEvidence
from parity.verdict.policy import Policy, describe_drop, too_few_inputs

_GENERATED = "generated inputs cannot show a quantised model's accuracy; give real ones with --inputs"


def decide(evidence: Evidence, policy: Policy) -> Target:
    """A target passes only if something was compared, nothing is wrong, and its drop is within the limit."""
    target, obstacles = evidence.target, evidence.obstacles
    measured = target.accuracy or evidence.findings or any(stage.checked for stage in evidence.stages)
    if evidence.unsupported or (obstacles and not measured):
        status: Status = "skip" if evidence.unsupported else "error"
        reason = evidence.unsupported or "; ".join(obstacles)
        stages = [StageResult(name=stage.name, status=status, summary=reason) for stage in evidence.stages]
        return replace(target, status=status, reason=reason, stages=stages)

    stages = [_stage(stage, evidence.findings) for stage in evidence.stages]
    # No finding goes without a failed stage.
    absent = {x.stage for x in evidence.findings} - {GATE, *(stage.name for stage in stages)}
    stages += [_stage(StageEvidence(name=name), evidence.findings) for name in sorted(absent)]
    doubt = ""
    if target.accuracy:
        stages.append(gate := _gate(target, evidence.findings, policy))
        doubt = gate.summary if gate.status == "error" else ""
    gated = target.accuracy is not None and stages[-1].status != "skip"
    passed = [stage for stage in stages if stage.status == "pass"]
    holder = next((stage for stage in passed if stage.name == "engine"), next(iter(passed), None))
    if holder and _worst(stage.status for stage in stages) == "pass":
        holder.status, summary = _by_drop(target, policy, gated)
        holder.summary = summary or holder.summary
        doubt = summary if holder.status == "error" else ""
    if holder and obstacles and holder.status == "pass":
        holder.status, holder.summary = "error", obstacles[0]

    errors = [*obstacles, *(stage.summary for stage in stages if stage.status == "error")]
    verdict = _worst([*(stage.status for stage in stages), *(["error"] if obstacles else [])])
    reason = "; ".join(obstacles) or next(iter(errors), "") if verdict == "error" or obstacles else ""
    return replace(
        target, status=verdict, reason=reason, stages=stages, undecided=verdict == "error" and errors == [doubt]
    )


def _stage(stage: StageEvidence, findings: Sequence[Finding]) -> StageResult:
    own = next((finding for finding in findings if finding.stage == stage.name), None)
    status: Status = "pass" if stage.checked else "skip"
    summary = stage.summary
    if stage.problem and stage.problem not in summary:
        summary = "; ".join(filter(None, (stage.problem, summary)))
    if own and not stage.problem:
        status, summary = "fail", f"{own.layer}: {own.message}" if own.layer else own.message
    elif stage.problem and stage.blamed_on and not own:
        status, summary = "skip", f"the fault lies in {stage.blamed_on}; {summary}"
    elif stage.problem:
        status = "fail"
    elif stage.empty:  # A fault elsewhere may have left it nothing to work on.
        status = "skip" if findings else "error"
    figures = {key: getattr(stage, key) for key in ("isolated", "limits", "agreement", "chained", "inputs")}
    return StageResult(name=stage.name, status=status, summary=summary, **figures)


def _gate(target: Target, findings: Sequence[Finding], policy: Policy) -> StageResult:
    accuracy = target.accuracy
    assert accuracy
    if accuracy.decision != "fail" and (own := next((x for x in findings if x.stage == GATE), None)):
        return StageResult(name=GATE, status="fail", summary=own.message)
    if not policy.trusts_drop(target.precision):
        return StageResult(name=GATE, status="error", summary=_GENERATED)
    undecided: Status = "error" if policy.gate_must_decide else "skip"
    status = undecided if accuracy.decision == "undecided" else accuracy.decision
    return StageResult(name=GATE, status=status, summary=accuracy.summary)


def _by_drop(target: Target, policy: Policy, gated: bool) -> tuple[Status, str]:
    """For a target in which nothing else is wrong. The gate has judged a drop of its own."""
    drop = target.drop
    if not policy.trusts_drop(target.precision):
        return "error", _GENERATED
    if gated or drop is None or drop.limit is None:
        return "pass", ""
    if (decision := judge_drop(drop, drop.limit)) == "pass":
        unseen = target.precision in QUANTISED and may_hide_flips(drop, drop.limit)
        return ("error", too_few_inputs(drop)) if unseen else ("pass", "")
    return ("fail", describe_drop(drop)) if decision == "fail" else ("error", too_few_inputs(drop))


def conclude(results: Results, asked: Iterable[Precision] = (), obstacles: Sequence[str] = ()) -> Results:
    """The verdict on a whole run. A precision that was `asked` for must have run somewhere."""
    problems = [f"{target.name}: {target.reason}" for target in results.targets if target.status == "error"]
    for precision in asked:
        tried = [target for target in results.targets if target.precision == precision]
        if tried and all(target.status == "skip" for target in tried):
            problems.append(f"{precision} cannot run here: {tried[0].reason}")
    problems += obstacles
    verdict = _worst([*(target.status for target in results.targets), *(["error"] if problems else [])])
    reason = next(iter(problems), "nothing was compared") if verdict == "error" else ""
    return replace(results, verdict=verdict, reason=reason)


def _worst(statuses: Iterable[str]) -> Verdict:
    """A failure outranks an error, and nothing checked is never a pass."""
    found = set(statuses)
    return "fail" if "fail" in found else "pass" if "pass" in found and "error" not in found else "error"
