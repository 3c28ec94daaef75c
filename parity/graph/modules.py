"""Pairing a PyTorch model's module calls with the tensors of its float graph.

By value, since names mislead: BatchNorm is folded into its convolution, and some exporters keep no names at all.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from parity.core.tensors import Tensors
from parity.graph.fingerprints import Fingerprint, distances, fingerprint, graph_fingerprints
from parity.graph.model import Graph
from parity.graph.nodes import reads

if TYPE_CHECKING:
    import torch

_SAME_VALUES = 2e-4


class ModulePairs(Struct):
    calls: dict[int, str]
    """The tensor that each call returns, by the order in which calls end."""
    owners: dict[str, str]
    """The module that computes each tensor."""
    leaf_calls: int
    unpaired: list[str]
    """Leaf calls whose output is no tensor of the graph, in order."""


def is_program(module: "torch.nn.Module") -> bool:
    """Whether it holds a graph, as one from a .pt2 file does. Its types and device are then written into its code."""
    import torch

    return any(isinstance(part, torch.fx.GraphModule) for part in module.modules())


@contextmanager
def watching(module: "torch.nn.Module", see: Callable[[int, str, bool, Any], None]) -> Iterator[None]:
    """Call `see(index, path, is_leaf, output)` as each call ends. A shared module is named after its caller."""
    paths = {child: name for name, child in module.named_modules()}
    stack: list[tuple[torch.nn.Module, str]] = []
    ended = 0

    def enter(layer: "torch.nn.Module", _: Any) -> None:
        nonlocal ended
        path = paths[layer]
        if not stack:
            ended = 0
        elif name := next((name for name, child in stack[-1][0].named_children() if child is layer), None):
            path = f"{stack[-1][1]}.{name}".lstrip(".")
        stack.append((layer, path))

    def leave(layer: "torch.nn.Module", _: Any, output: Any) -> None:
        nonlocal ended
        see(ended, stack.pop()[1], next(layer.children(), None) is None, output)
        ended += 1

    handles = [layer.register_forward_pre_hook(enter) for layer in paths]
    handles += [layer.register_forward_hook(leave) for layer in paths]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def pair_modules(module: "torch.nn.Module", graph: Graph, feeds: Tensors) -> ModulePairs:
    import torch

    seen: list[tuple[int, str, bool, Fingerprint]] = []
    norms = {name for name, layer in module.named_modules() if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)}

    def see(index: int, path: str, leaf: bool, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel():
            seen.append((index, path, leaf, fingerprint(output.numpy())))

    with torch.no_grad(), watching(module, see):
        module(*(torch.tensor(array) for array in feeds.values()))
    tensors = graph_fingerprints(graph, feeds)
    pairs = ModulePairs({}, {}, sum(leaf for _, _, leaf, _ in seen), [])
    waiting: tuple[str, tuple[int, ...]] | None = None
    for index, path, leaf, values in seen:
        close = {name: error for name, error in distances(values, tensors).items() if error < _SAME_VALUES}
        if not close:
            if leaf:
                pairs.unpaired.append(path)
            waiting = (path, values.shape) if leaf else None
            continue
        tensor = min(close, key=close.__getitem__)
        if path in norms and waiting and waiting[1] == values.shape:  # Folded into the layer before it.
            path = pairs.unpaired.pop()
        if tensor not in pairs.owners:
            pairs.calls[index], pairs.owners[tensor] = tensor, path
        waiting = None
    _fill_owners(graph, pairs.owners)
    return pairs


def _fill_owners(graph: Graph, owners: dict[str, str]) -> None:
    """A tensor between calls belongs to the innermost module that holds the calls before and after it."""
    nodes = [node for node in graph.nodes if node.output[0] in graph.activations]
    for node in nodes:  # A linear layer on a sequence exports as a MatMul, then an Add of its bias.
        if node.op_type == "Add" and node.output[0] in owners and not graph.activations.issuperset(node.input):
            for name in graph.activations.intersection(node.input) & graph.producer.keys():
                if graph.producer[name].op_type == "MatMul":
                    owners.setdefault(name, owners[node.output[0]])
    before: dict[str, str] = dict(owners)
    after: dict[str, str] = dict(owners)
    for node in nodes:
        if earlier := [before[name] for name in reads(node) if name in before]:
            before |= {output: earlier[-1] for output in node.output if output not in before}
    for node in reversed(nodes):
        if later := [after[output] for output in node.output if output in after]:
            after |= {name: later[0] for name in reads(node) if name not in owners}
    for tensor in (before.keys() & after.keys()) - owners.keys():
        first, last = before[tensor].split("."), after[tensor].split(".")
        depth = next(
            (i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), min(len(first), len(last))
        )
        # Between two blocks, it is the later one that does work before its first call.
        owners[tensor] = ".".join(
            last[: depth + 1] if last[depth : depth + 1] and last[depth].isdigit() else last[:depth]
        )
