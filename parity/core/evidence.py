"""What a run saves so that its report can show a fault. All of it is bounded; pictures are base64 in results.json."""

from typing import Literal, TypeAlias

from msgspec import Struct

Change: TypeAlias = Literal["kept", "moved", "rescored", "reshaped", "reclassified", "lost", "new"]


class Box(Struct, kw_only=True, omit_defaults=True):
    corners: tuple[float, float, float, float]
    """x1, y1, x2, y2 in the source image's pixels."""
    score: float
    label: int
    outline: list[list[int]] = []
    """Its mask: closed paths as x, y, x, y... in the source image's pixels."""
    angle: float | None = None
    """In radians. The box is turned by this about its centre, clockwise in the image, as SVG's rotate does."""
    keypoints: list[tuple[float, float, float]] = []
    """x and y in the source image's pixels, and the visibility from 0 to 1."""


class Detection(Struct, kw_only=True, omit_defaults=True):
    """One object, as each side found it."""

    change: Change
    """`reshaped`: its box was kept, but not its mask or its key points."""
    reference: Box | None = None
    actual: Box | None = None
    mask_iou: float | None = None
    oks: float | None = None
    """The similarity of the two sides' key points, from 0 to 1."""


class ClassShare(Struct, kw_only=True):
    """A class's probability, or its part of the pixels, on each side."""

    label: int
    reference: float
    actual: float


class ClassMaps(Struct, kw_only=True):
    """PNGs to lay over a photo."""

    reference: bytes
    actual: bytes
    changed: bytes
    colours: dict[int, str]
    """By class, as `#rrggbb`. Class 0 is left clear."""


class Photo(Struct, kw_only=True, omit_defaults=True):
    """Both sides' final results on one image."""

    picture: bytes
    """A small JPEG."""
    size: tuple[int, int]
    """The source image's height and width."""
    detections: list[Detection] = []
    """The changed ones first."""
    left_out: int = 0
    """Detections past the limit, or with no finite place."""
    classes: list[ClassShare] = []
    maps: ClassMaps | None = None
    skeleton: list[tuple[int, int]] = []
    """The pairs of key points to join with a line, counted from 0."""


class HeatMap(Struct, kw_only=True):
    picture: bytes
    """A PNG or JPEG in the inferno colours, from black for no error to pale yellow for `peak`."""
    peak: float


class InputPair(Struct, kw_only=True):
    """A wrong network input beside the right one. Both JPEGs undo the reference's normalisation."""

    image: str
    problem: str
    reference: bytes
    actual: bytes | None
    """`None` if its shape is not an image's."""
    difference: HeatMap | None
    """In grey levels. `None` if the shapes differ."""


class Element(Struct, kw_only=True):
    """Values that JSON lacks are `nan`, `inf` and `-inf`."""

    index: tuple[int, ...]
    reference: float | str
    actual: float | str


class LayerDetail(Struct, kw_only=True):
    """A layer's output on one image, as the target made it from its own earlier layers."""

    image: str
    shape: tuple[int, ...]
    span: tuple[float, float]
    """What the histograms' equal bins cover."""
    reference_counts: list[int]
    actual_counts: list[int]
    clip: tuple[float, float] | None
    """The range of the quantiser on this tensor."""
    step: float | None
    """That quantiser's scale, if its codes are integers."""
    channels: list[tuple[int, float, float]]
    """Index, RMS error and the reference's RMS. Of many channels, the worst of each run of neighbours."""
    heat: HeatMap | None
    """The largest error at each place, along the last two axes."""
    worst: list[Element]
