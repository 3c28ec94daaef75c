"""For each precision: how to build the model, and the order in which layers are worth keeping in float."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from parity.core.errors import UnsupportedError
from parity.core.tensors import Tensors
from parity.core.words import plural
from parity.diagnose.judge import Judge, Measure
from parity.diagnose.repair.equalise import equalise
from parity.diagnose.repair.observe import observe
from parity.diagnose.repair.ranges import choose_ranges
from parity.diagnose.repair.rounding import corrected, learned, nearest
from parity.graph.calibrate import calibrate
from parity.graph.convert import to_float_type
from parity.graph.integers import Ranges, bias_of, grids, to_integers
from parity.graph.model import FLOAT_TYPES, FP16_MAX, Graph
from parity.graph.placement import TENSORRT, Form, place, useful_range
from parity.graph.quantise import WeightedLayer, default_layers, insert, weighted_layers

if TYPE_CHECKING:
    from parity.diagnose.blame.sites import Site

_RANKED_EXAMPLES = 16
_CAUTIONS = {"a little clipping": 30.0, "no clipping": 1e9, "more clipping": 3.0}
"""Ways to choose the ranges, the usual one first."""
_CLEARLY_BETTER = 0.8
"""Another is taken only if its drop is below this part of the usual one's: smaller differences are noise."""
_LEFT_BY_LEARNING = 0.2
"""About this much of the harm of rounding weights to the nearest is left after learned rounding."""
_FP16_LIMIT = FP16_MAX / 2
"""Other images will reach further than the calibration's did."""

Prices = Callable[[Graph, Sequence[WeightedLayer]], Mapping[str, float]]
"""What it costs to run each of these layers in float, in any unit."""


@dataclass(frozen=True)
class Plan:
    build: Callable[[Collection[str]], Graph]
    """The model with these nodes in float."""
    rank: Callable[[], list[list[str]]]
    """Groups of nodes, those first that bring back most for their cost. It is slow, and often not needed."""
    layers: frozenset[str]
    """The nodes that are in the low precision unless they are kept."""
    changes: list[str]
    always: Sequence[str] = ()
    """Nodes that stay in float whatever the search finds."""


def int8_plan(
    graph: Graph,
    feeds: Sequence[Tensors],
    form: Form,
    judge: Judge,
    measure: Measure,
    costs: Mapping[str, int],
    prices: Prices,
) -> Plan:
    """Round the weights, then choose the ranges by the drop that `measure` finds."""
    graph, equalised = equalise(graph, _candidates(graph, costs, form)[0], feeds)
    layers, always = _candidates(graph, costs, form)
    nodes = [graph.by_name[name] for name in place(graph, layers, form).nodes]
    tensors = {name for node in nodes for name in (*node.input, *node.output) if name in graph.activations}
    seen = observe(graph, tensors, layers, feeds)
    weights = {
        x.name: learned(x, form.weight_limit, seen.inputs.get(x.name), bias_of(graph, x) is not None) for x in layers
    }

    def build(ranges: Ranges, kept: Collection[str]) -> Graph:
        chosen = [layer for layer in layers if layer.name not in kept]
        steps = grids(graph, chosen, ranges, form)
        stored = {x.name: corrected(x, weights[x.name], seen.inputs.get(x.name), steps[x.activation]) for x in chosen}
        return to_integers(graph, chosen, ranges, stored, form)

    options = {label: choose_ranges(graph, seen, form, caution) for label, caution in _CAUTIONS.items()}
    drops = {label: measure(build(ranges, ()), f"Trying {label}").drop for label, ranges in options.items()}
    label = min(drops, key=lambda label: drops[label] * (_CLEARLY_BETTER if label == next(iter(drops)) else 1))
    ranges = options[label]

    def rank() -> list[list[str]]:
        plain = to_integers(graph, layers, ranges, {x.name: nearest(x, form.weight_limit) for x in layers}, form)
        return _ranked(graph, layers, form, _harms(graph, plain, judge), prices(graph, layers), _LEFT_BY_LEARNING)

    changes = [
        f"Q/DQ as {form.runtime} fuses it: {form.description}.",
        "Weights are stored as integers, rounded so that each layer's output changes least; biases are corrected.",
        f"Ranges from {len(feeds)} inputs, with {label}. Values that an activation function ignores are left out.",
    ]
    if equalised:
        changes.append(f"In {plural(equalised, 'tensor')}, differences between channels were moved into the weights.")
    return Plan(partial(build, ranges), rank, frozenset(layer.name for layer in layers), changes, always)


