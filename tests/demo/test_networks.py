from importlib import import_module

import pytest
import torch

from parity.core.errors import InputError
from parity.demo.networks import HEADS, load, weight_files
from parity.demo.scenes import CLASSES, write_class_scenes, write_scenes

C = len(CLASSES)
GRIDS = [(8, 12), (4, 6), (2, 3)]  # of a 64 x 96 input
A = sum(h * w for h, w in GRIDS)


@pytest.fixture
def evaluate():
    """It needs pycocotools, which a host that runs only the GPU tests may lack."""
    return import_module("fixtures.training.evaluate")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, "val", 12)
    return folder


@pytest.mark.parametrize(
    ("head", "raw", "shapes"),
    [
        ("yolov8", False, [(4 + C, A)]),
        ("yolov8", True, [(64 + C, *grid) for grid in GRIDS]),
        ("yolov8-seg", False, [(4 + C + 32, A), (32, 16, 24)]),
        ("yolov5", False, [(3 * A, 5 + C)]),
        ("yolov5", True, [(3 * (5 + C), *grid) for grid in GRIDS]),
        ("yolov3", False, [(3 * (5 + C), *grid) for grid in GRIDS[::-1]]),
        ("unet", False, [(C + 1, 64, 96)]),
        ("classifier", False, [(C,)]),
    ],
)
def test_outputs_have_the_exported_shapes_and_every_layer_runs(head, raw, shapes):
    network = load(head, raw)
    idle = {module for module in network.modules() if not any(module.children())}
    for module in idle:
        module.register_forward_hook(lambda module, *_: idle.discard(module))
    output = network(torch.rand(2, 3, 64, 96))
    outputs = output if isinstance(output, tuple) else (output,)
    assert [tensor.shape for tensor in outputs] == [(2, *shape) for shape in shapes]
    assert {tensor.dtype for tensor in outputs} == {torch.float32}
    assert not network.training
    assert not idle


def test_weights_stay_small():
    assert sum(path.stat().st_size for path in weight_files("yolov8")) < 1_000_000
    assert sum(path.stat().st_size for path in {path for head in HEADS for path in weight_files(head)}) < 3_000_000


@pytest.mark.parametrize("head", ["yolov8", "yolov8-seg", "yolov5", "yolov3"])
def test_detectors_find_held_out_objects(head, scenes, evaluate):
    assert min(evaluate.detection_map(load(head), head, scenes).values()) > 0.6


def test_swapped_channels_cost_detections(scenes, evaluate):
    network = load("yolov8")
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
    assert evaluate.detection_map(network, "yolov8", scenes)["bbox mAP"] < 0.6


def test_unet_labels_held_out_pixels(scenes, evaluate):
    assert evaluate.mean_iou(load("unet"), scenes) > 0.7


def test_classifier_names_held_out_objects(tmp_path, evaluate):
    write_class_scenes(tmp_path, "val", 24)
    assert evaluate.top1(load("classifier"), tmp_path) > 0.85


def test_unknown_networks_are_refused():
    with pytest.raises(InputError, match="did you mean 'unet'"):
        load("u-net")
    with pytest.raises(InputError, match="unet network has no raw heads"):
        load("unet", raw=True)
