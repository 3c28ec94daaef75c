"""What a checkpoint's pickle names, read without PyTorch and without running it."""

import re
import zipfile
from pathlib import Path

_MOST_BYTES = 1 << 26


def pickled(path: Path) -> bytes:
    """Empty if `torch.save` did not write the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
            return archive.open(name).read(_MOST_BYTES) if name else b""
    except (OSError, zipfile.BadZipFile, NotImplementedError, RuntimeError):
        return b""


def yolo_classes(content: bytes) -> set[str]:
    """The dotted names of Ultralytics' and YOLOv5's own classes in it."""
    found = re.findall(rb"c(ultralytics\.nn\.[\w.]+|models\.yolo)\n(\w+)\n", content)
    return {f"{module.decode()}.{name.decode()}" for module, name in found}
