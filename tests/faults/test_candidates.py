"""The user's own functions as stages, and the files that Parity hands out."""

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from parity import api
from parity.cli.main import app
from tests.faults.deployment import Deployment
from tests.faults.suite import Rig, named


def functions(rig, **switches):
    deployment = Deployment(rig.network, rig.size, **switches)

    def restore(rows, size):
        deployment.preprocess(np.zeros((*size, 3), np.uint8))
        return deployment.restore(rows)

    engine = {"engine": lambda tensor: deployment.engine(tensor), "restore": restore}
    return {stage: getattr(deployment, stage) for stage in ("preprocess", "decode", "nms")} | engine


def test_right_functions_pass_and_wrong_ones_are_named(rig):
    (target,) = rig.run(candidates=functions(rig, sampler="float")).targets
    assert (target.name, [stage.status for stage in target.stages]) == ("candidates", ["pass"] * 5)
    results = rig.run(candidates=functions(rig, position=0, threshold=0.6))
    assert named(results) == [("preprocess", "pad-position"), ("decode", "score-threshold")]


def test_a_buffer_that_keeps_the_image_before(rig):
    deployment, buffer = Deployment(None, 320, fill=np.nan), np.full((1, 3, 320, 320), 114 / 255, np.float32)

    def preprocess(image):
        tensor = deployment.preprocess(image)
        np.copyto(buffer, tensor, where=~np.isnan(tensor))
        return buffer

    assert {cause for _, cause in named(rig.run(candidates={"preprocess": preprocess}))} == {
        "pad-value",
        "nondeterminism",
    }


def test_a_function_that_is_right_only_the_first_time(rig):
    seen, right = set(), Deployment(None, 320).nms

    def nms(rows):
        again = rows.tobytes() in seen
        seen.add(rows.tobytes())
        return right(rows)[again:]

    assert named(rig.run(candidates={"nms": nms})) == [("nms", "nondeterminism")]


def test_a_case_file_names_the_function(rig, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def keep(rows):\n    return rows[[rows[:, 4].argmax()]]\n\ndef fail(rows):\n    raise KeyError('x')\n"
    )
    case = tmp_path / "case.toml"
    case.write_text('family = "yolov8"\n[candidates]\nnms = "mine.py:keep"\n')
    assert named(rig.run(model=case)) == [("nms", "max-detections")]
    case.write_text('family = "yolov8"\n[candidates]\nnms = "mine.py:fail"\n')
    assert "mine.py:fail raised KeyError" in rig.run(model=case).reason
    assert "unexpected shape []" in rig.run(candidates={"nms": len}).reason
    with pytest.raises(api.InputError, match="did you mean 'nms'"):
        rig.run(candidates={"nmss": len})


def test_inputs_are_what_the_reference_feeds_each_stage(rig, tmp_path):
    arguments = ["--images", str(rig.folder / "images"), "--out", str(tmp_path), "--imgsz", "320"]
    printed = CliRunner().invoke(app, ["inputs", *arguments]).output
    raw = tmp_path / "inputs/scene0/preprocess.bin"
    assert f"trtexec --loadInputs=images:{raw}" in printed
    assert np.allclose(np.fromfile(raw, np.float32), rig.dumps()["scene0"]["preprocess"].ravel(), atol=1e-6)
    assert rig.run(dumps=tmp_path / "inputs").verdict == "pass"


def test_probes_show_what_square_scenes_hide(rig, tmp_path):
    files = api.probes(out=tmp_path, imgsz=320)
    probes = Rig(tmp_path / "rig", rig.network.modules[False], files, 320)
    (target,) = probes.check(probes.dumps(sampler="float")).targets
    assert (target.status, target.notes) == ("pass", [])
    probes.images["exif"] = cv2.imread(str(files[-1]), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    results = probes.check(probes.dumps(position="up", sampler="area"), ["preprocess"])
    assert {cause for _, cause in named(results)} == {"pad-position", "resize-sampling", "orientation"}
