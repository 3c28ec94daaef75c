"""Polygraphy's `--save-outputs` and `--save-inputs`, once their JSON is parsed."""

import base64
from collections.abc import Iterator
from typing import Any

from parity.core.errors import InputError
from parity.core.tensors import Array
from parity.io.formats.buffers import PICKLED
from parity.io.formats.npy import read_npy


def results(runners: list[Any]) -> Iterator[tuple[str, Array]]:
    """Tensors named `runner/iteration/output`, less the runner or the iteration where there is only one."""
    for runner, runs in runners:
        for name, tensor in iterations([run["outputs"] for run in runs]):
            yield f"{runner}/{name}" if len(runners) > 1 else name, tensor


def iterations(runs: list[Any]) -> Iterator[tuple[str, Array]]:
    for index, run in enumerate(runs):
        for name, saved in run.items():
            saved = saved.get("values", saved)
            if "tensor" in saved:
                raise InputError(f"holds {name!r} as a torch tensor, which {PICKLED}")
            tensor = read_npy(memoryview(base64.b64decode(saved["array"], validate=True)))
            yield f"{index}/{name}" if len(runs) > 1 else name, tensor
