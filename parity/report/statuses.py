"""Statuses as a reader sees them. results.json records an undecided gate as `error`, since it is no pass."""

from parity.core.accuracy import STAGE as GATE
from parity.core.results import Results, StageResult, Target

UNDECIDED = "undecided"


def stage_status(target: Target, stage: StageResult) -> str:
    undecided = stage.name == GATE and target.accuracy and target.accuracy.decision == UNDECIDED
    return UNDECIDED if undecided and stage.status == "error" else stage.status


def target_status(target: Target) -> str:
    errors = {stage_status(target, stage) for stage in target.stages if stage.status == "error"}
    return UNDECIDED if target.status == "error" and errors == {UNDECIDED} else target.status


def run_status(results: Results) -> str:
    """Undecided only if nothing else went wrong."""
    errors = [target for target in results.targets if target.status == "error"]
    explained = any(results.reason.endswith(target.reason) for target in errors)
    undecided = results.verdict == "error" and explained and set(map(target_status, errors)) == {UNDECIDED}
    return UNDECIDED if undecided else results.verdict
