"""The bundled networks with their trained weights."""

from pathlib import Path

import numpy as np
import torch

from parity.core.errors import InputError, unknown
from parity.core.paths import resource
from parity.demo.designs import DESIGNS, RAW_DESIGNS, Network

HEADS: tuple[str, ...] = tuple(DESIGNS)


def weight_files(head: str) -> tuple[Path, ...]:
    """The files that hold a network's weights; a later one overrides an earlier one."""
    if head not in DESIGNS:
        raise unknown("demo network", head, HEADS)
    return tuple(resource("fixtures") / "weights" / f"{name}.npz" for name in DESIGNS[head].files)


def load(head: str, raw: bool = False) -> Network:
    """A trained network in eval mode and float32. With `raw`, a detector returns its undecoded maps."""
    files = weight_files(head)
    if raw and head not in RAW_DESIGNS:
        raise InputError(f"the demo {head} network has no raw heads; these do: {', '.join(RAW_DESIGNS)}")
    # Building draws initial weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        network = RAW_DESIGNS[head]() if raw else DESIGNS[head]()
    stored = {}
    for path in files:
        with np.load(path) as arrays:
            stored.update(arrays)
    for key, tensor in network.state_dict().items():
        if not key.endswith(("num_batches_tracked", "dfl.conv.weight")):  # neither is learnt
            tensor.copy_(torch.from_numpy(stored[key]))
    return network.eval()
