"""Starting child processes."""

import multiprocessing
from typing import Any

_method = "spawn"


def preload(*modules: str) -> None:
    """Start importing these in the background, beside this process's own imports. Children then begin with them.

    They also get the environment as it is now, so this is for a process that makes one run.
    """
    global _method
    if "forkserver" in multiprocessing.get_all_start_methods():
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(list(modules))
        forkserver.ensure_running()
        _method = "forkserver"


def context() -> Any:
    """Never a plain fork, which neither CUDA nor a runtime's threads survive."""
    return multiprocessing.get_context(_method)
