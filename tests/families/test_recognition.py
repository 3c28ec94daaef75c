"""Which family a model belongs to, and the checkpoints that load."""

import ast
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import parity
from parity import api
from parity.core.errors import InputError
from parity.core.tensors import TensorSpec, first
from parity.families import FAMILIES
from parity.families.checkpoints import load_module
from parity.models.job import Job
from parity.models.reference import Reference

NAMES = FAMILIES.names()
CLASSES = {FAMILIES.load(name).__name__ for name in NAMES}


def maps(channels, *sides):
    return [(1, channels, side, side) for side in sides]


@pytest.mark.parametrize(
    ("size", "shapes", "families"),
    [
        (640, [(1, 84, 8400)], {"yolov8"}),
        ("384x640", [(1, 5, 5040)], {"yolov8"}),
        (160, [(1, 1207, 525)], {"yolov8"}),
        (640, maps(144, 80, 40, 20), {"yolov8"}),
        (640, [(1, 116, 8400), (1, 32, 160, 160)], {"yolov8-seg"}),
        (640, [(1, 25200, 85)], {"yolov5"}),
        (1280, [(1, 102000, 6)], {"yolov5"}),
        (640, [(1, 25200, 85), *((1, 3, n, n, 85) for n in (80, 40, 20))], {"yolov5"}),
        (416, maps(255, 13, 26, 52), {"yolov3", "yolov5"}),
        (256, [(1, 21, 256, 256)], {"unet"}),
        ("128x256", [(1, 128, 256, 1)], {"unet"}),
        (512, [(1, 150, 128, 128)], {"unet"}),
        (572, [(1, 2, 388, 388)], {"unet"}),
        (224, [(1, 1000)], {"classifier"}),
        (224, [(1, 1000, 1, 1)], {"classifier"}),
        (640, [(1, 300, 6)], {"yolov8", "yolo26"}),
        (640, [(1, 8400, 85)], {"yolox"}),
        (800, [(1, 100, 92), (1, 100, 4)], {"detr", "rt-detr"}),
        ("240x320", [(1, 4420, 2), (1, 4420, 4)], set()),
        (640, [(1, 25200, 117), (1, 32, 160, 160)], set()),
    ],
)
def test_outputs_fit_their_own_family_alone(size, shapes, families):
    case, outputs = Job.of(imgsz=size).case, tuple(TensorSpec("", "float32", shape) for shape in shapes)
    assert {name for name in FAMILIES.names() if FAMILIES.load(name)().fits(case, outputs)} == families


@pytest.mark.parametrize(
    ("given", "weights", "right"),
    [("yolov8", "yolov5n.pt", "yolov5"), ("yolov8", "yolov8n-seg.pt", "yolov8-seg"), ("unet", "yolov8n.pt", "yolov8")],
)
def test_a_model_of_another_family_is_named(given, weights, right, data, tmp_path):
    with pytest.raises(InputError, match=f"not what {given} outputs; try --model {right}$"):
        api.run(given, weights=data / "models" / weights, imgsz=64, out=tmp_path)


def test_a_file_of_another_model_is_not_steered_to_its_family(data, tmp_path):
    files = {"weights": data / "models/yolov5n.pt", "deployed": data / "deployed/yolov8n_320_qdq.onnx"}
    assert "looks like yolov8, so check that it was exported from" in api.run(**files, out=tmp_path).reason


def untrained(design, **arguments):
    """Its normalisation has seen one batch, so that signals neither die nor explode, and some scores are high."""
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    torch.manual_seed(0)
    model = getattr(tasks, "PoseModel" if "pose" in design else "OBBModel" if "obb" in design else "DetectionModel")(
        design, verbose=False, **arguments
    )
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    for branch in model.model[-1].cv3:
        nn.init.constant_(branch[-1].bias, -2)
    with torch.no_grad():
        model.train()(torch.rand(2, 3, 96, 160))
    return model


def test_yolo11_with_three_classes_and_a_wide_input(photos, tmp_path):
    options = {"images": photos, "limit": 1, "imgsz": "96x160", "backend": "onnxruntime", "precision": "fp32"}
    torch.save({"model": untrained("yolo11n.yaml", nc=3).half(), "fitness": np.float64(0.5)}, tmp_path / "best.pt")
    results = api.run("yolov8", weights=tmp_path / "best.pt", out=tmp_path / "out", **options)
    assert results.verdict == "pass", (results.reason, results.findings)
    assert len(results.class_names) == 3 and results.targets[0].agreement.counts["kept"]


