"""The places where a graph loses precision, each of which can be switched off by itself."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeAlias

import numpy as np
import torch
from onnx import NodeProto
from torch import Tensor

from parity.core.errors import UnsupportedError
from parity.graph.model import QUANTISERS, Graph
from parity.graph.nodes import attributes
from parity.graph.quantisers import LIMITS, Quantiser, quantisers
from parity.graph.replay.numbers import HALVES, to_codes
from parity.graph.replay.quantisation import along, dynamic_range

Mode: TypeAlias = Literal["both", "clipping", "rounding"]
"""Which of its two errors a site makes."""

Hook: TypeAlias = Callable[[Tensor, Mode], Tensor]
"""From a float value to the one that the target holds."""

MOVERS = frozenset(
    {"DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze"}
    | {"Tile", "Transpose", "Unsqueeze", "MaxPool", "Relu", "Resize"}
)
"""Operators that only pick among the values of their first input, and so add no error on that input's scale."""


@dataclass(eq=False)
class Site:
    """One scale on activations, one layer's constants, or one layer's rounding to FP16 or BF16."""

    kind: Literal["activation", "weight", "rounding"]
    layer: str
    """The operator that makes the tensor (or reads it, for an input or a weight); never a Q/DQ node."""
    tensor: str
    """The float tensor."""
    hooks: dict[str, Hook] = field(default_factory=dict)
    """By the name of the tensor that they replace."""
    weights: dict[int, tuple[Tensor, Hook]] = field(default_factory=dict)
    """By position among the layer's inputs: the float value, and what the target makes of it."""
    quantiser: Quantiser | None = None
    readers: list[str] = field(default_factory=list)
    """The operators that read the quantised value."""
    dtype: torch.dtype | None = None
    """The half type that it rounds to."""
    steps: dict[int, float] = field(default_factory=dict)
    """For each of `weights` that is quantised, the norm of an error of one step in every value."""
    borrowed: bool = False
    """The float weights are the reference's, since the file holds none."""

    def __repr__(self) -> str:
        return f"<{self.kind} {self.layer}>"


State: TypeAlias = Mapping[Site, Mode | float]
"""The sites that are switched on; a number multiplies a site's scale. The empty state is the float model."""


def is_mover(node: NodeProto) -> bool:
    return node.op_type in MOVERS and (node.op_type != "Resize" or attributes(node).get("mode", "nearest") == "nearest")


def origin(graph: Graph, tensor: str, through_movers: bool = False) -> NodeProto | None:
    """The operator that made a tensor's values, behind Q/DQ and casts; `None` for an input."""
    node = graph.producer.get(tensor)
    while node is not None and (
        node.op_type in QUANTISERS or node.op_type in ("Cast", "Identity") or (through_movers and is_mover(node))
    ):
        node = graph.producer.get(node.input[0])
    return node


def is_input(graph: Graph, tensor: str) -> bool:
    """Whether it holds only the values of the graph's inputs, however they were cut and joined."""
    node = origin(graph, tensor, through_movers=True)
    return node is None or (node.op_type == "Concat" and all(is_input(graph, name) for name in node.input))


def _readers(graph: Graph, tensor: str) -> Iterator[str]:
    for node in graph.consumers.get(tensor, ()):
        if node.op_type in QUANTISERS or node.op_type == "Cast":
            yield from _readers(graph, node.output[0])
        elif node.op_type not in ("Shape", "Size"):
            yield node.name


def _layer(graph: Graph, tensor: str) -> str:
    maker = origin(graph, tensor)
    return maker.name if maker is not None else next(_readers(graph, tensor), tensor)


def activation_sites(graph: Graph, device: torch.device) -> list[Site]:
    """Quantisers that repeat a neighbour's scale join its site: undoing one of them alone would bring nothing back."""
    sites: list[Site] = []
    by_source: dict[str, list[Site]] = {}
    by_output: dict[str, Site] = {}
    for quantiser in quantisers(graph):
        source = quantiser.source
        if not quantiser.activation or source is None or not quantiser.dequantise:
            continue
        hooks = {node.output[0]: _fake_quantiser(graph, quantiser, node, device) for node in quantiser.dequantise}
        before = _sites_before(graph, source, by_output)
        twin = next((site for site in by_source.get(source, ()) if _same_scale(site, quantiser)), None)
        if twin is not None:
            site = twin
            site.hooks |= hooks
        elif before and all(other is not None and _same_scale(other, quantiser) for other in before):
            site, *others = dict.fromkeys(filter(None, before))
            for other in others:  # The inputs of a Concat, tied to its scale.
                site.hooks |= other.hooks
                site.readers += other.readers
                sites.remove(other)
                by_output |= {name: site for name, owner in by_output.items() if owner is other}
                by_source = {name: [site if s is other else s for s in found] for name, found in by_source.items()}
            if others:
                site.layer, site.tensor = _layer(graph, source), source
            if not all(_symmetrical(graph, quantiser, node) for node in quantiser.dequantise):
                site.hooks |= hooks
        else:
            site = Site("activation", _layer(graph, source), source, hooks, quantiser=quantiser)
            sites.append(site)
        by_source.setdefault(source, []).append(site)
        by_output |= dict.fromkeys(quantiser.outputs, site)
        site.readers += [name for output in quantiser.outputs for name in _readers(graph, output)]
    return sites


