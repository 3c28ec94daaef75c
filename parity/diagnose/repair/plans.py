"""For each precision: how to build the model, and the order in which layers are worth keeping in float."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Literal

from parity.core.case import Precision
from parity.core.tensors import Tensors
from parity.diagnose.blame.ablation import Ablation
from parity.diagnose.blame.sites import Site
from parity.diagnose.blame.survey import survey
from parity.diagnose.judge import Judge
from parity.diagnose.study import CALIBRATORS, Calibration
from parity.graph.calibrate import calibrate
from parity.graph.convert import to_float_type
from parity.graph.model import FLOAT_TYPES, FP16_MAX, Graph
from parity.graph.quantise import default_layers, insert, weighted_layers

_RANKED_EXAMPLES = 16
_PERCENTILES = (99.9999, 100, 99.999)
"""Each tensor's range is the first of these, unless another halves its harm: smaller differences are noise."""
_CLEARLY_BETTER = 0.8
"""Likewise, a plain calibrator is taken only if its drop is below this part of the tuned ranges'."""
_FP16_LIMIT = FP16_MAX / 2
"""Other images will reach further than the calibration's did."""


@dataclass(frozen=True)
class Plan:
    build: Callable[[Collection[str]], Graph]
    """The model with these nodes in float."""
    order: list[list[str]]
    """Groups of nodes, those first that bring back most for their multiply-adds."""
    layers: frozenset[str]
    """The nodes that are in the low precision unless they are kept."""
    changes: list[str]
    always: Sequence[str] = ()
    """Nodes that stay in float whatever the search finds."""


def quantised_plan(
    graph: Graph, calibration: Calibration, judge: Judge, costs: Mapping[str, int], precision: Precision
) -> Plan:
    """Choose the scales, then order the layers. Those that read one tensor share its quantiser, and go together."""
    layers = weighted_layers(graph)
    options = [{name: seen.percentile(p) for name, seen in calibration.histograms.items()} for p in _PERCENTILES]
    tensor_of = {layer.name: layer.activation for layer in layers}
    harms: list[dict[str, float]] = []
    for ranges in options:
        harms.append(dict.fromkeys(ranges, 0.0))
        for site, harm in _harms(graph, insert(graph, layers, ranges, precision), judge).items():
            harms[-1][tensor_of[site.layer] if site.kind == "weight" else site.tensor] += harm
    picks = {name: min(range(len(options)), key=lambda i: harms[i][name] * (2 if i else 1)) for name in options[0]}
    tuned = "the range that harms least for each tensor"
    choices = {tuned: {name: options[i][name] for name, i in picks.items()}}
    choices |= {f"{c} calibration": calibration.ranges[c, calibration.images] for c in CALIBRATORS}
    drops = {
        label: judge(insert(graph, default_layers(graph), ranges, precision), f"Trying {label}").drop
        for label, ranges in choices.items()
    }
    label = min(drops, key=lambda label: drops[label] * (_CLEARLY_BETTER if label == tuned else 1))
    ranges = choices[label]

    # Such as a DFL convolution: it saves nothing in INT8, and a few images do not show all that it loses.
    usual = {layer.name for layer in default_layers(graph)}
    always = [name for name in tensor_of if name not in usual and costs[name] < sum(costs.values()) / 1000]
    groups = defaultdict(list)
    for layer in layers:
        if layer.name not in always:
            groups[layer.activation].append(layer.name)

    def worth(tensor: str) -> float:
        # Each option rounds differently, so their median is steadier than any one of them.
        return median(harm[tensor] for harm in harms) / _price(groups[tensor], costs)

    return Plan(
        lambda kept: insert(graph, (layer for layer in layers if layer.name not in kept), ranges, precision),
        [groups[tensor] for tensor in sorted(groups, key=worth, reverse=True)],
        frozenset(tensor_of),
        [
            "Quantisers only at the inputs of weighted layers, symmetric; weights by channel; biases in float.",
            f"Scales from {calibration.images} images, by {label}.",
        ],
        always,
    )


def half_plan(
    graph: Graph, feeds: Sequence[Tensors], judge: Judge, costs: Mapping[str, int], precision: Literal["fp16", "bf16"]
) -> Plan:
    """Whatever makes or reads a tensor near FP16's limit comes first, then each node by the harm of its rounding."""
    floats = [name for name in graph.producer if name in graph.activations and graph.element_type(name) in FLOAT_TYPES]
    peaks = calibrate(graph, floats, feeds) if precision == "fp16" else {}
    large = [name for name, peak in peaks.items() if peak > _FP16_LIMIT]
    first = list(dict.fromkeys(node.name for name in large for node in (graph.producer[name], *graph.consumers[name])))
    build = partial(to_float_type, graph, precision)
    harms: dict[str, float] = defaultdict(float)
    for site, harm in _harms(graph, build(first), judge).items():
        if site.layer in graph.by_name and site.layer not in first:
            harms[site.layer] += harm
    order = [[name] for name in sorted(harms, key=lambda name: -harms[name] / _price([name], costs))]
    changes = [f"{len(large)} tensors reach over half of FP16's limit, {large[0]} first."] if large else []
    return Plan(build, [first, *order] if first else order, frozenset(graph.by_name), changes)


def _price(nodes: Sequence[str], costs: Mapping[str, int]) -> float:
    """Changing precision costs a pass over the tensor, so even a node with no multiply-adds is not free."""
    return sum(costs.get(name, 0) for name in nodes) + sum(costs.values()) / 500 + 1


def _harms(graph: Graph, lowered: Graph, judge: Judge) -> dict[Site, float]:
    """In units that add up, and that compare between variants of one graph."""
    ablation = Ablation(graph, lowered, judge.pipeline, judge.examples[:_RANKED_EXAMPLES], judge.device)
    return {site: reading.harm**2 for site, reading in survey(ablation).items()}
