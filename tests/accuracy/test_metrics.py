"""What the metrics make of their labels and class names."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from parity.accuracy.masks import MaskMetric
from parity.accuracy.pixels import PixelMetric
from parity.core.case import Case
from parity.core.errors import InputError
from parity.stages.detection import DetectionPipeline
from parity.stages.heads import DecodedHead

BOX, POLYGON = "0 0.5 0.5 0.2 0.2\n", "1 0.1 0.1 0.5 0.1 0.3 0.7\n"


def test_masks_are_scored_though_every_image_has_an_object_with_only_a_box(tmp_path):
    case = Case(family="any")
    metric = MaskMetric(DetectionPipeline(case, (64, 64), DecodedHead(((1, 84, 100),))), case)
    (tmp_path / "a.txt").write_text(BOX + POLYGON)
    assert "no outline" in metric.read_labels(tmp_path, {"a": Path("a.jpg")}).notes[0]
    (tmp_path / "a.txt").write_text(BOX)
    with pytest.raises(InputError, match="boxes alone"):
        metric.read_labels(tmp_path, {"a": Path("a.jpg")})


def test_pixel_classes_of_one_name_are_scored_apart():
    pipeline = SimpleNamespace(decode=SimpleNamespace(classes=3))
    metric = PixelMetric(pipeline, Case(family="any", names=("door", "door")))
    assert metric.names == ["background", "door (1)", "door (2)"]
