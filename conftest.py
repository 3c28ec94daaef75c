"""Fixtures for the tests and the docs' examples."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The folder of real models and photos. Without it a test is skipped, or fails in CI."""
    folder = os.environ.get("PARITY_TEST_DATA")
    if not folder or not Path(folder, "models").is_dir():
        (pytest.fail if os.environ.get("PARITY_REQUIRE_DATA") else pytest.skip)("PARITY_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def photos(data):
    return data / "coco128" / "images" / "train2017"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
