"""A case: a model family, its weights, images and conventions, and what to check."""

from typing import Annotated, Any, Literal, TypeAlias, get_args

from msgspec import Meta, Struct, field

Precision: TypeAlias = Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8"]
Calibrator: TypeAlias = Literal["minmax", "entropy", "percentile"]
Fraction: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Count: TypeAlias = Annotated[int, Meta(ge=1)]
Side: TypeAlias = Annotated[int, Meta(ge=1, le=16384)]

MAX_INPUT_PIXELS = 36_000_000
"""Holds an 8K frame. Past it, a size is a slip of the keyboard that would fill the memory."""

MAX_DROP = 0.5
"""A larger limit can only be meant in points, as 1 for 0.01."""

PRECISIONS: tuple[Precision, ...] = get_args(Precision)
QUANTISED: tuple[Precision, ...] = ("int8", "fp8")
"""Precisions that need calibrated scales."""


class Table(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A table of a case file."""


class PreprocessSettings(Table, frozen=True):
    fit: Literal["letterbox", "stretch", "crop"] = "letterbox"
    sampling: Literal["bilinear", "nearest", "cubic"] = "bilinear"
    antialias: bool = False
    """Resize as Pillow does. Otherwise as OpenCV does."""
    centered: bool = True
    pad_value: Annotated[int, Meta(ge=0, le=255)] = 114
    crop_fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0
    channels: Literal["rgb", "bgr"] = "rgb"
    divisor: Annotated[float, Meta(gt=0)] = 255.0
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    layout: Literal["nchw", "nhwc"] = "nchw"


class DecodeSettings(Table, frozen=True):
    score_threshold: Fraction = 0.25
    multi_label: bool = False
    raw: bool = False
    """The network ends at its undecoded heads."""
    anchors: tuple[tuple[tuple[float, float], ...], ...] = ()
    """Width and height in pixels, in a group for each raw head."""
    strides: tuple[Count, ...] = ()
    """The stride that each group of `anchors` is for. Left out: the larger the anchors, the larger the stride."""
    probabilities: bool = False
    """A classifier or U-Net ends in its softmax or sigmoid. Otherwise it gives logits."""
    nms_free: bool | None = None
    """Of a checkpoint with two heads, check the one-to-one head. Left out: the one that the deployment uses."""
    keypoints: tuple[Count, Literal[2, 3]] | None = None
    """How many each box has, and the values of each."""
    sigmas: tuple[Annotated[float, Meta(gt=0)], ...] = ()
    """For OKS, one for each key point. Left out: COCO's for 17 key points, and else 1 / their number."""
    function: str | None = None
    """`file.py:function` or `module:function`, from the network's outputs to boxes and scores."""


class NmsSettings(Table, frozen=True):
    iou_threshold: Fraction = 0.7
    class_agnostic: bool = False
    max_detections: Count = 300


class ExportSettings(Table, frozen=True):
    opset: Annotated[int, Meta(ge=13, le=28)] = 17
    exporter: Literal["torchscript", "dynamo"] = "torchscript"
    simplify: bool = False


class ShapeSettings(Table, frozen=True):
    """A dynamic input's range, each as `[batch, height, width]`."""

    min: tuple[Count, Side, Side]
    opt: tuple[Count, Side, Side]
    max: tuple[Count, Side, Side]

    def __post_init__(self) -> None:
        if not all(least <= usual <= most for least, usual, most in zip(self.min, self.opt, self.max, strict=True)):
            raise ValueError("each of batch, height and width must have min <= opt <= max")


class TensorRTSettings(Table, frozen=True):
    workspace_mb: Count | None = None
    plugins: tuple[str, ...] = ()
    timing_cache: str | None = None
    builder_flags: bool = False
    """Leave the graph in float, and have the builder's flags and calibrators choose precisions (8.6 and 10)."""
    probe: Literal["auto", "all", "fused"] = "auto"
    """Read every tensor, which undoes fusion, or those between fused layers. `auto`: all, if the outputs stay."""


class OnnxRuntimeSettings(Table, frozen=True):
    providers: tuple[str, ...] = ()
    """In order of preference. Left out: CUDA where it is installed and there is a GPU, else the CPU."""
    provider_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    optimization: Literal["disable", "basic", "extended", "all"] = "all"
    config: dict[str, Any] = field(default_factory=dict)
    """Session configuration entries, such as `session.x64quantprecision`."""


class OpenVinoSettings(Table, frozen=True):
    device: str = "CPU"
    config: dict[str, Any] = field(default_factory=dict)
    """Properties for `compile_model`, such as `INFERENCE_PRECISION_HINT`."""


class LiteRtSettings(Table, frozen=True):
    xnnpack: bool = True


class NcnnSettings(Table, frozen=True):
    options: dict[str, bool | int] = field(default_factory=dict)
    """Fields of `ncnn.Option`, such as `use_fp16_storage`."""


class GateSettings(Table, frozen=True):
    max_class_drop: Fraction | None = None
    """Default: 0.1, or `max_drop` if that is more."""
    floors: dict[str, Fraction] = field(default_factory=dict)
    """The least that a figure may be, by its name."""
    confidence: Annotated[float, Meta(ge=0.5, le=0.999)] = 0.9
    score_threshold: Fraction = 0.001
    multi_label: bool = True
    """These two replace those of [decode] while accuracy is measured."""
    waterfall: bool = False
    """Measure each stage's drop even on a pass."""
    engine_only: bool = False
    cache: bool = True
    shard: Count = 32


class Case(Table, frozen=True):
    """Each top-level key that has an option of the same name means what the option means."""

    family: str
    name: str = ""
    weights: str | None = None
    images: str | None = None
    limit: Count | None = None
    imgsz: tuple[Side, Side] | None = None
    names: tuple[str, ...] = ()
    labels: str | None = None
    calibration: str | None = None
    calibration_count: Count = 32
    calibrator: Calibrator = "minmax"
    backend: tuple[str, ...] = ()
    precision: tuple[Precision, ...] = ()
    deployed: str | None = None
    onnx: str | None = None
    engine: str | None = None
    """`onnx` and `engine` are `deployed`, with its format stated."""
    dumps: str | None = None
    out: str | None = None
    trust: bool = False
    dump_layers: bool = False
    dump_all: bool = False
    no_layers: bool = False
    input_shapes: str | None = None
    input_ranges: str | None = None
    tokenizer: str | None = None
    metric: str | None = None
    max_drop: Annotated[float, Meta(ge=0)] = 0.01
    baseline: str | None = None
    cluster: str | None = None
    candidates: dict[str, str] = field(default_factory=dict)
    """The user's own code for a stage: `module:function`, `file.py:function` or `file.cu`."""
    preprocess: PreprocessSettings = PreprocessSettings()
    decode: DecodeSettings = DecodeSettings()
    nms: NmsSettings = NmsSettings()
    export: ExportSettings = ExportSettings()
    shapes: ShapeSettings | None = None
    tensorrt: TensorRTSettings = TensorRTSettings()
    onnxruntime: OnnxRuntimeSettings = field(default_factory=OnnxRuntimeSettings)
    openvino: OpenVinoSettings = field(default_factory=OpenVinoSettings)
    litert: LiteRtSettings = LiteRtSettings()
    ncnn: NcnnSettings = field(default_factory=NcnnSettings)
    gate: GateSettings = field(default_factory=GateSettings)

    def __post_init__(self) -> None:
        if self.imgsz and self.imgsz[0] * self.imgsz[1] > MAX_INPUT_PIXELS:
            raise ValueError("imgsz {}x{} is past the limit of {:,} pixels".format(*self.imgsz, MAX_INPUT_PIXELS))
        if self.max_drop > MAX_DROP:
            raise ValueError(
                f"max_drop {self.max_drop:g} would pass a model that has lost most of its accuracy. The metric runs "
                "from 0 to 1, so one point is 0.01"
            )