@pytest.mark.parametrize("task", ["pose", "obb"])
def test_key_points_and_angles_do_not_pass_for_classes(task, tmp_path):
    with pytest.raises(InputError, match=f"yolov8-{task}"):
        api.run("yolov8", weights=untrained(f"yolov8n-{task}.yaml"), imgsz=128, limit=1, backend="torch", out=tmp_path)


def test_ultralytics_own_object_is_the_same_reference(data, tmp_path):
    from ultralytics import YOLO

    path = data / "models" / "yolov8n.pt"
    (tmp_path / "mine.py").write_text(f"from ultralytics import YOLO\ndef load(): return YOLO({str(path)!r})")
    live = YOLO(path)
    sides = [Reference(Job.of(weights=weights, imgsz=160)) for weights in (path, live, f"{tmp_path / 'mine.py'}:load")]
    for side in sides[1:]:
        np.testing.assert_array_equal(first(side.example_outputs), first(sides[0].example_outputs))
        assert side.case.names == sides[0].case.names and len(side.case.names) == 80
    assert not live.model.model[-1].export


@pytest.fixture
def classic(monkeypatch):
    """Makes layers that pickle under the names of classic YOLOv5's, with no code behind those names afterwards."""
    for name in ("models", "models.common", "models.yolo"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))

    def layer(name, **members):
        where, _, kind = f"models.{name}".rpartition(".")
        made = vars(sys.modules[where]).setdefault(kind, type(kind, (nn.Module,), {"__module__": where}))()
        for key, value in members.items():
            setattr(made, key, value)
        return made

    return layer


def test_the_older_layers_of_classic_checkpoints(classic, tmp_path):
    def plain():
        return classic("common.Conv", conv=nn.Identity(), act=nn.Identity())

    pools = nn.ModuleList(nn.MaxPool2d(size, 1, size // 2) for size in (1, 3))
    focus, pyramid = (
        classic("common.Focus", conv=plain(), f=-1),
        classic("common.SPP", cv1=plain(), cv2=plain(), m=pools, f=-1),
    )
    torch.save({"model": classic("yolo.Model", model=nn.Sequential(focus, pyramid))}, tmp_path / "old.pt")
    job = Job.of("yolov5")
    output = job.family.load_checkpoint(tmp_path / "old.pt", job.case)(torch.arange(8.0).view(1, 1, 2, 4))
    blocks = [[0, 2], [4, 6], [1, 3], [5, 7]]
    assert output[0, :, 0].tolist() == [*blocks, *blocks, *([high, high] for _, high in blocks)]


def test_an_unknown_classic_layer_is_named(classic, tmp_path):
    torch.save({"model": classic("common.C3Ghost")}, tmp_path / "ghost.pt")
    with pytest.raises(InputError, match=r"models\.common\.C3Ghost.*--trust"):
        api.run("yolov5", weights=tmp_path / "ghost.pt", out=tmp_path / "out")


class ReadsAnAttribute:
    def __reduce__(self):
        return getattr, (nn.Identity, "__init__")


def test_a_checkpoint_may_read_no_attribute_but_forward(tmp_path):
    torch.save({"model": nn.Identity(), "extra": ReadsAnAttribute()}, tmp_path / "odd.pt")
    with pytest.raises(InputError, match=r"__init__.*--trust"):
        load_module(tmp_path / "odd.pt", trust=False)
    assert isinstance(load_module(tmp_path / "odd.pt", trust=True), nn.Identity)


def comparisons_with_names(source):
    """The lines that compare something with a family's name, look one up, or ask for a family's class."""

    for node in ast.walk(ast.parse(source)):
        method = getattr(node, "func", None)
        if isinstance(node, ast.Compare | ast.MatchValue | ast.Subscript) or getattr(method, "attr", "").endswith(
            "swith"
        ):
            if any(isinstance(part, ast.Constant) and part.value in NAMES for part in ast.walk(node)):
                yield node.lineno
        elif getattr(method, "id", "") == "isinstance" and CLASSES & {getattr(x, "id", "") for x in ast.walk(node)}:
            yield node.lineno


def test_no_code_tests_for_a_familys_name():
    planted = "a = case.family == 'unet'\nb = name in ('x', 'yolov3')\nc = isinstance(f, YoloV5)\nd = 'unet'"
    assert sorted(comparisons_with_names(planted)) == [1, 2, 3]
    files = Path(parity.__file__).parent.rglob("*.py")
    assert not [(path.name, line) for path in files for line in comparisons_with_names(path.read_text())]
