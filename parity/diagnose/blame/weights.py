"""Finding the float value of each quantised or half-precision constant, so that its error can be undone."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from onnx import NodeProto
from torch import Tensor

from parity.diagnose.blame.sites import Hook, Mode, Site
from parity.graph.constants import stored
from parity.graph.model import WEIGHTED, Graph
from parity.graph.quantisers import Quantiser, quantiser_behind
from parity.graph.replay import Replay
from parity.graph.replay.numbers import HALVES
from parity.graph.replay.quantisation import along

_SAMPLE = 2048
_TELLING = 24
"""This many values of each sign identify a tensor."""


def weight_sites(graph: Graph, replay: Replay, reference: Graph) -> tuple[list[Site], list[str]]:
    """The sites, and the layers whose float weights are neither in the file nor in the reference."""
    pairing = _Pairing(reference)
    sites, unpaired = [], []
    for name, step in replay.steps.items():
        node = graph.by_name.get(name)
        # Position embeddings depend on the input's length alone, and are looked up on the host.
        if node is None or not (step.active or node.op_type == "Gather"):
            continue
        narrow = [
            position
            for position, tensor in enumerate(node.input)
            if isinstance(step.arguments[position] if position < len(step.arguments) else None, Tensor)
            and step.arguments[position].is_floating_point()
            and _is_narrow(graph, tensor)
        ]
        if not narrow or node.op_type == "DequantizeLinear":
            continue
        narrow.sort(key=lambda position: -step.arguments[position].numel())
        main = node.input[narrow[0]]
        site = Site("weight", name, main, quantiser=quantiser_behind(graph, main), readers=[name])
        site.dtype = None if site.quantiser else HALVES.get(graph.element_type(main))
        twin: NodeProto | None = None
        for position in narrow:
            quantiser, held = quantiser_behind(graph, node.input[position]), replay.constants[node.input[position]]
            value = replay.constants.get(quantiser.source or "") if quantiser else None
            if value is None:
                twin, value = pairing.find(node, position, held, quantiser, twin)
                site.borrowed |= position == narrow[0]
            if value is None and position == narrow[0] and held.numel() > 1:
                unpaired.append(name)
            if value is not None and not torch.equal(value, held):
                site.weights[position] = (
                    value.to(step.arguments[position].device),
                    _hook(step.arguments[position], quantiser),
                )
                step_sizes = quantiser.scale if quantiser else None
                if step_sizes is None and (kept := stored(graph, node.input[position])):
                    step_sizes = np.asarray(kept.absolute)
                if step_sizes is not None:
                    site.steps[position] = math.sqrt(value.numel() * float(np.mean(np.square(step_sizes))))
        if site.weights:
            sites.append(site)
    return sites, unpaired


def misfit(site: Site) -> bool:
    """Whether a layer's constants are further from their float values than rounding and clipping can take them."""
    for index, (position, (value, hook)) in enumerate(site.weights.items()):
        if index and site.quantiser is not None and value.ndim != 1:
            continue
        held, allowed = hook(value, "both"), 0.05 * float(value.norm()) + site.steps.get(position, 0.0)
        if held.isfinite().all() and float((held - hook(value, "clipping")).norm()) > allowed + 1e-3:
            return True
    return False


def has_other_weights(replay: Replay, sites: Sequence[Site], unpaired: Sequence[str], reference: Graph) -> list[str]:
    """The weighted layers whose weights, with all rounding undone that can be, are not the reference's."""
    pairing, floats = _Pairing(reference), {site.layer: site.weights for site in sites if site.weights}
    found = []
    for name, step in replay.steps.items():
        if step.active and replay.graph.by_name[name].op_type in WEIGHTED and len(step.arguments) > 1:
            value = floats[name][1][0] if 1 in floats.get(name, ()) else step.arguments[1]
            if isinstance(value, Tensor) and (name in unpaired or not pairing.has(value.cpu())):
                found.append(name)
    return found


def _is_narrow(graph: Graph, tensor: str) -> bool:
    node = graph.producer.get(tensor)
    if graph.element_type(tensor) in HALVES or (node is not None and node.op_type == "DequantizeLinear"):
        return True
    return node is not None and bool(node.input) and _is_narrow(graph, node.input[0])


def _hook(held: Tensor, quantiser: Quantiser | None) -> Hook:
    def hook(value: Tensor, mode: Mode) -> Tensor:
        if mode == "both":
            return held
        if quantiser is None or quantiser.range is None or quantiser.scale is None or quantiser.scale.ndim > 1:
            return torch.where(held.isinf() == (mode == "clipping"), held, value)
        low, high = (along(torch.tensor(b, device=held.device), quantiser.axis or 0, held) for b in quantiser.range)
        clipped = value.clamp(low, high)
        return clipped if mode == "clipping" else held + value - clipped

    return hook


class _Pairing:
    """Names do not survive every exporter and quantiser, but signs survive any scale, even a wrong one."""

    def __init__(self, reference: Graph) -> None:
        self.reference = reference

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self.reference)

    @cached_property
    def _by_shape(self) -> dict[torch.Size, list[tuple[NodeProto, Tensor]]]:
        index = defaultdict(list)
        for node in (self.reference.by_name[name] for name in self._replay.steps):
            for _, value in self._constants(node):
                index[value.shape].append((node, value))
        return index

    def _constants(self, node: NodeProto) -> Iterator[tuple[int, Tensor]]:
        for position, name in enumerate(node.input):
            value = self._replay.constants.get(name)
            if isinstance(value, Tensor) and value.is_floating_point():
                yield position, value
                if value.ndim == 2:  # Gemm and MatMul store the same layer turned.
                    yield position, value.T

    def has(self, value: Tensor) -> bool:
        sample = _sample(value)
        others = (_sample(other) for _, other in self._by_shape[value.shape])
        return any((other - sample).norm() <= 1e-3 * sample.norm() for other in others)

    def find(
        self, node: NodeProto, position: int, held: Tensor, quantiser: Quantiser | None, twin: NodeProto | None
    ) -> tuple[NodeProto | None, Tensor | None]:
        """The reference's node and value for `held`. `twin` is the node that a larger constant was found in."""
        nodes, sample = self.reference.by_name, _sample(held)
        named = twin or nodes.get(node.name) or nodes.get(node.name.removesuffix("_quant"))
        for place, value in self._constants(named) if named is not None else ():
            if place == position and value.shape == held.shape and _signs_agree(sample, _sample(value)):
                return named, value
        options = [(other, value, _sample(value)) for other, value in self._by_shape[held.shape]]
        options = [option for option in options if _signs_agree(sample, option[2])]
        if not options:
            return twin, None
        other, value, theirs = min(options, key=lambda option: float((option[2] - sample).abs().nan_to_num().sum()))
        step = float(quantiser.scale.max()) if quantiser and quantiser.scale is not None else 0
        close = bool(((theirs - sample).abs() <= step + theirs.abs() / 128).all())
        telling = min(int((sample > 0).sum()), int((sample < 0).sum())) >= _TELLING
        return (other if telling else twin, value) if close or telling else (twin, None)


def _sample(value: Tensor) -> Tensor:
    count = value.numel()
    return value.flatten() if count <= _SAMPLE else value.take(torch.arange(_SAMPLE) * (count - 1) // (_SAMPLE - 1))


def _signs_agree(held: Tensor, value: Tensor) -> bool:
    return int((held * value < 0).sum()) <= int((held != 0).sum()) // 100
