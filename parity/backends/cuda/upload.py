"""Sending a batch of byte images to the GPU.

The bus is several times faster than one core's `memcpy`, so the cost is in filling the page-locked buffer. Threads
fill it in shares, and each share is sent while the later ones are still being filled.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
import torch

from parity.backends.cuda import runtime
from parity.core.devices import cores
from parity.core.tensors import Array, DeviceArray

THREADS = min(5, cores())
"""More would wait for the interpreter's lock longer than they save."""
_SHARE_BYTES = 2 << 20
"""The least that is worth waking a thread for."""


def upload(images: Sequence[DeviceArray]) -> tuple[list[int], list[torch.Tensor]]:
    """Each image's address on the GPU, and the tensors to hold until the kernel that reads them is launched."""
    on_host = [image for image in images if isinstance(image, np.ndarray)]
    starts = [0, *accumulate(image.nbytes for image in on_host)]
    buffers = [_send(on_host, starts)] if on_host else []
    sent = (buffers[0].data_ptr() + start for start in starts)
    addresses = []
    for image in images:
        if isinstance(image, np.ndarray):
            addresses.append(next(sent))
        else:
            buffers.append(runtime.to_device(image))
            addresses.append(buffers[-1].data_ptr())
    return addresses, buffers


def _send(images: list[Array], starts: list[int]) -> torch.Tensor:
    staging, buffer = runtime.pinned(starts[-1]), runtime.empty(starts[-1], dtype=torch.uint8)
    room = staging.numpy()

    def fill(share: tuple[int, int]) -> slice:
        for index in range(*share):
            room[starts[index] : starts[index + 1]].reshape(images[index].shape)[...] = images[index]
        return slice(starts[share[0]], starts[share[1]])

    count = max(1, min(2 * THREADS, len(images), starts[-1] // _SHARE_BYTES))
    shares = pairwise(len(images) * share // count for share in range(count + 1))
    for filled in _pool(os.getpid()).map(fill, shares) if count > 1 else map(fill, shares):
        buffer[filled].copy_(staging[filled], non_blocking=True)
    return buffer


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(THREADS, f"parity-upload-{process}")
