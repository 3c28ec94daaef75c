"""ONNX Runtime sessions, opened one way everywhere."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from parity.core.case import OnnxRuntimeSettings
from parity.core.devices import cores
from parity.core.errors import ParityError, one_line
from parity.core.tensors import Tensors
from parity.graph.model import Graph
from parity.graph.nodes import keep_only
from parity.graph.weights import joined

if TYPE_CHECKING:
    import onnxruntime

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
GPU_PROVIDERS = frozenset({CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"})
_LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}

_threads = ContextVar("threads", default=0)


@contextmanager
def threads_per_session(count: int) -> Iterator[None]:
    """Sessions opened in the block use this many threads for an operator; 0 is one for each core."""
    token = _threads.set(count)
    try:
        yield
    finally:
        _threads.reset(token)


def session_threads() -> int:
    """What a runtime that is opened now may use for an operator."""
    return _threads.get() or cores()


class Session:
    """Runs a model on the CPU provider, on the CUDA provider, or as the user's `settings` say.

    `literal` turns every optimisation off, so that each node, Q/DQ included, is evaluated as written.
    Without an `arena`, it holds no memory between runs. The graph that the optimiser makes is written to `optimised`.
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
        settings: OnnxRuntimeSettings | None = None,
        optimised: Path | None = None,
    ) -> None:
        import onnxruntime as ort

        settings = settings or OnnxRuntimeSettings()
        providers = settings.providers or (CUDA if cuda else CPU,)
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = session_threads()  # Left at 0, it would pin them to cores.
        # Several sessions take turns on the same cores; threads that spin between runs would slow the others.
        config = {"session.force_spinning_stop": "1"} | _as_entries(settings.config) | (entries or {})
        if providers != (CPU,):
            config["session.record_ep_graph_assignment_info"] = "1"
        if optimised:
            options.optimized_model_filepath = str(optimised)
            config["session.optimized_model_external_initializers_file_name"] = f"{optimised.name}.data"
        self.config = config
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        level = _LEVELS["disable" if literal else settings.optimization]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
        given = {name: _as_entries(settings.provider_options.get(name, {})) for name in providers}
        if CUDA in given:
            given[CUDA].setdefault("use_tf32", str(int(tf32)))
            _load_cuda_libraries()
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
            self._session: onnxruntime.InferenceSession = ort.InferenceSession(
                source, options, list(given.items()), enable_fallback=0
            )
        except Exception as error:  # Its exception types share no base class.
            raise ParityError(f"ONNX Runtime cannot load the model: {one_line(error)}") from error
        self._session.disable_fallback()
        if absent := [name for name in providers if name not in self._session.get_providers()]:
            raise ParityError(f"ONNX Runtime's {absent[0]} did not load, and it would have run on the CPU instead")
        self._cpu_only = providers == (CPU,)
        self.output_names = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Tensors) -> Tensors:
        try:
            outputs = self._session.run(None, self._fed | feeds)
        except Exception as error:
            raise ParityError(f"ONNX Runtime cannot run the model: {one_line(error)}") from error
        return dict(zip(self.output_names, outputs, strict=True))

    def left_to_cpu(self) -> dict[str, str]:
        """The operator of each node that the chosen providers have no kernel for, and that runs on the CPU instead."""
        told = not self._cpu_only and hasattr(self._session, "get_provider_graph_assignment_info")  # From 1.24 on.
        parts = self._session.get_provider_graph_assignment_info() if told else ()
        return {node.name: node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes()}


@cache
def _load_cuda_libraries() -> None:
    """From NVIDIA's wheels. The provider looks only where the system's libraries are, and may need another CUDA."""
    import onnxruntime as ort

    ort.preload_dlls()


def _as_entries(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """As ONNX Runtime takes them. TOML reads a key with dots in it as nested tables."""
    found: dict[str, str] = {}
    for key, value in table.items():
        text = str(int(value) if isinstance(value, bool) else value)
        found |= _as_entries(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: text}
    return found


def _make_inputs(graph: onnx.GraphProto, names: Tensors) -> None:
    """Turn these initializers into inputs."""
    listed = {value.name for value in graph.input}
    for tensor in graph.initializer:
        if tensor.name in names and tensor.name not in listed:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    keep_only(graph.initializer, {tensor.name for tensor in graph.initializer} - names.keys())
