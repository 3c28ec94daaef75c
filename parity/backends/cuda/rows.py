"""Detections of a batch of images, on the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from parity.backends.cuda import runtime
from parity.core.errors import InputError
from parity.core.tensors import Array


@dataclass(frozen=True)
class Rows:
    """Image `i` has the rows `values[i, :counts[i]]`; the rest is undefined. Counts stay on the GPU until asked for."""

    values: torch.Tensor
    """`[images, capacity, columns]` float32: x1, y1, x2, y2, score, class and any extras."""
    counts: torch.Tensor
    """`[images]` int32."""

    def __post_init__(self) -> None:
        """Kernels read raw memory, so anything else would give rubbish rather than an error."""
        values, counts = self.values, self.counts
        shaped = values.ndim == 3 and values.shape[2] >= 6 and counts.shape == values.shape[:1]
        typed = values.dtype == torch.float32 and counts.dtype == torch.int32
        if not (shaped and typed and values.is_contiguous() and counts.is_contiguous()):
            raise InputError(
                "rows must be contiguous float32 [images,capacity,6 or more] with int32 counts, "
                f"not {values.dtype} {list(values.shape)} with {counts.dtype} {list(counts.shape)}"
            )
        if {values.device.type, counts.device.type} != {runtime.DEVICE}:  # A host address would end the GPU's context.
            raise InputError(f"rows must be on the GPU, not on {values.device} with their counts on {counts.device}")

    @classmethod
    def empty(cls, images: int, capacity: int, columns: int) -> "Rows":
        return cls(runtime.empty(images, capacity, columns), runtime.empty(images, dtype=torch.int32))

    @classmethod
    def from_host(cls, images: Sequence[Array]) -> "Rows":
        counts = np.array([len(rows) for rows in images], np.int32)
        values = np.zeros((len(images), counts.max(), images[0].shape[1]), np.float32)
        for padded, rows in zip(values, images, strict=True):
            padded[: len(rows)] = rows
        return cls(runtime.to_device(values), runtime.to_device(counts))

    def split(self) -> list[torch.Tensor]:
        """Each image's rows, still on the GPU. Waits for the counts."""
        return [rows[:count] for rows, count in zip(self.values.unbind(), self.counts.tolist(), strict=True)]

    def to_host(self) -> list[Array]:
        counts = self.counts.tolist()
        values = self.values[:, : max(counts, default=0)].cpu().numpy()
        return [rows[:count] for rows, count in zip(values, counts, strict=True)]
