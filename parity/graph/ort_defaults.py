"""INT8 as most people first make it: ONNX Runtime's `quantize_static`, with no options."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from parity.core.progress import track
from parity.core.tensors import Tensors
from parity.graph.model import Graph
from parity.graph.storage import is_large, save_graph


def quantise_with_defaults(graph: Graph, feeds: Sequence[Tensors], **options: Any) -> Graph:
    """`options` are arguments of `quantize_static` that replace its defaults."""
    from onnxruntime.quantization import quantize_static

    stream = track("Quantising with ONNX Runtime's defaults", feeds)
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It gives its advice on the root logger.
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            save_graph(graph, source)
            quantize_static(
                source,
                result,
                SimpleNamespace(get_next=lambda: next(stream, None)),
                use_external_data_format=is_large(graph),
                **options,
            )
            return Graph.load(result)
    finally:
        logging.disable(before)
