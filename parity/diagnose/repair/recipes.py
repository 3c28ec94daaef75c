"""The layers to keep in float, in the forms that other tools take."""

import json
import re
import shlex
from collections.abc import Sequence

from parity.core.case import QUANTISED, Precision
from parity.graph.model import WEIGHTED, Graph


def recipes(graph: Graph, kept: Sequence[str], precision: Precision) -> dict[str, tuple[str, str]]:
    """By file name: what it is for, and its text. `graph` is the float model whose nodes they name."""
    patterns = [f"^{re.escape(name)}$" for name in kept]  # ModelOpt reads each name as a regular expression.
    if precision not in QUANTISED:
        files = {
            "keep_float.onnxruntime.json": ("arguments of convert_float_to_float16", {"node_block_list": kept}),
            "keep_float.modelopt.json": ("arguments of ModelOpt's AutoCast", {"nodes_to_exclude": patterns}),
        }
        flags = [f"--{precision}", *_layer_precisions(kept, "fp32")]
    else:
        operators = sorted(WEIGHTED.intersection(node.op_type for node in graph.nodes))
        options = {
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": operators,
        }
        ort = {"nodes_to_exclude": kept, "op_types_to_quantize": operators, "per_channel": True}
        modelopt = {"quantize_mode": precision, "nodes_to_exclude": patterns, "op_types_to_quantize": operators}
        files = {
            "keep_float.onnxruntime.json": ("arguments of quantize_static", ort | {"extra_options": options}),
            "keep_float.modelopt.json": ("arguments of modelopt.onnx.quantization.quantize", modelopt),
        }
        flags = [f"--{precision}", "--fp16", *_layer_precisions(kept, "fp16")]
    texts = {name: (purpose, json.dumps(content, indent=2) + "\n") for name, (purpose, content) in files.items()}
    return texts | {"keep_float.trtexec.txt": ("flags for trtexec, up to TensorRT 10", shlex.join(flags) + "\n")}


def _layer_precisions(kept: Sequence[str], precision: str) -> list[str]:
    listed = ",".join(f"{name}:{precision}" for name in kept)
    return ["--precisionConstraints=obey", f"--layerPrecisions={listed}"] if kept else []