def fp8_plan(graph: Graph, ranges: Mapping[str, float], judge: Judge, costs: Mapping[str, int]) -> Plan:
    """FP8 rounds in proportion to each value, so a narrower range would gain nothing."""
    layers, always = _candidates(graph, costs, TENSORRT)

    def build(kept: Collection[str]) -> Graph:
        return insert(graph, (layer for layer in layers if layer.name not in kept), ranges, "fp8")

    return Plan(
        build,
        lambda: _ranked(graph, layers, TENSORRT, _harms(graph, build(()), judge), costs),
        frozenset(layer.name for layer in layers),
        ["Quantisers only at the inputs of weighted layers, with min-max ranges; weights by channel; biases in float."],
        always,
    )


def _candidates(graph: Graph, costs: Mapping[str, int], form: Form) -> tuple[list[WeightedLayer], list[str]]:
    """The layers to quantise, and the names of those that never are."""
    every, usual, total = weighted_layers(graph), {layer.name for layer in default_layers(graph)}, sum(costs.values())
    fused = place(graph, (layer for layer in every if layer.name in usual or len(layer.values) > 1), form).nodes

    def stays_float(layer: WeightedLayer) -> bool:
        node, share = graph.by_name[layer.name], costs[layer.name] / (total or 1)
        # Such as a DFL convolution: it saves nothing in INT8, and a few images do not show all that it loses.
        useless = layer.name not in usual and share < 0.001
        if not (form.whole_convolutions and node.op_type == "Conv"):
            return useless or node.op_type in form.without
        first = layer.activation not in graph.producer and layer.values[0].size < form.narrowest_first and share < 0.1
        # In integers its output would have 8 bits, which is too coarse for coordinates, though not for logits.
        last = not any(reader.name in fused for reader in graph.consumers.get(node.output[0], ()))
        coarse = last and share < 0.01 and not math.isfinite(useful_range(graph, node.output[0])[0])
        # Between two integer layers, even a small one in float would cost two changes of type and layout.
        return first or (coarse and layer.name in usual) or (useless and len(layer.values) == 1)

    always = [layer.name for layer in every if stays_float(layer)]
    layers = [layer for layer in every if layer.name not in always]
    if not layers:
        raise UnsupportedError(f"{form.runtime} has no integer kernel for any weighted layer of this graph")
    return layers, always


def _ranked(
    graph: Graph,
    layers: Sequence[WeightedLayer],
    form: Form,
    harms: Mapping["Site", float],
    prices: Mapping[str, float],
    weight_share: float = 1.0,
) -> list[list[str]]:
    """Layers that read one tensor share its quantiser, and go together."""
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.activation].append(layer.name)

    def worth(names: list[str]) -> float:
        left = place(graph, (layer for layer in layers if layer.name not in names), form)
        rounded = {name for group in left.groups for name in group}
        gains = (
            harm * (weight_share * (site.layer in names) if site.kind == "weight" else site.tensor not in rounded)
            for site, harm in harms.items()
        )
        return sum(gains) / _price(names, prices)

    return sorted(groups.values(), key=worth, reverse=True)


def half_plan(
    graph: Graph, feeds: Sequence[Tensors], judge: Judge, costs: Mapping[str, int], precision: Literal["fp16", "bf16"]
) -> Plan:
    """Whatever makes or reads a tensor near FP16's limit comes first, then each node by the harm of its rounding."""
    floats = [name for name in graph.producer if name in graph.activations and graph.element_type(name) in FLOAT_TYPES]
    peaks = calibrate(graph, floats, feeds) if precision == "fp16" else {}
    large = [name for name, peak in peaks.items() if peak > _FP16_LIMIT]
    first = list(dict.fromkeys(node.name for name in large for node in (graph.producer[name], *graph.consumers[name])))
    build = partial(to_float_type, graph, precision)

    def rank() -> list[list[str]]:
        harms: dict[str, float] = defaultdict(float)
        for site, harm in _harms(graph, build(first), judge).items():
            if site.layer in graph.by_name and site.layer not in first:
                harms[site.layer] += harm
        order = [[name] for name in sorted(harms, key=lambda name: -harms[name] / _price([name], costs))]
        return [first, *order] if first else order

    changes = [f"{len(large)} tensors reach over half of FP16's limit, {large[0]} first."] if large else []
    return Plan(build, rank, frozenset(graph.by_name), changes)


def _price(nodes: Sequence[str], costs: Mapping[str, float]) -> float:
    """Changing precision costs a pass over the tensor, so even a node with no multiply-adds is not free."""
    return sum(costs.get(name, 0) for name in nodes) + (sum(costs.values()) / 500 or 1)


def _harms(graph: Graph, lowered: Graph, judge: Judge) -> dict["Site", float]:
    """In units that add up."""
    from parity.diagnose.blame.ablation import Ablation
    from parity.diagnose.blame.survey import survey

    ablation = Ablation(graph, lowered, judge.pipeline, judge.examples[:_RANKED_EXAMPLES], judge.device)
    return {site: reading.harm**2 for site, reading in survey(ablation).items()}
