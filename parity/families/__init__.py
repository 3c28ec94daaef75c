"""What each stage means for a kind of model. A family is one module, naming its class `FAMILY`, and one case file."""

from parity.core.paths import resource
from parity.core.registry import Registry

_NEWER = ("detector", "detr", "rt-detr", "yolo26", "yolov8-obb", "yolov8-pose", "yolox")
"""These names were free in version 0.1.0, so a package that has taken one keeps it."""

FAMILIES = Registry(
    "model family",
    __name__,
    "FAMILY",
    sorted(path.stem for path in resource("cases").glob("*.toml")),
    replaceable=_NEWER,
)
