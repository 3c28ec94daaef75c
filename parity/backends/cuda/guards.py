"""Running a kernel that cannot be trusted: between guard bands, on poisoned outputs, and more than once."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
import torch

from parity.backends.cuda import runtime
from parity.backends.cuda.entries import Call, Output
from parity.core.tensors import Array

Check: TypeAlias = Literal["out-of-bounds", "out-of-bounds-read", "input-overwritten", "unwritten", "stale", "race"]
Launch: TypeAlias = Callable[..., None]
"""Takes the grid, the block and then the kernel's arguments."""

REPEATS = 4
_POISON = 0x7FC5A5A5
"""As a float, a NaN that no arithmetic makes."""
_GUARDS = 0x5A, 0xC3
"""Bytes that are finite as floats, so that reading one at no weight is harmless, as it would be in production."""
_LEAST_GUARD = 1 << 20


class _Buffer:
    """Device memory with a band on each side that is at least as long as itself."""

    def __init__(self, content: Array | Output) -> None:
        self.content = content
        size = 4 * math.prod(content.shape) if isinstance(content, Output) else content.nbytes
        self._band = runtime.blocks(max(size, 1), _LEAST_GUARD) * _LEAST_GUARD
        self._whole = runtime.empty(size + 2 * self._band, dtype=torch.uint8)
        self.inside = self._whole[self._band : self._band + size]
        self.address = self._whole.data_ptr() + self._band
        if not isinstance(content, Output):
            self._original = runtime.to_device(np.frombuffer(content.tobytes(), np.uint8))

    def reset(self, guard: int, poisoned: bool) -> None:
        self._whole.fill_(guard)
        if isinstance(self.content, Output):
            self.inside.view(torch.int32).fill_(_POISON if poisoned and not self.content.zeroed else 0)
        else:
            self.inside.copy_(self._original)

    def trespass(self, guard: int) -> str | None:
        if len(after := (self._whole[-self._band :] != guard).nonzero()):
            return f"up to {int(after[-1]) + 1:,} bytes past the end"
        if len(before := (self._whole[: self._band] != guard).nonzero()):
            return f"up to {self._band - int(before[0]):,} bytes before the start"
        return None

    def overwritten(self) -> bool:
        return not isinstance(self.content, Output) and not torch.equal(self.inside, self._original)


class Trial:
    """One call of a kernel, tried in several conditions that each change one thing."""

    def __init__(self, launch: Launch, call: Call, parameters: str) -> None:
        self._launch, self._call = launch, call
        names = [parameter.split()[-1] for parameter in parameters.split(",")]
        self._arguments = arguments = list(zip(names, call.arguments, strict=True))
        self._buffers = {name: _Buffer(value) for name, value in arguments if not isinstance(value, int | float)}
        self.faults: dict[Check, str] = {}
        """What the kernel does wrong, as the rest of a sentence that begins with it."""

    def run(self) -> Array:
        """The stage's output from the smallest grid and zeroed memory, as a first run in production would give it."""
        usual = self._once()
        if differing := max(_differences(usual, self._once()) for _ in range(REPEATS)):
            self.faults["race"] = f"gives other results on the same input: {differing:,} elements changed between runs"

        poisoned = self._once(poisoned=True)
        unwritten = poisoned.view(np.int32) == _POISON
        if count := int(unwritten.sum()):
            self.faults["unwritten"] = f"never writes {count:,} of its {unwritten.size:,} output elements"
        spare = self._once(spare_blocks=1)
        if not differing:  # With a race, any other comparison of runs would differ too.
            if not count and (stale := _differences(usual, poisoned)):
                self.faults["stale"] = f"reads its output before writing it: {stale:,} elements depend on what it held"
            if moved := _differences(usual, self._once(guard=_GUARDS[1])):
                self.faults["out-of-bounds-read"] = (
                    f"reads outside its buffers: {moved:,} elements depend on what lies there"
                )
            if moved := _differences(usual, spare):
                what = f"lacks a bounds check: threads past the edge overwrite {moved:,} output elements"
                self.faults.setdefault("out-of-bounds", what)
        return self._call.result(usual)

    def _once(self, *, guard: int = _GUARDS[0], poisoned: bool = False, spare_blocks: int = 0) -> Array:
        # Outputs get the other byte, or a copy from past an input's end to past an output's would change nothing.
        guards = {name: guard ^ 0x11 * isinstance(b.content, Output) for name, b in self._buffers.items()}
        for name, buffer in self._buffers.items():
            buffer.reset(guards[name], poisoned)
        threads = self._call.threads
        block = (16, 16, 1) if len(threads) == 2 else (256, 1, 1)
        grid = [max(1, runtime.blocks(n, size)) + spare_blocks for n, size in zip(threads, block, strict=False)]
        values = [
            np.uintp(self._buffers[name].address) if name in self._buffers else value for name, value in self._arguments
        ]
        self._launch((*grid, 1, 1)[:3], block, *values)

        outputs: list[Array] = []
        for name, buffer in self._buffers.items():
            if where := buffer.trespass(guards[name]):
                when = " when the grid is larger than the output" if spare_blocks else ""
                self.faults.setdefault("out-of-bounds", f"writes {where} of `{name}`{when}")
            if buffer.overwritten():
                self.faults.setdefault("input-overwritten", f"writes into its input `{name}`")
            if isinstance(output := buffer.content, Output):
                outputs.append(buffer.inside.to("cpu", copy=True).numpy().view(output.dtype).reshape(output.shape))
        return self._call.written(*outputs)


def _differences(a: Array, b: Array) -> int:
    """Elements that differ by more than the order of an atomic sum explains."""
    if a.shape != b.shape:
        return abs(a.size - b.size)
    other = a.view(np.int32) != b.view(np.int32)
    return int((~np.isclose(a[other], b[other], rtol=1e-5, atol=1e-6, equal_nan=True)).sum())
