import pytest

from parity import api

pytestmark = pytest.mark.gpu


def test_a_repair_ranks_its_layers_on_the_gpu(tmp_path):
    """No model meets a goal of 0, so the search ranks every layer and tries several sets."""
    repair = api.repair("yolov8", limit=4, calibration_count=2, imgsz=192, max_drop=0, out=tmp_path).repair
    assert not repair.met and len(repair.curve) > 2
    assert repair.curve[-1].drop < repair.curve[0].drop < 0.1
