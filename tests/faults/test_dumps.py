"""`--dumps` on a deployment with planted faults. benchmarks/causes.py runs many more of them."""

import cv2
import numpy as np
import pytest
from PIL import Image

from parity.models.reference import Reference
from tests.faults.suite import FAULTS, HARMLESS, STAGES, Rig, named

CROWDED = {fault for fault in FAULTS if fault[0] == "nms"} - {("nms", "max-detections")}
"""These scenes have too few boxes to show them; test_rows.py has enough."""


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault not in CROWDED], ids="-".join)
def test_each_fault_is_named_and_charged_to_its_stage_alone(rig, fault):
    trial, _ = rig.trial(np.random.default_rng(list(FAULTS).index(fault)), [fault])
    assert trial.found == {fault}
    assert trial.results.verdict == "fail"
    assert trial.results.findings[0].fix


def test_several_faults_come_in_pipeline_order(rig):
    results = rig.check(rig.dumps(pad_error=(1, 5, 7), iou=0.95, bgr=True, fill=0, position=0, sampler="asymmetric"))
    assert named(results) == [
        *(("preprocess", cause) for cause in ("channel-order", "pad-value", "pad-position", "resize-sampling")),
        ("nms", "iou-threshold"),
        ("restore", "pad-offset"),
    ]


def test_a_crop_that_is_off_centre_too(rig):
    results = rig.check(rig.dumps(fit="crop", position=0), STAGES[:1])
    assert named(results) == [("preprocess", "stretch"), ("preprocess", "pad-position")]


def test_halves_saved_as_integers_hide_no_other_fault(rig):
    results = rig.check(rig.dumps(half_as_uint16="preprocess", interleaved=True), STAGES[:2])
    assert named(results) == [("preprocess", "memory-layout"), ("preprocess", "buffer-dtype")]


def test_the_message_gives_the_parameters_and_the_cost(rig):
    right, wrong = (sum(len(d["restore"]) for d in rig.dumps(cap=cap).values()) for cap in (300, 2))
    (finding,) = rig.check(rig.dumps(cap=2)).findings
    assert finding.message.startswith("at most 2 boxes are kept")
    assert finding.message.endswith(f"this loses {right - wrong} of {right} detections")
    (finding,) = rig.check(rig.dumps(mean=127.5, std=127.5), ["preprocess"]).findings
    assert finding.message.startswith("values are (level - 127.5) / 127.5, the model expects level / 255; this loses")


@pytest.mark.parametrize(
    ("switches", "stages", "fault"),
    [
        ({"bgr": True}, ["restore"], ("preprocess", "channel-order")),
        ({"position": 0, "fp16": True, "whole": np.round}, ["nms", "restore"], ("preprocess", "pad-position")),
        ({"sampler": "nearest"}, ["engine"], ("preprocess", "resize-sampling")),
        ({"rectangle": True}, ["engine", "restore"], ("preprocess", "input-shape")),
        ({"boxes": "from centre"}, ["restore"], ("decode", "box-format")),
        ({"iou": 0.97, "sampler": "float"}, ["preprocess", "restore"], ("nms", "iou-threshold")),
        ({"pad_error": (0, 0, 0), "fp16": True}, ["restore"], ("restore", "pad-offset")),
    ],
)
def test_a_fault_in_a_stage_that_was_not_dumped(rig, switches, stages, fault):
    assert named(rig.check(rig.dumps(**switches), stages)) == [fault]


def test_final_boxes_that_no_convention_explains_name_the_span(rig):
    dumps = rig.dumps()
    for tensors in dumps.values():
        tensors["restore"][:, 4] *= 0.9
    (finding,) = rig.check(dumps, ["restore"]).findings
    assert finding.cause == "unknown"
    assert "from preprocess to restore" in finding.message


@pytest.mark.parametrize("stages", [STAGES, ["engine"], ["restore"]], ids="-".join)
def test_correct_but_different_code_passes(rig, stages):
    results = rig.check(rig.dumps(**HARMLESS["all at once"]), stages)
    assert (results.verdict, results.findings) == ("pass", [])


def test_an_fp16_engine_is_judged_as_that_and_says_so(rig):
    (target,) = rig.check(rig.dumps(fp16=True), ["preprocess", "engine"]).targets
    assert (target.status, target.precision) == ("pass", "fp16")
    assert "judged as FP16" in target.notes[0]


def test_layouts_that_the_shape_declares_pass(rig):
    dumps = rig.dumps()
    for tensors in dumps.values():
        tensors["preprocess"] = np.uint8(tensors["preprocess"][0].transpose(1, 2, 0) * 255 + 0.5)
        tensors["engine"] = tensors["engine"].transpose(0, 2, 1)
        tensors["nms"] = np.pad(tensors["nms"], [(0, 300 - len(tensors["nms"])), (0, 0)])[None]
    assert rig.check(dumps).verdict == "pass"


