"""Whether there is a GPU."""

import ctypes
import os
import sys
from functools import cache


def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def has_driver() -> bool:
    try:
        cuda_driver()
    except OSError:
        return False
    return True


@cache
def gpu_missing() -> str | None:
    """Why no CUDA device can be used, or `None`. Without a driver it answers without importing torch."""
    if not has_driver():
        return "no NVIDIA driver"
    import torch

    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA"
    return None if torch.cuda.is_available() else "no CUDA device"


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def best_device() -> str:
    return "cpu" if gpu_missing() else "cuda"


def gpu_name() -> str | None:
    if gpu_missing():
        return None
    import torch

    return torch.cuda.get_device_name()
