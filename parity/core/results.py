"""What a run found: the content of results.json."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct, field

from parity.core.accuracy import Accuracy
from parity.core.evidence import InputPair, LayerDetail, Photo
from parity.core.repair import Repair, Study
from parity.core.stats import Stats

FORMAT = 1

Status: TypeAlias = Literal["pass", "fail", "error", "skip"]
Verdict: TypeAlias = Literal["pass", "fail", "error"]

EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "error": 2}


class Finding(Struct, kw_only=True):
    target: str
    stage: str
    layer: str | None = None
    """A node of the deployed graph, or of the reference's where the deployment shows none."""
    module: str | None = None
    cause: str = "unknown"
    message: str
    fix: str = ""
    emulated: bool = False
    """The evidence comes from replay, not from the target's runtime."""
    inferred: bool = False
    """The layer or recipe was fitted to the target's outputs; `evidence["explained"]` is its share of the error."""
    evidence: dict[str, Any] = field(default_factory=dict)


class Drop(Struct, kw_only=True):
    """What a target loses in the task's own metric: the reference's figure minus the target's."""

    metric: str
    value: float
    low: float
    high: float
    measured: bool = False
    """Against labels. Otherwise it is estimated from how the results differ from the reference's."""
    counted: bool = False
    """It is the share of choices that flipped, which few inputs can miss altogether."""
    confidence: float = 0.9
    """Of the interval from `low` to `high`, two-sided."""
    limit: float | None = None
    inputs: int = 0
    views: int = 0
    """How many results it rests on, counting each flipped, cropped or shrunk view of an input."""

    @classmethod
    def of_gate(cls, accuracy: Accuracy) -> "Drop":
        return cls(
            metric=accuracy.metric,
            value=accuracy.drop,
            low=accuracy.interval[0],
            high=accuracy.interval[1],
            measured=accuracy.labelled,
            confidence=accuracy.confidence,
            limit=accuracy.limit,
            inputs=accuracy.images,
        )


class Agreement(Struct, kw_only=True):
    """How far the final results (detections, pixels, classes) are from the reference's. Sums over images."""

    cost: float = 0.0
    weight: float = 0.0
    """What `cost` would be if nothing agreed. Zero where there was nothing to compare."""
    counts: dict[str, int] = field(default_factory=dict)
    """For detections, the number of each `Change`."""
    parts: "dict[str, Agreement]" = field(default_factory=dict)
    """Figures that are reported apart, such as boxes and masks. Each one's `loss` is its mean."""

    @property
    def loss(self) -> float:
        """0 for the same results, 1 for results that share nothing."""
        return self.cost / self.weight if self.weight else 0.0

    def __add__(self, other: "Agreement") -> "Agreement":
        counts = {key: self.counts.get(key, 0) + other.counts.get(key, 0) for key in self.counts | other.counts}
        parts = self.parts | {
            key: self.parts[key] + part if key in self.parts else part for key, part in other.parts.items()
        }
        return Agreement(cost=self.cost + other.cost, weight=self.weight + other.weight, counts=counts, parts=parts)


class Layer(Struct, kw_only=True):
    name: str
    """The node in the target's graph."""
    op: str = ""
    tensor: str = ""
    module: str | None = None
    inputs: list[str] = field(default_factory=list)
    """The nearest compared layers that feed it."""
    precision: str | None = None
    fused: str | None = None
    """The runtime's own name for the layer that it ran in."""
    accumulated: Stats | None = None
    isolated: Stats | None = None
    limit: float | None = None
    """The largest relative isolated error that its precision explains."""
    impact: float | None = None
    """Emulated: its estimated share of the harm to the final results."""
    wrong: bool = False
    dump: str | None = None
    detail: LayerDetail | None = None
    """For the layers that findings name, and a few of the worst others."""

    @property
    def error(self) -> float:
        """Its own relative error or, if it was not isolated, the accumulated one."""
        stats = self.isolated or self.accumulated
        return stats.relative_error if stats else 0.0

    @property
    def suspicion(self) -> tuple[bool, float, float]:
        """Orders layers, worst last: wrong ones, then by impact, then by their own error."""
        return self.wrong, self.impact or 0.0, self.error


class Coverage(Struct, kw_only=True):
    tensors: int
    compared: int
    unmatched: list[str]
    module_calls: int = 0
    paired_calls: int = 0
    probing_moved_output: bool = False


class StageResult(Struct, kw_only=True):
    name: str
    status: Status
    summary: str = ""
    """One line: the figure that decided, or why the stage did not run."""
    isolated: dict[str, Stats] = field(default_factory=dict)
    """By part, such as boxes and scores."""
    limits: dict[str, float] = field(default_factory=dict)
    agreement: Agreement | None = None
    """The final results when this stage alone is the target's."""
    chained: str = ""
    """How its output differs when it is fed the target's own earlier outputs."""
    inputs: list[InputPair] = field(default_factory=list)
    """For a preprocess that fails, its worst images."""


class ImageResult(Struct, kw_only=True):
    name: str
    agreement: Agreement
    summary: str = ""
    """`agreement` in words."""
    photo: Photo | None = None
    """For the worst images."""


class Target(Struct, kw_only=True):
    name: str
    status: Status
    reason: str = ""
    undecided: bool = False
    """Its status is `error` only because its inputs cannot show on which side of the limit its drop lies."""
    backend: str = ""
    precision: str = ""
    device: str = ""
    emulated: bool = False
    drop: Drop | None = None
    latency_ms: float | None = None
    """The median time of its network for one input, where that was timed."""
    notes: list[str] = field(default_factory=list)
    stages: list[StageResult] = field(default_factory=list)
    agreement: Agreement | None = None
    """The chained pipeline's final results."""
    images: list[ImageResult] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    coverage: Coverage | None = None
    accuracy: Accuracy | None = None


class Provenance(Struct, kw_only=True):
    command: str = ""
    hashes: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    gpu: str | None = None
    started: str = ""
    seconds: float = 0.0


class Results(Struct, kw_only=True):
    format: int = FORMAT
    verdict: Verdict
    case: str = ""
    headline: str = ""
    """Which weights ran on which images."""
    deployed: str = ""
    """The user's file or folder that was checked."""
    reason: str = ""
    """Why the verdict is `error`."""
    notes: list[str] = field(default_factory=list)
    stages: list[str] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    repair: Repair | None = None
    study: Study | None = None
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]
