"""What the gate measured, as results.json holds it. Every drop is the reference's figure minus the target's."""

from typing import Literal, TypeAlias

from msgspec import Struct, field

Decision: TypeAlias = Literal["pass", "fail", "undecided"]

STAGE = "accuracy"
"""What the gate goes by among a target's stages."""


class Figure(Struct, kw_only=True):
    """One figure, for the target and the reference."""

    name: str
    value: float
    reference: float
    drop: float
    interval: tuple[float, float] | None = None
    """Of the drop, and the one that decides. A class's is widened for the number of classes."""
    limit: float | None = None
    """The largest drop allowed, if this figure takes part in the decision."""
    floor: float | None = None
    count: int = 0
    """For a class: its labelled objects or images."""
    decision: Decision | None = None
    reason: str = ""
    """For a class: why it has this decision, or none."""


class Step(Struct, kw_only=True):
    """A bar of the waterfall: the target's own stages up to this one, and the reference's after it."""

    stage: str
    value: float
    drop: float
    """What this stage adds. The steps sum to the whole drop."""


class ChangedImage(Struct, kw_only=True):
    name: str
    path: str
    cost: float
    """`Agreement.cost` against the reference's results."""
    summary: str


class BaselineComparison(Struct, kw_only=True):
    path: str
    status: Literal["pass", "fail", "updated"]
    summary: str
    figures: list[Figure] = field(default_factory=list)
    """Here `reference` is the baseline's figure."""
    changes: list[str] = field(default_factory=list)
    """What is not as it was when the baseline was written: weights, settings, libraries."""


class Accuracy(Struct, kw_only=True):
    metric: str
    """What `map` is: mAP50-95, mIoU, top-1, or agreement where there are no labels."""
    map: float
    reference_map: float
    drop: float
    interval: tuple[float, float]
    confidence: float
    """Of every interval, two-sided; for the classes, of all their intervals together."""
    limit: float
    decision: Decision
    summary: str
    """One line: what decided."""
    labelled: bool
    images: int
    images_needed: int | None = None
    """About how many images would decide an undecided gate."""
    figures: list[Figure] = field(default_factory=list)
    """The headline figure first, then such as mAP50 and mask mAP."""
    sizes: list[Figure] = field(default_factory=list)
    classes: list[Figure] = field(default_factory=list)
    """Largest drop first."""
    dead: list[str] = field(default_factory=list)
    """The classes that the reference finds and the target does not."""
    found: dict[str, int] = field(default_factory=dict)
    """For each class, the number of images in which the target clearly finds it."""
    below_reference: bool = False
    """It fails for being worse than the reference, and not for a floor alone."""
    suspects: list[str] = field(default_factory=list)
    """Images that show a NaN, a dead class or wrong scores."""
    waterfall: list[Step] = field(default_factory=list)
    changed: list[ChangedImage] = field(default_factory=list)
    """The images that changed most, worst first."""
    hashes: dict[str, str] = field(default_factory=dict)
    """Of the images, labels, settings, weights and deployed model."""
    versions: dict[str, str] = field(default_factory=dict)
    baseline: BaselineComparison | None = None
