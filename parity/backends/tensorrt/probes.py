"""Reading an engine's inner tensors. They stay on the GPU."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from parity.backends.tensorrt import library
from parity.backends.tensorrt.build import Recipe
from parity.backends.tensorrt.layers import stored_tensors
from parity.backends.tensorrt.runner import TYPES, Runner
from parity.core.errors import UnsupportedError
from parity.core.tensors import DeviceArray

_MOST_BUILDS = 16
"""Bounds the search for groups that build, since a build can take minutes."""


class MarkedProbe:
    """Makes the tensors outputs, which undoes fusion. If they do not build together, they are read in groups."""

    def __init__(self, recipe: Recipe, tensors: Sequence[str]) -> None:
        self.runners: list[Runner] = []
        waiting = [tuple(tensors)]
        for _ in range(_MOST_BUILDS):
            if not waiting:
                break
            group = waiting.pop(0)
            try:
                self.runners.append(Runner(replace(recipe, exposed=group).plan()))
            except UnsupportedError:
                if half := len(group) // 2:
                    waiting += [group[:half], group[half:]]
        self.runners = self.runners or [Runner(recipe.plan())]

    def __call__(self, feeds: Mapping[str, DeviceArray]) -> dict[str, torch.Tensor]:
        return {name: tensor for runner in self.runners for name, tensor in runner(feeds).items()}


class FusedProbe:
    """Listens to the tensors that pass between fused layers. Those inside a fused layer never reach memory."""

    def __init__(self, recipe: Recipe, tensors: Sequence[str]) -> None:
        self._graph = recipe.graph
        self._wanted = set(tensors)
        self.runner = Runner(replace(recipe, debug=True).plan())
        self._stored = stored_tensors(self.runner.layers, recipe.graph)
        self.listener = _listener()
        self.runner.context.set_debug_listener(self.listener)
        self.runner.context.set_all_tensors_debug_state(True)
        self.runner.context.unfused_tensors_debug_state = True

    def __call__(self, feeds: Mapping[str, DeviceArray]) -> dict[str, torch.Tensor]:
        self.listener.heard = {}
        outputs = self.runner(feeds)
        found = {}
        for internal, tensor in self.listener.heard.items():
            fitting = [name for name in self._stored.get(internal, ()) if self._fits(name, tensor)]
            if len(fitting) == 1 and fitting[0] in self._wanted:  # A pair is never guessed.
                found[fitting[0]] = tensor
        return found | outputs

    def _fits(self, name: str, tensor: torch.Tensor) -> bool:
        value = self._graph.values.get(name)
        sizes = [] if value is None else [size.dim_value for size in value.type.tensor_type.shape.dim]
        return len(sizes) == tensor.dim() and all(a in (0, b) for a, b in zip(sizes, tensor.shape, strict=True))


def _listener() -> Any:
    base = library.load().IDebugListener

    class Listener(base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            self.heard: dict[str, torch.Tensor] = {}

        def process_debug_tensor(self, address: Any, place: Any, kind: Any, dims: Any, name: str, stream: int) -> bool:
            shape, dtype = torch.Size(tuple(dims)), TYPES.get(kind.name)
            if dtype is not None and shape.numel():
                torch.cuda.synchronize()
                memory = _memory(address, shape.numel() * dtype.itemsize, place.name == "DEVICE")
                self.heard[name] = memory.to("cuda", copy=True).view(dtype).view(shape)
                torch.cuda.synchronize()  # The address is valid only until this returns.
            return True

    return Listener()


def _memory(address: Any, size: int, on_device: bool) -> torch.Tensor:
    if not isinstance(address, int):
        unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(address, None)
    if not on_device:
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
