"""What the user holds a target to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from parity.core.case import QUANTISED
from parity.core.results import Agreement, Drop
from parity.core.words import plural, some
from parity.models.job import Job
from parity.verdict.chance import ruined
from parity.verdict.drop import RUN_LIMIT, judge_drop


@dataclass(frozen=True)
class Policy:
    max_drop: float = RUN_LIMIT
    gate: bool = False
    """The gate runs too."""
    gate_must_decide: bool = False
    """The gate was asked for by more than a limit. Otherwise the estimate stands where the gate cannot decide."""
    real_inputs: bool = True

    @classmethod
    def of(cls, job: Job, gate: bool = False, real_inputs: bool = True) -> "Policy":
        """A data set YAML as `--images` does not ask for the gate, though it implies labels."""
        case, table = job.case, job.case.gate
        asked = bool(gate or case.labels or case.baseline or table.floors or table.max_class_drop is not None)
        limit = case.max_drop if "max_drop" in job.settings else RUN_LIMIT
        return cls(limit, asked or "max_drop" in job.options, asked, real_inputs)

    def trusts_drop(self, precision: str) -> bool:
        """A quantiser's ranges were chosen for real inputs, so generated ones say nothing of its accuracy."""
        return self.real_inputs or precision not in QUANTISED

    def judge_results(self, drop: Drop, precision: str, at_threshold: Sequence[str] = ()) -> str:
        """What is wrong with a target's final results, if anything is."""
        if not self.trusts_drop(precision):
            return ""
        over = [describe_drop(drop)] if drop.limit is not None and judge_drop(drop, drop.limit) == "fail" else []
        return "; ".join([*over, *at_threshold[:2]])

    def judge_beside_gate(self, estimate: Drop, precision: str) -> str:
        """Labels may lack what was lost. An estimate that is surely too large overrules them."""
        limit = max(self.max_drop, RUN_LIMIT)
        if estimate.low <= limit or not self.trusts_drop(precision):
            return ""
        drop = describe_drop(replace(estimate, limit=limit))
        return f"the labels do not show it, but its results differ too much from the reference's: {drop}"


def describe_drop(drop: Drop) -> str:
    how = "" if drop.measured else "an estimated "
    interval = f"{drop.confidence:.0%} interval {drop.low:.3f} to {drop.high:.3f}"
    return f"its {drop.metric} drops by {how}{drop.value:.3f} ({interval}); the limit is {drop.limit:g}"


def too_few_inputs(drop: Drop) -> str:
    return f"{plural(drop.inputs, 'input')} cannot decide it: {describe_drop(drop)}. Give more inputs"


def ruined_inputs(inputs: Mapping[str, Agreement]) -> tuple[list[str], str] | None:
    """Those on which a program has lost more than any precision explains. A mean over many would hide one."""
    if names := [name for name, agreement in inputs.items() if ruined(agreement)]:
        return names, f"on {some(names)} its results differ by {min(inputs[name].loss for name in names):.0%} or more"
    return None
