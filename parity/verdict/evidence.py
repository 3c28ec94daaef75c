"""All that is known of a target before its verdict: figures beside their limits, and faults that were proved."""

from msgspec import Struct, field

from parity.core.evidence import InputPair
from parity.core.results import Agreement, Finding, Target
from parity.core.stats import Stats


class StageEvidence(Struct, kw_only=True):
    name: str
    summary: str = ""
    """Its figures in one line, or why it was not checked."""
    problem: str = ""
    """The figure that is beyond its limit, if one is."""
    blamed_on: str = ""
    """The earlier stage that a finding charges the problem to, where that stage's own output was not seen."""
    checked: bool = True
    empty: bool = False
    """Neither side gave anything to compare."""
    isolated: dict[str, Stats] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    agreement: Agreement | None = None
    chained: str = ""
    inputs: list[InputPair] = field(default_factory=list)


class Evidence(Struct, kw_only=True):
    target: Target
    """What it is, and its figures: `drop`, `accuracy`, `layers` and so on. Its status and stages are not read."""
    stages: list[StageEvidence] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    """Why some of what was asked for could not be checked."""
    unsupported: str = ""
    """Why a target that nobody asked for cannot run here."""
