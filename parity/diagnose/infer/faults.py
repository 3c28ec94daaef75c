"""The faults of one layer that have no setting, or one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from onnx import NodeProto, helper
from torch import Tensor
from torch.nn import functional as F

from parity.diagnose.infer.network import Network, Patches
from parity.diagnose.infer.trials import Suspect, Trials
from parity.graph.replay import Function, Node
from parity.graph.replay.operators import BUILDERS

REBUILD = "Compare this layer in the file that the engine was built from with the reference's, and build it again."

_CLIPS = (-1.5, -2.5, -3.5, -4.5, -5.5)
"""Ranges to start from, as powers of two of the tensor's peak."""
_ACTIVATIONS: dict[str, Function] = {
    "ReLU": F.relu,
    "ReLU6": F.relu6,
    "SiLU": F.silu,
    "HardSwish": F.hardswish,
    "GELU": F.gelu,
    "Mish": F.mish,
    "a sigmoid": torch.sigmoid,
    "missing": torch.clone,
}
_ACTIVATION_OPS = ("Relu", "LeakyRelu", "PRelu", "Clip", "HardSwish", "Gelu", "Mish", "Elu", "Swish")
_RESIZES = (
    *(("nearest", where, way) for where in ("asymmetric", "half_pixel") for way in ("floor", "round_prefer_ceil")),
    ("nearest", "asymmetric", "ceil"),
    ("nearest", "align_corners", "floor"),
    *(
        (mode, where, "floor")
        for mode in ("linear", "cubic")
        for where in ("half_pixel", "asymmetric", "align_corners")
    ),
)


def simple_faults(trials: Trials) -> list[Suspect]:
    network = trials.network
    return [*_weights(network), *_activations(network), *_resizes(network), *_clips(trials)]


def fixed(cause: str, kind: str, layers: Sequence[str], patches: Patches, words: str, fix: str) -> Suspect:
    return Suspect(cause, kind, tuple(layers), lambda _: patches, lambda _: words, fix)


def _weights(network: Network) -> Iterator[Suspect]:
    for name in network.layers:
        weight, slot, node = network.weight(name), network.slot(name), network.graph.by_name[name]
        parts: dict[str, tuple[int, ...]] = {"weights are": (slot,)}
        if len(node.input) > 2 and node.input[2]:
            parts |= {"bias is": (2,), "weights and bias are": (slot, 2)}
        for part, slots in parts.items():
            yield Suspect(
                "weights",
                part,
                (name,),
                partial(_scaled, network, name, slots),
                partial(_scale_words, part),
                REBUILD,
                value=0.1,
                step=0.01,
                linear=True,
            )
        if weight.ndim == 4 and weight.shape[2] == weight.shape[3] > 1:
            for way, turned in (("flipped", partial(torch.flip, dims=(2, 3))), ("transposed", lambda w: w.mT)):
                patches = {name: network.with_argument(name, slot, turned)}
                yield fixed("weights", way, [name], patches, f"its kernels are {way}", REBUILD)


def _scale_words(part: str, value: float) -> str:
    if part == "weights are" and abs(1 + value) < 0.01:
        return "its weights are zero, or its input is"
    return f"its {part} {round(1 + value, 3 if abs(value) < 0.05 else 2) + 0:g} times the reference's"


def _scaled(network: Network, name: str, slots: tuple[int, ...], value: float) -> Patches:
    function = network.replay.steps[name].function
    return {name: lambda *given: function(*(x * (1 + value) if i in slots else x for i, x in enumerate(given)))}


def _activation_nodes(network: Network) -> Iterator[tuple[NodeProto, int, list[str]]]:
    """Each activation's last node, which of its inputs is the activation's, and the nodes that belong with it."""
    graph = network.graph
    for node in graph.nodes:
        if node.name not in network.replay.steps or node.output[0] not in graph.activations:
            continue
        if node.op_type in _ACTIVATION_OPS:
            yield node, 0, []
        for slot in (0, 1) if node.op_type == "Mul" else ():
            gate = graph.producer.get(node.input[1 - slot])
            if gate is not None and gate.op_type in ("Sigmoid", "HardSigmoid") and gate.input[0] == node.input[slot]:
                yield node, slot, [gate.name]


