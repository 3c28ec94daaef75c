"""Reading an engine's inner tensors, as torch tensors on the GPU."""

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
from parity.graph.model import Graph
from parity.graph.replay import Replay

_MOST_BUILDS = 16
"""Bounds the search for groups that build, since a build can take minutes."""
_FAR_OFF, _RECOVERY = 0.1, 4.0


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
    """Listens to the tensors that pass between fused layers. Those inside a fused layer never reach memory.

    TensorRT-RTX hands them over in host memory, so this is far slower than `MarkedProbe`.
    """

    def __init__(self, recipe: Recipe, tensors: Sequence[str]) -> None:
        self._graph = recipe.graph
        self._wanted = set(tensors)
        self.runner = Runner(replace(recipe, debug=True).plan())
        self._names: dict[str, str] | None = None
        self.listener = _listener()
        self.runner.context.set_debug_listener(self.listener)
        self.runner.context.set_all_tensors_debug_state(True)
        self.runner.context.unfused_tensors_debug_state = True

    def __call__(self, feeds: Mapping[str, DeviceArray]) -> dict[str, torch.Tensor]:
        heard: dict[str, torch.Tensor] = {}
        self.listener.heard = heard
        outputs = self.runner(feeds)
        if self._names is None:
            written: dict[str, torch.Tensor] = {}
            Replay(self._graph, "cuda").run(feeds, written.__setitem__)
            stored = stored_tensors(self.runner.layers, self._graph) | {name: [name] for name in outputs}
            self._names = pair_heard(self._graph, stored, heard | outputs, written)
        return {
            name: heard[own] for name, own in self._names.items() if name in self._wanted and own in heard
        } | outputs


def pair_heard(
    graph: Graph,
    stored: Mapping[str, Sequence[str]],
    heard: Mapping[str, torch.Tensor],
    written: Mapping[str, torch.Tensor],
) -> dict[str, str]:
    """The internal tensor that holds each of `graph`'s, given their values as `written`. A pair is never guessed."""
    pairs, errors = {}, {}
    for internal, tensor in heard.items():
        fitting = [name for name in stored.get(internal, ()) if name in written and written[name].shape == tensor.shape]
        if len(fitting) == 1:
            right = written[name := fitting[0]].double()
            pairs[name] = internal
            errors[name] = float(((tensor.double() - right).norm() / right.norm().clamp(min=1e-30)).nan_to_num(1e30))
    # TensorRT moves scales and transposes across layers. Such a tensor is far off while the next ones are not, whereas
    # a real fault carries on; and leaving out a real one only widens the stretch that is blamed.
    after: dict[str, float] = {}
    for node in reversed(graph.nodes):
        for name in node.output:
            following = (result for reader in graph.consumers[name] for result in reader.output)
            after[name] = min((errors.get(result, after[result]) for result in following), default=torch.inf)
            if errors.get(name, 0.0) > max(_FAR_OFF, _RECOVERY * after[name]):
                del pairs[name], errors[name]
    return pairs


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
