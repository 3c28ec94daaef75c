"""The layers to keep in float, in the forms that other tools take. A tool that cannot make the precision gets none."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from parity.core.case import QUANTISED, Precision
from parity.graph.model import WEIGHTED, Graph
from parity.graph.placement import ONNX_RUNTIME, OPENVINO, TENSORRT, Form, place
from parity.graph.quantise import weighted_layers

_MODELOPT = "modelopt.onnx.quantization.quantize"


def recipes(graph: Graph, kept: Sequence[str], precision: Precision, form: Form) -> dict[str, tuple[str, str]]:
    """By file name: what it is for, and its text. `graph` is the float model whose nodes they name."""
    patterns = [f"^{re.escape(name)}$" for name in kept]  # ModelOpt reads each name as a regular expression.
    operators = sorted(WEIGHTED.intersection(node.op_type for node in graph.nodes))
    calls: dict[str, tuple[str, dict[str, Any]]] = {}
    flags: list[str] = []
    arguments: dict[str, Any]
    if precision == "int8":
        calls["onnxruntime"] = "ONNX Runtime's quantize_static", _quantize_static(graph, kept, operators, form)
        flags = ["--int8", "--fp16", *_layer_precisions(kept, "fp16")]
        if form is OPENVINO:
            calls["nncf"] = "nncf.IgnoredScope", {"names": kept}
    if precision in QUANTISED:
        operators = [name for name in operators if precision == "int8" or name != "ConvTranspose"]
        arguments = {"quantize_mode": precision, "nodes_to_exclude": patterns, "op_types_to_quantize": operators}
        calls["modelopt"] = _MODELOPT, arguments
    else:
        arguments = {"low_precision_type": precision, "nodes_to_exclude": patterns, "keep_io_types": True}
        calls["modelopt"] = "modelopt.onnx.autocast.convert_to_mixed_precision", arguments
        flags = [f"--{precision}", *_layer_precisions(kept, "fp32")]
    if precision == "fp16":
        calls["onnxruntime"] = (
            "ONNX Runtime's convert_float_to_float16",
            {"node_block_list": kept, "keep_io_types": True},
        )
    files = {
        f"keep_float.{tool}.json": (f"To convert float.onnx yourself: arguments of {call}", json.dumps(given, indent=2))
        for tool, (call, given) in calls.items()
    }
    if flags:
        files["keep_float.trtexec.txt"] = (
            "To build from float.onnx: flags for trtexec, up to TensorRT 10",
            shlex.join(flags),
        )
    return {name: (purpose, text + "\n") for name, (purpose, text) in files.items()}


def _quantize_static(graph: Graph, kept: Sequence[str], operators: list[str], form: Form) -> dict[str, Any]:
    if form is TENSORRT:
        options = {
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": operators,
        }
        return {
            "nodes_to_exclude": kept,
            "op_types_to_quantize": operators,
            "per_channel": True,
            "extra_options": options,
        }
    fused = place(graph, (layer for layer in weighted_layers(graph) if layer.name not in kept), ONNX_RUNTIME).nodes
    operators = sorted({graph.by_name[name].op_type for name in fused})
    return {
        "nodes_to_exclude": [node.name for node in graph.nodes if node.op_type in operators and node.name not in fused],
        "op_types_to_quantize": operators,
        "per_channel": True,
        "reduce_range": True,
        "activation_type": TensorProto.UINT8,
    }


def trtexec_command(model: str, engine: str) -> str:
    """Strong typing makes TensorRT 10 keep each tensor's type as the file has it. Otherwise it chooses for itself."""
    return shlex.join(["trtexec", f"--onnx={model}", "--stronglyTyped", f"--saveEngine={engine}"])


def _layer_precisions(kept: Sequence[str], precision: str) -> list[str]:
    listed = ",".join(f"{name}:{precision}" for name in kept)
    return ["--precisionConstraints=obey", f"--layerPrecisions={listed}"] if kept else []
