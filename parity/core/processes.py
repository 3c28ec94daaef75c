"""Starting child processes."""

import multiprocessing
import os
import signal
import sys
from typing import Any

from parity.core.devices import has_driver

_method = "spawn"

_ALLOCATOR = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=0x10000000:glibc.malloc.trim_threshold=0x20000000"
"""By default glibc gives each freed tensor back to the kernel, and the next one faults in again 4 KB at a time."""


def preload() -> None:
    """Start importing what a run needs in the background, beside this process's own imports. Children begin with it.

    They also get the environment as it is now, so this is for a process that makes one run.
    """
    global _method
    if "forkserver" in multiprocessing.get_all_start_methods():
        from multiprocessing import forkserver, resource_tracker

        forkserver.set_forkserver_preload(["parity.commands.session", "onnxruntime", *["torch"] * has_driver()])
        os.environ.setdefault("GLIBC_TUNABLES", _ALLOCATOR)  # Read only as a process starts.
        sys.warnoptions.append("ignore:resource_tracker")  # A child that we end leaves its libraries' locks to it.
        resource_tracker.ensure_running()  # First, since starting it unblocks the signal.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # Ctrl-C is for this process to answer.
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        _method = "forkserver"


def context() -> Any:
    """Never a plain fork, which neither CUDA nor a runtime's threads survive."""
    return multiprocessing.get_context(_method)
