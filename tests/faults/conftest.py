import pytest

from parity.demo.networks import load
from tests.faults.suite import Rig, scenes


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    return Rig(folder, load("yolov8"), scenes(folder / "scenes", 3), 320)