@pytest.mark.parametrize("stage", ["preprocess", "engine", "decode"])
def test_the_output_of_the_image_before(rig, stage):
    dumps = rig.dumps()
    dumps["scene2"][stage], dumps["scene1"][stage] = dumps["scene1"][stage], dumps["scene0"][stage]
    assert named(rig.check(dumps, STAGES[: STAGES.index(stage) + 1])) == [(stage, "nondeterminism")]


@pytest.mark.parametrize("scale", [1.2, np.nan])
def test_a_wrong_engine_is_not_blamed_on_its_neighbours(rig, scale):
    network = rig.network
    try:
        rig.network = lambda tensor, fp16: (
            network(tensor, fp16) * np.float32([1, 1, 1, 1, scale, *[1] * 99])[: network(tensor, fp16).shape[1], None]
        )
        dumps = rig.dumps()
    finally:
        rig.network = network
    assert named(rig.check(dumps)) == [("engine", "unknown")]


def test_an_engine_in_training_mode(rig, tmp_path):
    import torch

    from parity.demo.networks import load

    module = load("yolov8")
    for layer in module.modules():
        layer.training = isinstance(layer, torch.nn.BatchNorm2d)
    training = Rig(tmp_path, module, sorted((rig.folder / "images").iterdir())[:1], 320)
    assert named(training.check(training.dumps(), STAGES[:2])) == [("engine", "train-mode")]


def test_the_network_runs_once_for_each_input(rig, monkeypatch):
    runs, forward = [], Reference.forward
    monkeypatch.setattr(Reference, "forward", lambda self, feeds: runs.append(1) or forward(self, feeds))
    rig.check(rig.dumps())
    runs.clear()
    rig.check(rig.dumps(fill=int(np.random.default_rng().integers(200, 250)) + np.random.default_rng().random()))
    assert len(runs) == len(rig.images)


def test_another_jpeg_decoder_passes_but_hides_no_fault(rig, tmp_path):
    """This decoder repeats each colour sample, where libjpeg interpolates."""
    cv2.imwrite(str(tmp_path / "a.jpg"), rig.images["scene0"])
    jpeg = Rig(tmp_path / "rig", rig.network.modules[False], [tmp_path / "a.jpg"], 320)
    with Image.open(tmp_path / "a.jpg") as image:
        image.draft("YCbCr", image.size)
        planes = np.array(image)
    planes[..., 1:] = planes[::2, ::2, 1:].repeat(2, 0).repeat(2, 1)[: planes.shape[0], : planes.shape[1]]
    jpeg.images["a"] = cv2.cvtColor(planes[..., [0, 2, 1]], cv2.COLOR_YCrCb2BGR)
    (target,) = jpeg.check(jpeg.dumps(), ["preprocess"]).targets
    assert target.status == "pass"
    assert "JPEG decoder" in target.notes[0]
    assert named(jpeg.check(jpeg.dumps(bgr=True), ["preprocess"])) == [("preprocess", "channel-order")]


def test_images_that_cannot_reveal_a_fault_are_said_to(rig, tmp_path):
    cv2.imwrite(str(tmp_path / "grey.png"), cv2.resize(rig.images["scene0"][..., 0], (320, 320)))
    grey = Rig(tmp_path / "rig", rig.network.modules[False], [tmp_path / "grey.png"], 320)
    (note,) = grey.check(grey.dumps(bgr=True, fill=0), ["preprocess"]).targets[0].notes
    assert all(word in note for word in ("channel-order", "resize-sampling", "padding"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda d: d.pop("scene1"), "no dumps for scene1.png"),
        (lambda d: d.update(other=d["scene0"]), "other/preprocess.npy"),
        (lambda d: d["scene1"].update(nms=np.ones((3, 5))), "scene1/nms.npy: unexpected shape [3, 5]"),
        (lambda d: d["scene1"].update(engine=np.ones((1, 9, 9))), "scene1/engine.npy: unexpected shape [1, 9, 9]"),
        (lambda d: d["scene0"].update(preprocess=np.ones((2, 3, 320, 320))), "scene0/preprocess.npy: unexpected"),
    ],
)
def test_bad_dumps_are_named_and_never_pass(rig, spoil, words):
    spoil(dumps := rig.dumps())
    results = rig.check(dumps)
    assert results.verdict == "error"
    assert words in results.reason


def test_a_missing_file_or_nothing_recognised_never_passes(rig, tmp_path):
    rig.check(rig.dumps())
    (rig.folder / "dumps/scene2/decode.npy").unlink()
    assert "scene2/decode.npy" in rig.run(dumps=rig.folder / "dumps").reason
    (tmp_path / "notes.txt").touch()
    assert "no dumps, such as scene0/preprocess.npy; it holds notes.txt" in rig.run(dumps=tmp_path).reason
