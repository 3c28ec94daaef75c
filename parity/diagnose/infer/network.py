"""The reference's graph in PyTorch, with weights that can be swapped and runs that start from the middle."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import combinations

import torch
from torch import Tensor

from parity.core.devices import best_device
from parity.core.tensors import Tensors
from parity.graph.convert import widen
from parity.graph.model import Graph
from parity.graph.nodes import attributes
from parity.graph.quantise import weighted_layers
from parity.graph.replay import Function, Replay, Visit

Patches = Mapping[str, Function]

_MOST_SOURCES = 3
"""Of a layer behind a Concat or a chain of residual sums."""


@contextmanager
def fitting() -> Iterator[None]:
    """Gradients only where they are asked for, and on this thread, which has the CUDA context."""
    with torch.inference_mode(False), torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


class Network:
    def __init__(self, graph: Graph) -> None:
        self.source, self.graph = graph, widen(graph)
        self.replay = Replay(self.graph, best_device())
        self.layers = {layer.name: layer for layer in weighted_layers(self.graph) if layer.name in self.replay.steps}
        self._order = {name: index for index, name in enumerate(self.layers)}
        self._choosing = [n for n in self.graph.nodes if n.op_type == "TopK" and n.name in self.replay.steps]
        self.plan_from = cache(self.replay.plan)
        self.unmixing: dict[str, Tensor] = {}
        """Matrices that the residuals of all inputs share."""
        for name in self.layers:
            self.set_weight(name, self.weight(name))

    @cached_property
    def depths(self) -> dict[str, int]:
        """For each node, the fewest weighted layers between it and an output."""
        depths: dict[str, int] = {}
        outputs = {spec.name for spec in self.graph.outputs}
        for node in reversed(self.graph.nodes):
            later = (other.name for name in node.output for other in self.graph.consumers.get(name, ()))
            steps = [depths[name] + (name in self.layers) for name in later]
            depths[node.name] = min(steps, default=0) if outputs.isdisjoint(node.output) else 0
        return depths

    @cached_property
    def neighbours(self) -> dict[str, list[str]]:
        """For each weighted layer, the nearest ones that feed it, that it feeds, or that are added to it."""
        sources: dict[str, list[str]] = {}
        pairs: list[tuple[str, str]] = []
        for node in self.graph.nodes:
            inputs = [sources[name] for name in node.input if sources.get(name)]
            latest = [found[0] for found in inputs]
            if node.name in self.layers:
                pairs += [(node.name, other) for found in inputs for other in found[:_MOST_SOURCES]]
            elif node.op_type == "Add":
                pairs += combinations(dict.fromkeys(latest), 2)
            merged = (
                [node.name] if node.name in self.layers else sorted(set().union(*inputs), key=self._order.__getitem__)
            )
            sources |= dict.fromkeys(self.graph.activations.intersection(node.output), merged[::-1])
        found: dict[str, list[str]] = {name: [] for name in self.layers}
        for one, other in dict.fromkeys(pairs):
            found[one].append(other)
            found[other].append(one)
        return found

    def slot(self, name: str) -> int:
        """Which of a layer's inputs is its weights. The other of the first two is its activation."""
        return list(self.graph.by_name[name].input).index(self.layers[name].weight)

    def weight(self, name: str) -> Tensor:
        return self.replay.steps[name].arguments[self.slot(name)]

    def set_weight(self, name: str, weight: Tensor) -> None:
        self.replay.steps[name].arguments[self.slot(name)] = _channels_last(weight)

    def with_argument(self, node: str, slot: int, change: Callable[[Tensor], Tensor]) -> Function:
        """A node's function, with one of its inputs changed first."""
        function = self.replay.steps[node].function
        return lambda *given: function(*given[:slot], change(given[slot]), *given[slot + 1 :])

    def with_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Function]:
        def replaced(name: str, weight: Tensor) -> Function:
            return self.with_argument(name, self.slot(name), lambda _: weight)

        return {name: replaced(name, weight) for name, weight in weights.items()}

    def inputs(self, feeds: Tensors) -> dict[str, Tensor]:
        """With the choices that each TopK makes on them, which every later run keeps, so that rows stay in place."""
        inputs = {name: _channels_last(x) for name, x in self.replay.inputs(self.graph.named(feeds)).items()}
        if chosen := [node.output[1] for node in self._choosing]:
            values = self.replay.execute(self.replay.plan(keep=chosen), inputs)
            inputs |= {name: values[name] for name in chosen}
        return inputs

    def _kept_choices(self, values: Mapping[str, Tensor]) -> dict[str, Function]:
        def kept(axis: int, indices: Tensor) -> Function:
            return lambda x, *_: (x.gather(axis, indices), indices)

        return {n.name: kept(attributes(n).get("axis", -1), values[n.output[1]]) for n in self._choosing}

    def run(
        self, inputs: Mapping[str, Tensor], patches: Patches | None = None, visit: Visit | None = None
    ) -> list[Tensor]:
        return list(self.replay.run(inputs, visit, {**self._kept_choices(inputs), **(patches or {})}).values())

    def tensors(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every tensor of one run, from which `rerun` can start anywhere."""
        return self.replay.execute(self.replay.plan(keep=[*self.graph.producer, *inputs]), inputs)

    def rerun(self, tensors: Mapping[str, Tensor], patches: Patches) -> list[Tensor]:
        """The outputs with some nodes replaced. Only what follows those nodes runs."""
        plan = self.plan_from(frozenset(patches))
        changed = self.replay.execute(plan, tensors, patches={**self._kept_choices(tensors), **patches})
        return list(self.replay.outputs({**tensors, **changed}).values())


def _channels_last(x: Tensor) -> Tensor:
    """oneDNN's and cuDNN's own layout."""
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
