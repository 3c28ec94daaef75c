"""Statuses as a reader sees them. results.json records an undecided target as `error`, since it is no pass."""

from parity.core.accuracy import STAGE as GATE
from parity.core.results import Results, StageResult, Target

UNDECIDED = "undecided"


def stage_status(target: Target, stage: StageResult) -> str:
    gated = stage.name == GATE and target.accuracy and target.accuracy.decision == UNDECIDED
    return UNDECIDED if stage.status == "error" and (gated or target.undecided) else stage.status


def target_status(target: Target) -> str:
    errors = {stage_status(target, stage) for stage in target.stages if stage.status == "error"}
    return UNDECIDED if target.status == "error" and (target.undecided or errors == {UNDECIDED}) else target.status


def run_status(results: Results) -> str:
    """Undecided only if nothing else went wrong."""
    errors = [target for target in results.targets if target.status == "error"]
    explained = not results.reason or any(target.reason in results.reason for target in errors)
    undecided = results.verdict == "error" and explained and set(map(target_status, errors)) == {UNDECIDED}
    return UNDECIDED if undecided else results.verdict


def is_gate(results: Results) -> bool:
    """Whether the gate judged every target that passed, or any target of a run that did not pass."""
    judged = [target for target in results.targets if target.status == "pass" or results.verdict != "pass"]
    return bool(judged) and (all if results.verdict == "pass" else any)(target.accuracy for target in judged)
