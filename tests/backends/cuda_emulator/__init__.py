"""Where kernels run in tests: on the GPU, or emulated on the CPU by way of a C++ compiler."""

import ctypes
import platform
import re
import shutil
import subprocess
from functools import cache
from itertools import count
from pathlib import Path

import pytest

from parity.core import cache as store

HEADER = Path(__file__).with_name("cuda_fp16.h")
"""Named so that a kernel's own `#include <cuda_fp16.h>` finds it."""
_launches = count()


@cache
def _library(path):
    names = re.findall(r"__global__ void\s+(?:__launch_bounds__\(\w+\)\s+)?(\w+)", path.read_text())
    source = f'#include "{HEADER}"\n#include "{path}"\n' + "".join(f"EMULATE({name})\n" for name in names)

    def build(folder):
        options = ["-std=c++17", "-O1", "-ffp-contract=off", "-fcf-protection=none", "-shared", "-fPIC"]
        command = ["g++", *options, f"-I{HEADER.parent}", "-x", "c++", "-", "-o", folder / "kernels.so"]
        subprocess.run(command, input=source, text=True, check=True)

    key = store.digest(path, HEADER, Path(__file__), *sorted(path.parent.glob("*.cuh")))
    return ctypes.CDLL(store.folder("emulated", key, build) / "kernels.so")


def _launch(module, name, grid, block, arguments):
    sizes = (ctypes.c_uint * 7)(*grid, *block, next(_launches))
    getattr(_library(module.path), f"emulate_{name}")(sizes, ctypes.c_void_p(arguments))


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], autouse=True)
def machine(request, monkeypatch):
    """Imported into a test module, it runs each test both ways."""
    from parity.backends import cuda
    from parity.backends.cuda import runtime

    if request.param == "emulated":
        if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"):
            pytest.skip("the emulator needs g++ on x86-64 Linux")
        monkeypatch.setattr(runtime, "DEVICE", "cpu")
        monkeypatch.setattr(runtime.Module, "launch", _launch)
        monkeypatch.setattr(runtime, "architecture", lambda: "sm_80")
        monkeypatch.setattr(runtime, "synchronize", lambda: None)
        monkeypatch.setattr(cuda, "missing", lambda: None)
    return request.param
