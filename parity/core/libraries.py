"""Libraries that come in several builds, which pip installs over each other. It imports only Python's own modules."""

import sys
from importlib import metadata
from pathlib import Path
from shlex import quote
from shutil import which

BUILDS = {
    "onnxruntime": (
        *("onnxruntime-gpu", "onnxruntime-rocm", "onnxruntime-directml", "onnxruntime-openvino", "onnxruntime-qnn"),
        "onnxruntime",
    ),
    "cv2": ("opencv-contrib-python", "opencv-contrib-python-headless", "opencv-python", "opencv-python-headless"),
    "ultralytics": ("ultralytics", "ultralytics-opencv-headless"),
}
"""The distributions of each module. Parity asks for the last, so any other is the user's choice and is kept."""


def installed(*names: str) -> dict[str, str]:
    """The versions of those that are installed, in the order given."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def python() -> str:
    """This Python, as a user would type it."""
    usual = which("python")
    return "python" if usual and Path(usual).parent == Path(sys.executable).parent else quote(sys.executable)


def clashes() -> list[str]:
    """For each module whose builds lie over each other: what is wrong, and the command that mends it."""
    found = []
    for builds in (installed(*names) for names in BUILDS.values()):
        folders = {metadata.distribution(name).locate_file("") for name in builds}
        if len(folders) < len(builds):
            (kept, version), pip = next(iter(builds.items())), f"{python()} -m pip"
            found.append(
                f"{' and '.join(builds)} are installed in the same folder, so one has overwritten the other. "
                f"To keep {kept}: {pip} uninstall -y {' '.join(builds)} && {pip} install --no-deps {kept}=={version}"
            )
    return found