def _sites_before(graph: Graph, tensor: str, by_output: Mapping[str, Site]) -> list[Site | None]:
    """The sites whose values `tensor` only rearranges; `None` for values that none has quantised."""
    if tensor in by_output:
        return [by_output[tensor]]
    node = graph.producer.get(tensor)
    if node is None or not (is_mover(node) or node.op_type == "Concat"):
        return [None]
    inputs = node.input if node.op_type == "Concat" else node.input[:1]
    return [site for name in inputs for site in _sites_before(graph, name, by_output)]


def _same_scale(site: Site, quantiser: Quantiser) -> bool:
    own = site.quantiser
    if own is None or own.range is None or quantiser.range is None or own.axis is not None:
        return False
    return own.element_type == quantiser.element_type and np.array_equal(own.range, quantiser.range)


def _symmetrical(graph: Graph, quantiser: Quantiser, dequantise: NodeProto) -> bool:
    """Whether the DQ node undoes the Q node's scale, as it should."""
    assert quantiser.quantise is not None
    pairs = zip(quantiser.quantise.input[1:], dequantise.input[1:], strict=False)
    return all(a == b or np.array_equal(graph.constant(a), graph.constant(b)) for a, b in pairs)  # type: ignore[arg-type]


def mismatched(graph: Graph, quantiser: Quantiser) -> bool:
    """Whether a value is quantised on one fixed scale and dequantised on another."""
    fixed = quantiser.quantise is not None and quantiser.scale is not None
    return fixed and not all(_symmetrical(graph, quantiser, node) for node in quantiser.dequantise)


def _fake_quantiser(graph: Graph, quantiser: Quantiser, dequantise: NodeProto, device: torch.device) -> Hook:
    kind = quantiser.element_type
    if quantiser.quantise is not None and quantiser.quantise.op_type == "DynamicQuantizeLinear":
        return _dynamic
    if quantiser.scale is None or quantiser.zero_point is None or quantiser.scale.ndim > 1 or kind not in LIMITS:
        raise UnsupportedError(f"{quantiser.source} is quantised by block, to FP4, or on a scale that is computed")
    low, high = LIMITS[kind]
    scale, zero = torch.tensor(quantiser.scale, device=device), torch.tensor(quantiser.zero_point, device=device)
    back, back_zero = scale, zero
    if odd := not _symmetrical(graph, quantiser, dequantise):
        stored = [graph.constant(name) for name in (*dequantise.input[1:], "")]
        back, back_zero = (
            torch.tensor(np.asarray(0 if a is None else a, np.float32), device=device) for a in stored[:2]
        )
    axis = quantiser.axis or 0
    shift = float(quantiser.zero_point.flat[0])
    simple = quantiser.axis is None and not odd

    def hook(x: Tensor, mode: Mode) -> Tensor:
        step, offset = along(scale, axis, x), along(zero, axis, x)
        if mode != "both":
            if simple:
                clipped = x.clamp(*(bound.item() for bound in quantiser.range or ()))
            else:
                clipped = x.clamp((low - offset) * step, (high - offset) * step)
            return clipped if mode == "clipping" else hook(x, "both").add_(x).sub_(clipped)
        if simple:  # Shifting the limits in place of the codes saves two passes.
            return to_codes(x / step, None, low - shift, high - shift, kind).mul_(step)
        return to_codes(x / step, offset, low, high, kind).sub_(along(back_zero, axis, x)).mul_(along(back, axis, x))

    return hook


def _dynamic(x: Tensor, mode: Mode) -> Tensor:
    if mode == "clipping":
        return x
    scale, zero = dynamic_range(x)
    return (x / scale).round_().clamp_(-zero, 255 - zero).mul_(scale)


def rounding_sites(graph: Graph) -> list[Site]:
    """One for each node that computes an FP16 or BF16 activation."""
    sites = []
    for node in graph.nodes:
        if is_mover(node) or node.op_type in QUANTISERS or node.op_type == "Concat":
            continue
        for name in node.output:
            if name in graph.activations and (dtype := HALVES.get(graph.element_type(name))):
                hooks: dict[str, Hook] = {name: partial(_round, dtype)}
                readers = list(_readers(graph, name))
                sites.append(Site("rounding", _layer(graph, name), name, hooks, readers=readers, dtype=dtype))
    return sites


def _round(dtype: torch.dtype, x: Tensor, mode: Mode) -> Tensor:
    """Overflow counts as clipping."""
    rounded = x.to(dtype).float()
    return rounded if mode == "both" else torch.where(rounded.isinf() == (mode == "clipping"), rounded, x)
