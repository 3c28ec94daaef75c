"""The real Python bindings of TensorRT 8.6, 10 and 11, each over a stub library that can do nothing.

`python -m tests.backends.tensorrt_bindings FOLDER` installs them. It needs Linux on x86-64 and g++, and for 8.6 a
Python up to 3.11. They prove names, signatures and feature detection, and nothing about behaviour.
"""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "tensorrt-bindings")
WHEELS = {
    "8.6": "tensorrt-bindings==8.6.1",
    "10.3": "tensorrt-cu12-bindings==10.3.0",
    "10.13": "tensorrt-cu12-bindings==10.13.3.9.post1",
    "11.4": "tensorrt-cu13-bindings==11.4.0.106",
}
VERSIONS = [version for version in WHEELS if version != "8.6" or sys.version_info < (3, 12)]

_FRONT = "from tensorrt_bindings import *\nfrom tensorrt_bindings import __version__\n"


def install(folder: Path) -> None:
    for version in VERSIONS:
        target = folder / version
        if (target / "tensorrt.py").exists():
            continue
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", "--upgrade"
        subprocess.run([*pip, "--target", target, WHEELS[version]], check=True)
        binding = target / "tensorrt_bindings" / "tensorrt.so"
        undefined = subprocess.check_output(["nm", "-D", "-u", binding], text=True).split()
        names = [
            name for name in undefined if name.endswith("_INTERNAL") or name.startswith(("get", "initLib", "_ZN1"))
        ]
        (target / "stub.c").write_text(
            "".join(f"void *{name}() {{ return 0; }}\n" for name in names if "@" not in name)
        )
        for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser", "nvparsers"):
            file = target / f"lib{library}.so.{version.partition('.')[0]}"
            subprocess.run(["g++", "-x", "c", "-shared", "-fPIC", target / "stub.c", "-o", file], check=True)
        (target / "tensorrt.py").write_text(_FRONT)


if __name__ == "__main__":
    install(Path(sys.argv[1]) if sys.argv[1:] else FOLDER)
