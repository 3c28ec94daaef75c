"""ONNX Runtime sessions, opened one way everywhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import onnx

from parity.core.devices import cores
from parity.core.errors import ParityError, one_line
from parity.core.tensors import Tensors
from parity.graph.model import Graph
from parity.graph.nodes import keep_only
from parity.graph.weights import joined

if TYPE_CHECKING:
    import onnxruntime

_threads = ContextVar("threads", default=0)


@contextmanager
def threads_per_session(count: int) -> Iterator[None]:
    """Sessions opened in the block use this many threads for an operator; 0 is one for each core."""
    token = _threads.set(count)
    try:
        yield
    finally:
        _threads.reset(token)


class Session:
    """Runs a model on the CPU provider, or on the CUDA provider with no silent fallback.

    `literal` turns every optimisation off, so that each node, Q/DQ included, is evaluated as written.
    Without an `arena`, it holds no memory between runs.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        literal: bool = False,
        cuda: bool = False,
        tf32: bool = False,
        entries: dict[str, str] | None = None,
        arena: bool = True,
    ) -> None:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = _threads.get() or cores()  # Left at 0, it would pin them to cores.
        # Several sessions take turns on the same cores; threads that spin between runs would slow the others.
        for key, value in {"session.force_spinning_stop": "1", **(entries or {})}.items():
            options.add_session_config_entry(key, value)
        if literal:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        provider = ("CUDAExecutionProvider", {"use_tf32": str(int(tf32))}) if cuda else "CPUExecutionProvider"
        options.enable_cpu_mem_arena = arena
        # ONNX Runtime copies and repacks an initializer, but reads an input where it lies.
        used = {name: array for name, array in graph.weights.items() if graph.consumers.get(name)}
        model = joined(graph.outline, {name: array for name, array in graph.weights.items() if name not in used})
        self._fed = {name: array for name, array in used.items() if literal and not cuda and array.dtype.isbuiltin == 1}
        _make_inputs(model.graph, self._fed)
        lend = ort.OrtValue.ortvalue_from_numpy_with_onnx_type
        self._lent = {x: lend(used[x], graph.initializers[x].data_type) for x in used if x not in self._fed}
        try:
            options.add_external_initializers(list(self._lent), list(self._lent.values()))
            source = model.SerializeToString()
            self._session: onnxruntime.InferenceSession = ort.InferenceSession(source, options, [provider])
        except Exception as error:  # Its exception types share no base class.
            raise ParityError(f"ONNX Runtime cannot load the model: {one_line(error)}") from error
        self._session.disable_fallback()
        if cuda and "CUDAExecutionProvider" not in self._session.get_providers():
            raise ParityError("ONNX Runtime's CUDA provider did not load, and it would have run on the CPU instead")
        self.output_names = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Tensors) -> Tensors:
        try:
            outputs = self._session.run(None, self._fed | feeds)
        except Exception as error:
            raise ParityError(f"ONNX Runtime cannot run the model: {one_line(error)}") from error
        return dict(zip(self.output_names, outputs, strict=True))


def _make_inputs(graph: onnx.GraphProto, names: Tensors) -> None:
    """Turn these initializers into inputs."""
    listed = {value.name for value in graph.input}
    for tensor in graph.initializer:
        if tensor.name in names and tensor.name not in listed:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    keep_only(graph.initializer, {tensor.name for tensor in graph.initializer} - names.keys())
