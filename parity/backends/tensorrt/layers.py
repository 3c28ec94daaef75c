"""An engine's fused layers, from the inspector, in terms of the ONNX graph."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from parity.backends.base import LayerInfo
from parity.core.case import Precision
from parity.graph.model import Graph

_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[^\[\]]*(?:\[ONNX Layer|$))", re.DOTALL)
_TYPES: dict[Precision, str] = {
    "fp8": "fp8",
    "int8": r"\bint8",
    "bf16": "bf16|bfloat",
    "fp16": "fp16|half",
    "fp32": r"fp32|\bfloat\b",
}
"""Narrowest first. 8.6 and 10 describe a type and a layout in one phrase."""
_KERNELS: dict[Precision, str] = {
    "fp8": "e4m3",
    "int8": r"int8|i8i8|i8f32|i88\d\d",
    "bf16": "bf16",
    "fp16": r"fp16|f16f16|h(884|1688|16816)",
    "fp32": "f32f32|scudnn|sgemm",
}
_VIEWS = ("Concat", "Split", "Slice", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
"""Operators that may need no layer at all."""
_PASSIVE = ("Reformat", "NoOp", "Constant", "Shuffle")
_HELPERS = ("kgen", *_PASSIVE)


@dataclass(frozen=True)
class FusedLayer:
    name: str
    kind: str = ""
    nodes: tuple[str, ...] = ()
    """From its metadata, since the names of layers and internal tensors mislead. A node may lie in several layers."""
    precision: Precision | None = None
    outputs: tuple[str, ...] = ()
    tactic: str = ""
    """The kernel that the builder chose."""


def read_layers(inspected: str) -> list[FusedLayer]:
    """An engine built without detailed profiling has names alone, and so no nodes or precisions."""
    entries = msgspec.json.decode(inspected).get("Layers", [])
    return [_layer(entry) if isinstance(entry, dict) else FusedLayer(entry) for entry in entries]


def _layer(entry: dict[str, Any]) -> FusedLayer:
    # Inputs decide: a float layer that quantises its result still computes in float.
    tensors = entry.get("Inputs") or entry.get("Outputs") or []
    types = " ".join(tensor.get("Datatype") or tensor.get("Format/Datatype", "") for tensor in tensors)
    tactic, weights = entry.get("TacticName", ""), entry.get("Weights")
    # With dynamic shapes, 8.6 gives "N/A" for every format. The weights' type and the kernel's name still tell.
    precision = _named(types, _TYPES) or _named(weights.get("Type", "") if isinstance(weights, dict) else "", _TYPES)
    precision = precision or _named(tactic, _KERNELS)
    if precision == "fp32" and "tf32" in tactic:
        precision = "tf32"
    # The parsers of 8.6 and 10.1 add a bar and the node's doc string or local function.
    nodes = tuple(dict.fromkeys(name.partition(" | ")[0] for name in _NODE.findall(entry.get("Metadata", ""))))
    outputs = tuple(tensor["Name"] for tensor in entry.get("Outputs", ()))
    kind = entry.get("LayerType", "")
    return FusedLayer(entry["Name"], kind, nodes, precision, outputs, tactic or str(entry.get("TacticValue", "")))


def _named(text: str, patterns: dict[Precision, str]) -> Precision | None:
    return next((name for name, pattern in patterns.items() if re.search(pattern, text.lower())), None)


def narrowest(layers: Sequence[FusedLayer]) -> Precision | None:
    """`None` unless a layer that computes tells: constants and copies are FP32 in an engine of any precision."""
    used = {layer.precision for layer in layers if layer.kind not in _PASSIVE}
    order: tuple[Precision, ...] = ("fp8", "int8", "bf16", "fp16", "tf32", "fp32")
    return next((precision for precision in order if precision in used), None)


def tactics(layers: Sequence[FusedLayer]) -> dict[str, str]:
    """The precision and kernel of each layer that computes, by a node: its own name may change with the build."""
    found: dict[str, list[str]] = {}
    for layer in layers:
        if layer.kind not in _PASSIVE:
            found.setdefault(min(layer.nodes, default=layer.name), []).append(f"{layer.precision} {layer.tactic}")
    return {name: " + ".join(kernels) for name, kernels in found.items()}


def by_node(layers: Sequence[FusedLayer]) -> dict[str, LayerInfo]:
    """A node in several layers belongs to the one with its main kernel; the others lay out its data or add its bias."""
    ordered = sorted(layers, key=lambda layer: (layer.kind not in _HELPERS, len(layer.nodes)))
    home = {node: LayerInfo(layer.precision, layer.name) for layer in ordered for node in layer.nodes}
    return {node: home[node] for layer in layers for node in layer.nodes}


def stored_tensors(layers: Sequence[FusedLayer], graph: Graph) -> dict[str, list[str]]:
    """For each internal tensor, the tensors of `graph` that it may hold: those that leave the layer that writes it."""
    last = {node: layer for layer in layers for node in layer.nodes}

    def leaves(name: str, layer: FusedLayer) -> bool:
        outside = [node for node in graph.consumers[name] if node.name not in layer.nodes and node.op_type != "Shape"]
        # Metadata can omit a fused activation, so a reader that is in no layer may be in this one.
        return bool(outside) and all(node.name in last or node.op_type in _VIEWS for node in outside)

    stored = {}
    for layer in layers:
        finished = [graph.by_name[node] for node in layer.nodes if last[node] is layer and node in graph.by_name]
        if len(layer.outputs) == 1:
            stored[layer.outputs[0]] = [name for node in finished for name in node.output if leaves(name, layer)]
    return stored
