"""Faults that each box's own slack would hide, and slips that no convention describes."""

import numpy as np
import pytest

from parity import api
from parity.verdict.chance import one_sided
from tests.faults.deployment import Deployment
from tests.faults.ports import SLIPS
from tests.faults.suite import named

NOISY = {"sampler": "float", "fp16": True}


@pytest.mark.parametrize(
    ("name", "stages", "words"),
    [
        ("scores that are 3% low", ["restore"], "(3.0%), all in one direction"),
        ("a pixel to the right", ["restore"], "left +1.0, top +0.0, right +1.0, bottom +0.0"),
        ("a pixel up", ["nms", "restore"], "pads of"),
        ("a pixel too large", ["preprocess", "restore"], "left +0.0, top +0.0, right +1.0, bottom +1.0"),
        ("a scale that is 0.5% off", ["nms", "restore"], "no known convention"),
    ],
)
def test_what_all_boxes_are_off_by_is_no_noise(rig, name, stages, words):
    slip = SLIPS[name]
    results = rig.check(slip.dumps(rig, **NOISY), stages)
    assert slip.describes(named(results))
    assert (results.verdict, results.findings[0].stage) == ("fail", slip.stage)
    assert words in results.findings[0].message


def test_low_scores_in_an_engine_whose_input_was_not_dumped(rig):
    dumps = rig.dumps(**NOISY)
    for tensors in dumps.values():
        tensors["engine"] = tensors["engine"].copy()
        tensors["engine"][:, 4:] *= 0.985
    assert rig.check(dumps, ["engine"]).verdict == "fail"


class Affine(Deployment):
    """Restores by the inverse of a warp that maps pixel centres, into a cv::Rect."""

    def restore(self, rows):
        self.pad = self.pad + (self.scale - 1) / 2
        rows = super().restore(rows)
        rows[:, 2:4] = np.trunc(rows[:, :2]) + np.trunc(rows[:, 2:4] - rows[:, :2])
        rows[:, :2] = np.trunc(rows[:, :2])
        return rows


@pytest.mark.parametrize("stages", [["restore"], ["nms", "restore"]], ids="-".join)
def test_a_sound_inverse_that_is_one_sided_passes(rig, stages):
    port = Affine(rig.network, rig.size, **NOISY)
    assert rig.check({name: port(image) for name, image in rig.images.items()}, stages).verdict == "pass"


def test_noise_is_not_one_sided():
    rng, weights = np.random.default_rng(0), np.ones(12)
    assert not any(one_sided(rng.standard_t(3, 12), 0, weights) for _ in range(300))
    assert one_sided(rng.normal(4, 1, 12), 0, weights)
    assert not one_sided(np.full(12, 0.1), 0.2, weights)
    assert not one_sided(np.array([1, 1, *[np.nan] * 10]), 0, weights)


@pytest.fixture(scope="module")
def int8(rig):
    """The dumps of a sound INT8 engine."""
    assert rig.run(backend="onnxruntime", precision="int8", dump_all=True).verdict == "pass"
    folder = rig.folder / "out/dumps/onnxruntime-int8"
    return {name: {file.stem: np.load(file) for file in (folder / name).glob("*.npy")} for name in rig.images}


@pytest.mark.parametrize("stage", ["engine", "restore"])
def test_int8_excuses_its_noise_but_not_an_image_with_nothing(rig, int8, stage):
    # Three small scenes give too rough an estimate for the usual limit, and dumps have no further views.
    assert rig.check(int8, [stage], precision="int8", max_drop=0.03).verdict == "pass"
    results = rig.check(int8 | {"scene1": {stage: int8["scene1"][stage] * 0}}, [stage], precision="int8")
    assert [cause for _, cause in named(results)] == ["unknown"]


def test_int8_excuses_no_confident_object_that_is_gone(rig, int8):
    results = rig.check(int8 | {"scene1": {"restore": int8["scene1"]["restore"][1:]}}, ["restore"], precision="int8")
    assert results.verdict == "fail"
    assert results.findings[0].evidence["images"] == ["scene1"]


@pytest.mark.parametrize(
    "name",
    ["the last box left out", "the best box twice", "a union that counts the overlap twice"],
)
def test_a_slip_in_nms_is_given_no_wrong_cause(rig, name):
    assert named(rig.check(SLIPS[name].dumps(rig), ["restore"])) == [("nms", "unknown")]


def test_the_stage_is_guessed_from_what_is_left_intact(rig):
    assert named(rig.check(SLIPS["classes counted from 1"].dumps(rig), ["restore"])) == [("decode", "unknown")]


def test_nothing_at_all_names_no_cause_but_a_lead(rig):
    (finding,) = rig.check(rig.dumps(objectness=True), ["restore"]).findings
    assert (finding.stage, finding.cause, finding.evidence["rivals"]) == ("decode", "unknown", ["decode-formula"])


@pytest.mark.parametrize(
    ("model", "kept", "spoil"),
    [
        ("yolov8-seg", ["restore", "masks"], lambda masks: masks[:0]),
        ("yolov8-seg", ["preprocess", "masks"], lambda masks: masks[:1]),
        ("unet", ["decode"], np.zeros_like),
    ],
)
def test_one_ruined_image_in_other_families(rig, tmp_path, model, kept, spoil):
    options = {"images": rig.folder / "images", "out": tmp_path}
    folder, _ = api.inputs(model, **options)
    for file in folder.glob("*/*"):
        if file.stem not in kept:
            file.unlink()
    file = folder / "scene1" / f"{kept[-1]}.npy"
    np.save(file, spoil(np.load(file)))
    assert api.run(model, dumps=folder, precision="int8", **options).verdict == "fail"
