"""Where each runtime needs Q/DQ in order to run a graph in integers."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from onnx import NodeProto

from parity.graph.model import Graph
from parity.graph.nodes import attributes
from parity.graph.quantise import WeightedLayer

_MOVERS = frozenset({"Flatten", "MaxPool", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"})
"""They only pick among the values of their first input, so their outputs keep its scale."""
_CLAMPS = frozenset({"Relu", "Clip"})
_SILU_FLOOR, _SIGMOID_END = -8.0, 10.0
"""Below the first, SiLU is within 0.003 of zero. Beyond the second, a sigmoid is within 0.00005 of 0 or 1."""


@dataclass(frozen=True)
class Form:
    """The Q/DQ that one runtime fuses."""

    runtime: str
    description: str
    symmetric: bool = False
    """Activations are int8 around zero. Otherwise they are uint8 with a zero point."""
    weight_limit: int = 127
    """The largest magnitude of a weight's code."""
    between: frozenset[str] = frozenset()
    """The operators that are to run in integers too, where they lie between two quantised layers."""
    whole_convolutions: bool = False
    """A convolution is fused only with Q/DQ on its output and an int32 bias."""
    follows_movers: bool = False
    """It follows integers through a Split, Resize or the like, and a further quantiser there would take time."""
    narrowest_first: int = 0
    """A first convolution with fewer weights than this for each channel is faster in float."""
    without: frozenset[str] = frozenset()
    """The weighted operators that it has no integer kernel for."""


SAFE_WEIGHT = 64
"""Without VNNI, x86 kernels add two products of 255 and a weight in 16 bits, which weights up to this size fit.

With learned rounding the bit that this gives up costs little, so a model is safe on whichever CPU it ends up.
"""

ONNX_RUNTIME = Form(
    "ONNX Runtime",
    "uint8 activations from each convolution through to the next, and weights of 7 bits, which cannot saturate",
    between=_MOVERS | _CLAMPS | {"Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid"},
    weight_limit=SAFE_WEIGHT,
    whole_convolutions=True,
    narrowest_first=32,
    without=frozenset({"ConvTranspose"}),
)
OPENVINO = Form(
    "OpenVINO",
    "uint8 activations after each activation function, and weights of 7 bits, which cannot saturate",
    between=_MOVERS | {"Add", "Concat"},
    follows_movers=True,
    weight_limit=SAFE_WEIGHT,
)
TENSORRT = Form(
    "TensorRT", "symmetric int8 on the inputs of weighted layers, int8 weights by channel, float biases", symmetric=True
)
FORMS = {"onnxruntime": ONNX_RUNTIME, "openvino": OPENVINO, "tensorrt": TENSORRT}
"""By backend."""


@dataclass(frozen=True)
class Placement:
    nodes: frozenset[str]
    """Those that read quantised values."""
    groups: list[list[str]]
    """The quantised tensors. Those of a group have one scale."""
    inside: frozenset[str]
    """The quantised tensors that an integer kernel makes, and of which no float value is left."""
    implied: frozenset[str]
    """The quantised tensors that need no Q/DQ of their own."""


def place(graph: Graph, layers: Iterable[WeightedLayer], form: Form) -> Placement:
    """For a float graph in which these layers are to be quantised."""
    chosen = {layer.name for layer in layers}
    leading: set[str] = set()
    for node in reversed(graph.nodes):
        readers = (reader.name for name in node.output for reader in graph.consumers.get(name, ()))
        if _can_join(graph, node, form) and any(name in chosen or name in leading for name in readers):
            leading.add(node.name)
    nodes, inside, groups = set[str](), set[str](), dict[str, list[str]]()
    for node in graph.nodes:
        inputs = [name for name in node.input if name in graph.activations]
        # Where a convolution's output stays float, its activation function does too, and integers start after that.
        follows = not form.whole_convolutions or not inside.isdisjoint(inputs)
        if node.name not in chosen and not (node.name in leading and follows):
            continue
        nodes.add(node.name)
        fused = node.op_type in _CLAMPS and _clamps_alone(graph, inputs[0]) and inputs[0] in inside
        if fused:  # The runtime drops a clamp that the next quantiser's range repeats.
            del groups[inputs[0]]
            inside.remove(inputs[0])
        whole = form.whole_convolutions and (node.op_type == "Conv" or _feeds(graph, node, chosen | leading))
        outputs = list(node.output) if whole or node.name in leading else []
        inside.update(outputs)
        for name in outputs if fused else (*inputs, *outputs):
            groups.setdefault(name, [name])
        if node.op_type in _MOVERS:
            joined = list(dict.fromkeys(member for name in (*inputs, *outputs) for member in groups[name]))
            groups |= dict.fromkeys(joined, joined)
    implied = {name for name in inside if form.follows_movers and graph.producer[name].op_type in _MOVERS}
    distinct = list({id(group): group for group in groups.values()}.values())
    return Placement(frozenset(nodes), distinct, frozenset(inside), frozenset(implied))


def _can_join(graph: Graph, node: NodeProto, form: Form) -> bool:
    live = [name in graph.activations for name in node.input]
    if node.op_type not in form.between or not live[0] or graph.element_type(node.input[0]) not in (0, 1):
        return False
    if node.op_type in _MOVERS or node.op_type in _CLAMPS:
        plain = attributes(node).get("mode", "nearest") == "nearest" and (
            node.op_type == "Split" or len(node.output) == 1
        )
        return plain and not any(live[1:])
    return all(live)


def _feeds(graph: Graph, node: NodeProto, names: Collection[str]) -> bool:
    return any(reader.name in names for reader in graph.consumers.get(node.output[0], ()))


def _clamps_alone(graph: Graph, tensor: str) -> bool:
    """Whether a clamp is all that reads a tensor which an operator has computed."""
    lone = len(graph.consumers[tensor]) == 1 and tensor not in (spec.name for spec in graph.outputs)
    return lone and tensor in graph.producer and graph.producer[tensor].op_type not in _MOVERS


def useful_range(graph: Graph, tensor: str) -> tuple[float, float]:
    """Outside this range, what reads the tensor gives the same for any value, so no codes need be spent there."""
    readers = [node for node in graph.consumers.get(tensor, ()) if node.op_type not in ("Shape", "Size")]
    whole = -float("inf"), float("inf")
    if not readers or tensor in (spec.name for spec in graph.outputs):
        return whole
    gates = {name for node in readers if node.op_type == "Sigmoid" for name in node.output}

    def of(node: NodeProto) -> tuple[float, float]:
        if node.op_type == "Sigmoid":
            return -_SIGMOID_END if len(readers) == 1 else _SILU_FLOOR, _SIGMOID_END
        if node.op_type == "Mul" and not gates.isdisjoint(node.input):
            return _SILU_FLOOR, whole[1]
        if node.op_type in ("Relu", "HardSwish"):
            return 0.0 if node.op_type == "Relu" else -3.0, whole[1]
        if node.op_type in _MOVERS or node.op_type == "Concat":
            return _widest(useful_range(graph, name) for name in node.output)
        return whole

    return _widest(map(of, readers))


def _widest(ranges: Iterable[tuple[float, float]]) -> tuple[float, float]:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)
