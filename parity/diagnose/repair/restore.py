"""The float model inside a quantised or half-precision file, so that its repair keeps the file's names and metadata."""

from collections.abc import Iterator

from onnx import helper

from parity.core.tensors import Array, to_numpy
from parity.diagnose.blame.weights import weight_sites
from parity.graph.convert import redirect, widen
from parity.graph.lower import to_qdq
from parity.graph.model import Graph
from parity.graph.nodes import attributes, drop_unused
from parity.graph.quantisers import without_activation_quantisers
from parity.graph.replay import Replay
from parity.graph.weights import stored_as


def float_versions(deployed: Graph, reference: Graph) -> Iterator[Graph]:
    """First with the reference's value for each constant that was rounded, then with the file's own values."""
    if deployed.precision == "fp32":
        yield deployed
        return
    lowered = to_qdq(deployed)
    replay = Replay(widen(without_activation_quantisers(lowered, reference)))
    graph = replay.graph
    held = {
        (reader.name, position): to_numpy(replay.constants[name])
        for node in graph.nodes
        if node.op_type == "DequantizeLinear" and (name := node.output[0]) in replay.constants
        for reader in graph.consumers[name]
        for position, tensor in enumerate(reader.input)
        if tensor == name
    }
    sites, _ = weight_sites(lowered, replay, reference)
    exact = {(site.layer, position): to_numpy(value) for site in sites for position, (value, _) in site.weights.items()}
    yield _with_constants(graph, held | exact)
    yield _with_constants(graph, held)


def _with_constants(graph: Graph, values: dict[tuple[str, int], Array]) -> Graph:
    """`values` are by node and input position. What is left of Q/DQ and of casts is dropped."""
    model, weights = graph.draft(), dict(graph.weights)
    outputs = {spec.name for spec in graph.outputs}
    same: dict[str, str] = {}
    for node in model.graph.node:
        redirect(node, same)
        if node.op_type == "Cast" and graph.element_type(node.input[0]) == attributes(node)["to"]:
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
        if node.op_type == "Identity" and node.output[0] not in outputs:
            same[node.output[0]] = node.input[0]
        for position in range(len(node.input)):
            if (value := values.get((node.name, position))) is not None:
                node.input[position] = f"{node.name}/input_{position}"
                stored = next((t for t in model.graph.initializer if t.name == node.input[position]), None)
                (stored or model.graph.initializer.add()).CopyFrom(stored_as(node.input[position], value, weights))
        # ONNX Runtime's operator form adds this to the float graph's names, which the keep-in-float lists must use.
        node.name = node.name.removesuffix("_quant")
    del model.graph.value_info[:]
    model.ir_version = max(model.ir_version, 4)
    drop_unused(model.graph)
    return Graph(model, weights)