def _activations(network: Network) -> Iterator[Suspect]:
    found = list(_activation_nodes(network))
    fix = "Give the engine the reference's activation there."
    # A port, or a converter, often changes them all.
    for group in [[one] for one in found] + ([found] if len(found) > 1 else []):
        node, slot, others = group[0]
        before = network.graph.producer.get(node.input[slot])
        layers = (node.name, *others, *([before.name] if before else [])) if len(group) == 1 else (node.name,)
        subject = "its activation is" if len(group) == 1 else "this and every other activation is"
        every = "" if len(group) == 1 else "every "

        def patches(function: Function, group: Sequence[tuple[NodeProto, int, list[str]]] = group) -> Patches:
            return {n.name: partial(lambda slot, *given: function(given[slot]), slot) for n, slot, _ in group}

        for name, function in _ACTIVATIONS.items():
            yield fixed("activation", every + name, layers, patches(function), f"{subject} {name}", fix)
        yield Suspect(
            "activation",
            f"{every}leaky",
            layers,
            partial(lambda patches, slope: patches(partial(F.leaky_relu, negative_slope=slope)), patches),
            partial(lambda subject, slope: f"{subject} a leaky ReLU of slope {slope:.2f}", subject),
            fix,
            value=0.1,
            step=0.05,
        )


def _resizes(network: Network) -> Iterator[Suspect]:
    steps = network.replay.steps
    found = [n for n in network.graph.nodes if n.op_type == "Resize" and n.name in steps and steps[n.name].native]
    fix = "Give each Resize the reference's mode, or export again at opset 13 or later."
    for group in [[one] for one in found] + ([found] if len(found) > 1 else []):
        for mode, where, way in _RESIZES:
            settings = {"mode": mode, "coordinate_transformation_mode": where, "nearest_mode": way}
            protos = (
                helper.make_node("Resize", n.input, n.output, n.name, None, None, None, **settings) for n in group
            )
            patches = {p.name: BUILDERS["Resize"](Node(p, network.graph, network.replay.constants)) for p in protos}
            how = f"{mode}, with {where} coordinates" + (f" and {way} rounding" if mode == "nearest" else "")
            words = f"its mode is {how}" if len(group) == 1 else f"this and every other Resize is {how}"
            yield fixed("resize-mode", f"{len(group)} {how}", [node.name for node in group], patches, words, fix)


def _clips(trials: Trials) -> Iterator[Suspect]:
    """A range may belong to one layer's input, to all layers that read the tensor, or to the tensor itself."""
    network, readers = trials.network, defaultdict(list)
    for name, layer in network.layers.items():
        readers[layer.activation].append(name)
    fix = "Calibrate again with min-max on typical inputs, or keep this layer in FP16."
    for tensor, layers in readers.items():
        peak = max(float(trial.tensors[tensor].abs().max()) for trial in trials.all)
        steps, maker = network.replay.steps, network.graph.producer.get(tensor)
        everyone = [n.name for n in network.graph.consumers[tensor] if n.name in steps and steps[n.name].active]
        for nodes in dict.fromkeys(map(tuple, (*([name] for name in layers), layers, everyone))):
            named = (*(name for name in nodes if name in layers), *([maker.name] if maker else []))
            for start in _CLIPS:
                yield Suspect(
                    "clipping",
                    f"clip {len(nodes)}",
                    named,
                    partial(lambda nodes, t, p, value: clipped(network, nodes, {t: p * 2**value}), nodes, tensor, peak),
                    partial(_clip_words, tensor, peak),
                    fix,
                    value=start,
                    step=0.3,
                    starts=_CLIPS,
                )


def _clip_words(tensor: str, peak: float, value: float) -> str:
    return f"its input {tensor} is clipped at {peak * 2**value:.3g}, but reaches {peak:.3g}"


def clipped(network: Network, nodes: Sequence[str], ranges: Mapping[str, float]) -> Patches:
    return on_inputs(network, nodes, ranges, lambda x, limit: x.clamp(-limit, limit))


def on_inputs(
    network: Network, nodes: Sequence[str], ranges: Mapping[str, float], change: Callable[[Tensor, float], Tensor]
) -> Patches:
    """These nodes, with `change` made to each of their inputs that has a range."""

    def patched(name: str) -> Function:
        function = network.replay.steps[name].function
        limits = {slot: ranges[x] for slot, x in enumerate(network.graph.by_name[name].input) if x in ranges}
        return lambda *given: function(*(change(x, limits[i]) if i in limits else x for i, x in enumerate(given)))

    return {name: patched(name) for name in nodes}
