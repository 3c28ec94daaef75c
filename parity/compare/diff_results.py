"""What `parity diff` found."""

from msgspec import Struct, field

from parity.core.results import EXIT_STATUS, FORMAT, Finding, Status, Verdict
from parity.core.stats import Stats


class Tolerance(Struct, frozen=True):
    """An element may be off by `atol + rtol * |reference|`."""

    rtol: float
    atol: float

    def __str__(self) -> str:
        return f"rtol {self.rtol:.3g}, atol {self.atol:.3g}" if self.rtol or self.atol else "exact"


class TensorDiff(Struct, kw_only=True):
    name: str = ""
    actual_name: str = ""
    """Where it is not `name`."""
    status: Status
    """`skip` where both sides are empty."""
    summary: str
    reference_type: str = ""
    actual_type: str = ""
    cause: str | None = None
    tolerance: Tolerance | None = None
    stats: Stats | None = None
    """Taken with any mix-up undone; of the boxes, for detections."""


class Diff(Struct, kw_only=True):
    format: int = FORMAT
    verdict: Verdict
    summary: str
    reference: str
    actual: str
    findings: list[Finding]
    """The failures and unmatched names again, in the form that every results.json has."""
    tensors: list[TensorDiff]
    """Failures first."""
    only_in_reference: list[str] = field(default_factory=list)
    only_in_actual: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """Files that are no dumps."""

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]
