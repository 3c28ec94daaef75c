"""`python -m parity.install [EXTRA ...]`: install what Parity needs, beside an environment's own runtimes.

It follows `pip install --no-deps`, so it imports only Python's own modules. pip cannot be told that one distribution
stands in for another: it would write `onnxruntime` over `onnxruntime-gpu`, and one OpenCV over another.
"""

import argparse
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata, util

from parity.core.libraries import BUILDS, installed, python

GPU = "gpu"
_KEPT = ("numpy", "torch", "torchvision")
"""A vendor's PyTorch and OpenCV are built against the NumPy that is there."""


def requirements(extras: list[str]) -> list[str]:
    """pip's arguments. What is there of `BUILDS` is left out, and what is there of `_KEPT` is held at its version."""
    present = {module for module in BUILDS if util.find_spec(module)}
    wanted = {requirement: re.split(r"[^\w.-]", requirement)[0] for requirement in _declared(extras)}
    builds, kept = {name for module in present for name in BUILDS[module]}, installed(*_KEPT)
    lines = [line for line, name in wanted.items() if name not in builds and name not in kept]
    if GPU in extras:
        lines = [re.sub(r"^onnxruntime\b", "onnxruntime-gpu", line) for line in lines]
    return [*lines, *(f"{name}=={version}" for name, version in kept.items())]


def too_old() -> Iterator[str]:
    """Of the libraries that are left as they are."""
    for name, floor in re.findall(r"(?m)^([\w-]+)>=([\d.]+)", "\n".join(_declared([]))):
        builds = next((group for group in BUILDS.values() if name in group), [name] if name in _KEPT else [])
        for build, version in installed(*builds).items():
            if _release(version) < _release(floor):
                yield f"{build} {version} is left as it is, but Parity needs {floor} or later; upgrade it"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _declared(extras: list[str], distribution: str = "parity") -> Iterator[str]:
    for line in metadata.requires(distribution) or ():
        if not (extra := re.search(r"""(?:;|\band)?\s*extra == ['"]([^'"]+)['"]""", line)):
            yield line
        elif extra[1] in extras:
            yield line.replace(extra[0], "").strip()


def _pip(*arguments: str, options: list[str]) -> None:
    """pip would report as a conflict each distribution that another stands in for."""
    command = ["-m", "pip", "install", "--no-warn-conflicts", *options, *arguments]
    print(python(), shlex.join(command), flush=True)
    if subprocess.call([sys.executable, *command]):
        sys.exit(2)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m parity.install",
        description="Install what Parity needs. Your ONNX Runtime, OpenCV, PyTorch and NumPy stay as they are.",
        epilog="Other options go to pip. Write them with an equals sign, as --index-url=URL.",
    )
    parser.add_argument("extras", nargs="*", metavar="EXTRA", help="such as yolo; gpu is ONNX Runtime's CUDA build")
    given, options = parser.parse_known_args()
    if not installed("parity"):
        parser.error("install Parity first: pip install --no-deps .")
    extras = [name for word in given.extras for name in word.split(",")]
    offered = {GPU, *(metadata.metadata("parity").get_all("Provides-Extra") or ())} - {"dev"}
    if wrong := [name for name in extras if name not in offered]:
        parser.error(f"unknown extra {wrong[0]!r}; choose from {', '.join(sorted(offered))}")
    if GPU in extras and list(installed(*BUILDS["onnxruntime"])) == ["onnxruntime"]:
        parser.error(f"ONNX Runtime's CPU build is installed. Remove it first: {python()} -m pip uninstall onnxruntime")
    for warning in too_old():
        print(f"warning: {warning}", file=sys.stderr)
    lines = requirements(extras)
    if yolo := [line for line in lines if line.startswith("ultralytics")]:  # It would bring an OpenCV of its own.
        _pip("--no-deps", *yolo, options=options)
        needs = [line for name in installed(*BUILDS["ultralytics"]) for line in _declared([], name)]
        lines = [line for line in lines if line not in yolo] + [line for line in needs if not line.startswith("opencv")]
    _pip(*lines, options=options)


if __name__ == "__main__":
    main()
