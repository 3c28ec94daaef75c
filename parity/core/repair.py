"""What a repair and a calibration study found: their part of results.json."""

from msgspec import Struct, field

ROOM = 0.85
"""A repair aims to have its estimated drop within this share of the goal, since other inputs give another figure."""


class CurvePoint(Struct, kw_only=True):
    """One variant of the model against the reference, on the images that were searched on."""

    label: str
    share: float
    """Of the multiply-adds of weighted layers, the part in the low precision."""
    loss: float
    """`Agreement.loss`."""
    drop: float
    """The loss of accuracy estimated from it, without labels."""
    latency_ms: float | None = None
    """Where the search ran on the runtime itself."""
    chosen: bool = False


class Verification(Struct, kw_only=True):
    """A model on a real runtime, on images that were neither searched nor calibrated on."""

    runtime: str
    images: int
    loss: float
    estimated_drop: float
    metric: str = ""
    """Such as `mAP50-95`. Empty without labels on enough images, as are the figures below."""
    accuracy: float | None = None
    reference_accuracy: float | None = None
    latency_ms: float | None = None
    """For one input. `None` in emulation."""
    megabytes: float | None = None

    @property
    def drop(self) -> float:
        """What is held against the goal. Labels overrule the estimate, but not further than it is ever off."""
        if self.accuracy is None or self.reference_accuracy is None:
            return self.estimated_drop
        return max(self.reference_accuracy - self.accuracy, self.estimated_drop / 3)

    def leaves_room(self, goal: float) -> bool:
        """Whether the goal holds even if an estimate is somewhat too low."""
        return self.drop <= (goal if self.accuracy is not None else ROOM * goal)


class FloatLayer(Struct, kw_only=True):
    name: str
    module: str | None = None
    share: float
    """Of the multiply-adds."""


class Culprit(Struct, kw_only=True):
    """What blame found in the model before its repair."""

    layer: str | None
    module: str | None
    cause: str
    message: str


class Repair(Struct, kw_only=True):
    met: bool
    summary: str
    """One sentence: whether the goal was met, and by which figure."""
    precision: str
    max_drop: float
    share: float
    """Of the multiply-adds, the part that stays in `precision`."""
    share_measured: bool = False
    """`share` is by the runtime's own account of its layers. Otherwise it is as the file is written."""
    runtime: str = ""
    """The one whose form the model is in."""
    float_latency_ms: float | None = None
    float_megabytes: float | None = None
    """Of the float model, beside those of `before` and `after`."""
    build_command: str = ""
    """For TensorRT: the command that builds an engine with the model's precisions."""
    culprits: list[Culprit] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    float_layers: list[FloatLayer] = field(default_factory=list)
    search_images: int = 0
    calibration_images: int = 0
    curve: list[CurvePoint] = field(default_factory=list)
    """Accuracy against share, from the largest share down. In older files no point is `chosen`: see `share`."""
    before: Verification | None = None
    after: Verification | None = None
    files: dict[str, str] = field(default_factory=dict)
    """What each file is for, by its name in the output folder."""


class StudyRow(Struct, kw_only=True):
    calibrator: str
    images: int
    """How many it was calibrated on."""
    loss: float
    drop: float
    """Estimated, without labels."""
    coverage: float
    """The median tensor's range, as a part of the largest value seen on all calibration images."""


class Study(Struct, kw_only=True):
    """Each calibrator at several numbers of images, judged by emulation."""

    precision: str
    judged_images: int
    rows: list[StudyRow]
    advice: str
    ranges: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each quantised tensor in running order, its range by calibrator, from all calibration images."""
